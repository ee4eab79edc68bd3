"""ragged_dot on torch tensors, and its plain version."""

import itertools

import torch
from torch import Tensor

from jax_kernels.operations.operation import Results
from jax_kernels.operations.ragged_dot import RAGGED_DOT, Operands, Options, is_outer
from jax_kernels.torch import binding, shortcut
from jax_kernels.torch.custom_op import Torch
from jax_kernels.torch.matmul import bare_product, named


def ragged_dot(
    lhs: Tensor,
    rhs: Tensor,
    *,
    group_sizes: Tensor,
    transpose_rhs: bool = False,
    out_dtype: torch.dtype | None = None,
    implementation: str | None = None,
) -> Tensor:
    """`jk.ragged_dot` on torch tensors. `group_sizes` is by keyword because torch's own takes offsets there."""
    dtype = None if out_dtype is None else named(out_dtype)
    return shortcut.call(_ragged_dot, lhs, rhs, group_sizes, transpose_rhs, dtype, implementation)


def _plain(xp: Torch, x: Operands, options: Options) -> Results:
    """It reads the sizes on the host, so it cannot be captured."""
    if x.lhs.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"no kernel serves this ragged_dot of {x.lhs.dtype}, and without one it cannot be captured")
    (result,), rank = RAGGED_DOT.results(x, options), x.sizes.ndim - 1
    out, batch = xp.zeros(result.shape, result.dtype), result.shape[:rank]
    for member in itertools.product(*map(range, batch)):
        lhs, rhs, sizes = (each.expand(*batch, *each.shape[rank:])[member] for each in x)
        edges = itertools.accumulate(sizes.clamp(min=0).tolist(), initial=0)
        for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
            a, b, place = (lhs[rows].mT, rhs[rows], group) if is_outer(x) else (lhs[rows], rhs[group], rows)
            out[member][place] = bare_product(xp, a, b, result.dtype)
    return [out]


binding.Binding(
    RAGGED_DOT, "(Tensor lhs, Tensor rhs, Tensor sizes, ScalarType out_dtype, str? implementation) -> Tensor", _plain
)
_ragged_dot = binding.public(RAGGED_DOT, autocast=2)
