"""What is particular to Hopper: TMA, wgmma, the pipeline between them, and the kernel that drives it."""
