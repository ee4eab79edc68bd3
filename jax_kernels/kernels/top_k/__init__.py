"""Exact top-k. plan.py chooses among the algorithms."""
