"""Products with weights of 8 or 4 bits, which are variants of the GEMM. entries.py assembles them."""
