"""Targets, keys, the disk cache, compiling and tuning: all that lies between a plan and a launch."""
