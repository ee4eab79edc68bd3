"""Quantised arrays: their formats (array.py), and the variants of operations that take them (operation.py)."""

from jax_kernels.operations.quantized.array import Format

__all__ = ["Format"]

# Files from `torch.save` name the class by this module, wherever it is defined.
Format.__module__ = __name__
