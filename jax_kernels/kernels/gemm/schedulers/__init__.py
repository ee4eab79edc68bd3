"""Schedulers, which say which tiles there are and which block computes each."""
