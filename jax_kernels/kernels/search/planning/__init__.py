"""The search kernels' declarations, launch arguments and heuristics. No module here imports the compiler."""
