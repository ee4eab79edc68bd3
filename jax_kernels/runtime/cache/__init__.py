"""The disk cache of compiled kernels. kernel_cache.py is its interface."""
