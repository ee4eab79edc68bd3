"""The kernels of a mixture-of-experts layer. plan.py says how they follow each other."""
