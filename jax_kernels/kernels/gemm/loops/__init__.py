"""Main loops, which sum a tile's stages into accumulators."""
