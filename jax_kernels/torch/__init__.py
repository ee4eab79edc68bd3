"""The kernels on torch tensors, and zero-copy hand-offs between torch and JAX."""

from jax_kernels.torch.bridge import to_jax, to_torch, wrap
from jax_kernels.torch.matmul import gated_matmul, matmul
from jax_kernels.torch.top_k import TopK, top_k

__all__ = ["TopK", "gated_matmul", "matmul", "to_jax", "to_torch", "top_k", "wrap"]
