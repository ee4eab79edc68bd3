"""The kernels of linear_cross_entropy. operations/loss/launches.py shows how they work together."""
