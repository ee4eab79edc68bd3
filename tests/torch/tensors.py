"""Conversions, and each operation as torch calls it."""

import functools

import numpy as np
import torch

import jax_kernels.torch as jkt
from jax_kernels.runtime.tunable import dtype_name


def tensor(x, device="cpu"):
    x = np.array(x)
    return torch.from_numpy(x.view(f"int{8 * x.itemsize}")).view(getattr(torch, x.dtype.name)).to(device)


def array(x):
    """As NumPy, with indices as int32."""
    x = x.detach().cpu().contiguous()
    bits = x.view(getattr(torch, f"int{8 * x.itemsize}")).numpy()
    return bits.astype(np.int32) if x.dtype == torch.int64 else bits.view(dtype_name(x.dtype))


def _gating(gate, up):
    return 8 * torch.tanh(gate / 8) * (up + 1)


def _objective(logprobs, logsumexp, entropy, argmax):
    return logprobs + 0.1 * logsumexp + entropy, argmax


# The rows of tests/support/operations.py that torch has.
CALLS = {
    "top_k": functools.partial(jkt.top_k, k=4),
    "top_k with lengths": lambda x, lengths, **options: jkt.top_k(x, 4, lengths=lengths, **options),
    "matmul": jkt.matmul,
    "batched matmul": functools.partial(jkt.matmul, transpose_a=True, transpose_b=True),
    "fused matmul": lambda a, b, bias, a_scale, b_scale, **options: jkt.matmul(
        a, b, bias=bias, a_scale=a_scale, b_scale=b_scale, activation="gelu_tanh", **options
    ),
    "gated_matmul": jkt.gated_matmul,
    "ragged_dot": lambda lhs, rhs, sizes, **options: jkt.ragged_dot(lhs, rhs, group_sizes=sizes, **options),
    "ragged_dot with an offset and a bias": lambda lhs, rhs, sizes, offset, bias, **options: jkt.ragged_dot(
        lhs, rhs, group_sizes=sizes, group_offset=offset, bias=bias, **options
    ),
    "moe": jkt.moe,
    "moe with a gating and biases": lambda *arrays, **options: jkt.moe(
        *arrays[:5], gating=_gating, layout="interleaved", b_in=arrays[5], b_out=arrays[6], **options
    ),
    "matmul_top_k": lambda queries, rows, bias, **options: jkt.matmul_top_k(queries, rows, 2, bias=bias, **options),
    "knn": lambda queries, rows, mask, **options: jkt.knn(queries, rows, 2, mask=mask, **options),
    "linear_cross_entropy": lambda x, table, labels, weights, **options: jkt.linear_cross_entropy(
        x, table, labels, weights=weights, reduction="none", soft_cap=20, z_loss=0.01, **options
    ),
    "linear_logprobs": lambda x, table, labels, bias, temperature, **options: _objective(
        *jkt.linear_logprobs(x, table, labels, bias=bias, temperature=temperature, entropy=True, argmax=True, **options)
    ),
}
