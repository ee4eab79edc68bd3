"""The kernels of linear_cross_entropy. operations/loss_launches.py shows how they work together."""
