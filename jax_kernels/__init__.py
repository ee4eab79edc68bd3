"""Exact top-k and GEMM kernels for JAX and torch."""

from jax_kernels.invariance import batch_invariant
from jax_kernels.jax import checkpoint_policies
from jax_kernels.jax.accelerate import accelerate
from jax_kernels.jax.custom_call import EXPORT_CHECKS
from jax_kernels.jax.dot_general import dot_general, einsum
from jax_kernels.jax.elementwise import elementwise
from jax_kernels.jax.explain import explain, precompile
from jax_kernels.jax.index import Index
from jax_kernels.jax.knn import knn
from jax_kernels.jax.linear_cross_entropy import linear_cross_entropy, linear_logprobs
from jax_kernels.jax.load_checkpoint import load_checkpoint
from jax_kernels.jax.matmul import gated_matmul, matmul
from jax_kernels.jax.matmul_top_k import matmul_top_k
from jax_kernels.jax.moe import moe
from jax_kernels.jax.quantized import Quantized, quantize
from jax_kernels.jax.ragged_dot import ragged_dot
from jax_kernels.jax.sample import sample
from jax_kernels.jax.scope import target
from jax_kernels.jax.top_k import top_k
from jax_kernels.jax.tune import autotune
from jax_kernels.runtime.buffers import probe
from jax_kernels.runtime.errors import CacheWarning, FallbackWarning, KernelError

__version__ = "0.3.0"

__all__ = [
    "EXPORT_CHECKS",
    "CacheWarning",
    "FallbackWarning",
    "Index",
    "KernelError",
    "Quantized",
    "accelerate",
    "autotune",
    "batch_invariant",
    "checkpoint_policies",
    "dot_general",
    "einsum",
    "elementwise",
    "explain",
    "gated_matmul",
    "knn",
    "linear_cross_entropy",
    "linear_logprobs",
    "load_checkpoint",
    "matmul",
    "matmul_top_k",
    "moe",
    "precompile",
    "probe",
    "quantize",
    "ragged_dot",
    "sample",
    "target",
    "top_k",
]
