"""Epilogues, which turn a tile's accumulators into results."""
