"""How a kernel is declared, ours or a user's. docs/writing-a-kernel.md builds one."""

from jax_kernels.runtime.launch import Argument, Pointer, Scalar, Size
from jax_kernels.runtime.pool import compile_many
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

__all__ = ["Argument", "Array", "Call", "Pointer", "Scalar", "Size", "Target", "Tunable", "compile_many"]
