"""The kernels on torch tensors, and zero-copy hand-offs between torch and JAX."""

from jax_kernels.bridge import to_jax, to_torch
from jax_kernels.invariance import batch_invariant
from jax_kernels.torch.elementwise import elementwise
from jax_kernels.torch.explain import explain, precompile
from jax_kernels.torch.index import Index
from jax_kernels.torch.knn import knn
from jax_kernels.torch.linear_cross_entropy import linear_cross_entropy, linear_logprobs
from jax_kernels.torch.load_checkpoint import load_checkpoint
from jax_kernels.torch.matmul import gated_matmul, linear, matmul
from jax_kernels.torch.matmul_top_k import matmul_top_k
from jax_kernels.torch.moe import moe
from jax_kernels.torch.quantized import Quantized, quantize
from jax_kernels.torch.ragged_dot import ragged_dot
from jax_kernels.torch.sample import sample
from jax_kernels.torch.top_k import TopK, top_k
from jax_kernels.torch.tune import autotune
from jax_kernels.wrapping import wrap

__all__ = [
    "Index",
    "Quantized",
    "TopK",
    "autotune",
    "batch_invariant",
    "elementwise",
    "explain",
    "gated_matmul",
    "knn",
    "linear",
    "linear_cross_entropy",
    "linear_logprobs",
    "load_checkpoint",
    "matmul",
    "matmul_top_k",
    "moe",
    "precompile",
    "quantize",
    "ragged_dot",
    "sample",
    "to_jax",
    "to_torch",
    "top_k",
    "wrap",
]
