"""Loaders, which copy tiles of an operand into shared memory."""
