"""Matrix products on Hopper. heuristic.py chooses the tiling."""
