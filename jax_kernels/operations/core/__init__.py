"""What all operations share: how one is defined, differentiated, and given to kernels or to its plain version."""
