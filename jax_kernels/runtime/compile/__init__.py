"""The compiler, which runs in other processes. Only object_file.py and server.py import it."""
