"""What lies between planning a call and launching its kernels: GPU targets, the disk cache, compiling and tuning."""
