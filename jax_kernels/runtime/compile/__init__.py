"""Runs CuTeDSL's compiler in other processes. Only object_file.py and server.py import the compiler."""
