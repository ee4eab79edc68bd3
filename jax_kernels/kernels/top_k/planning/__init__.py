"""Declarations, launch arguments and heuristics. Unlike the files beside this folder, none imports the compiler."""
