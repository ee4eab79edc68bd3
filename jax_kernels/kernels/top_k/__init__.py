"""Exact top-k. heuristic.py chooses among the algorithms."""
