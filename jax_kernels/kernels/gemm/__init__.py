"""Matrix products on Hopper. plan.py chooses the tiling."""
