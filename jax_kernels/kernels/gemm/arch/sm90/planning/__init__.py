"""Hopper's tilings and their costs. No file here imports the compiler."""
