"""The operands, options, checks and axes of ragged_dot, and where its groups lie."""

from typing import Any, NamedTuple

from jax_kernels.kernels.quantized.planning.tunables import widens
from jax_kernels.operations.core import checks
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.quantized import fp8_activations
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor, broadcast


class Operands(NamedTuple):
    lhs: Tensor
    rhs: Tensor
    sizes: Tensor
    start: Tensor = None  # the rows before the first group; until the call is arranged, the groups before it
    bias: Tensor = None


class Options(NamedTuple):
    out_dtype: str
    transpose_rhs: bool = False
    precision: Any = None  # JAX's
    is_gradient: bool = False  # If so, the devices' shares of it are rounded before they are summed, as JAX's own are.
    is_intermediate: bool = False  # If so, it is rounded later, so a wide result needs no wider weights than lhs.
    compute_dtype: str | None = None  # what `lhs` is rounded to first (quantized/fp8_activations.py)


def is_outer(x: Operands) -> bool:
    """Whether `rhs` has rows in place of matrices, so that the groups divide the contracted axis."""
    return len(x.rhs.shape) == len(x.sizes.shape) + 1


def group_edges(xp: Backend, sizes: Tensor, start: Tensor, m: Extent) -> Tensor:
    """Where each group starts among m rows, and where the last ends. The running sum may wrap, but only past m."""
    batch = sizes.shape[:-1] if start is None else broadcast([sizes.shape[:-1], start.shape])
    assert batch is not None
    start = xp.zeros((*batch, 1), dtypes.of(sizes)) if start is None else xp.broadcast(start, batch)[..., None]
    ends = xp.concatenate([start, xp.broadcast(sizes, (*batch, sizes.shape[-1]))], -1).clip(0, m).cumsum(-1)
    return xp.where(xp.cast((ends >= m) | (ends < 0), "int32").cumsum(-1) > 0, m, ends)


def with_edges(x: Operands, edges: Tensor) -> Operands:
    """The operands with the groups that lie between these edges."""
    return x._replace(sizes=edges[..., 1:] - edges[..., :-1], start=edges[..., 0])


def _check(xp: Backend, x: Operands, transpose_rhs: bool, out_dtype: str | None, compute_dtype: str | None) -> Options:
    transpose_rhs = checks.flag(transpose_rhs, "transpose_rhs")
    if len(x.lhs.shape) != 2:
        raise ValueError(f"lhs must be [m, k], got shape {tuple(x.lhs.shape)}")
    if len(x.rhs.shape) != 3:
        raise ValueError(f"rhs must be [groups, {'n, k' if transpose_rhs else 'k, n'}], got shape {tuple(x.rhs.shape)}")
    groups, _, n = checks.product(x.lhs.shape, x.rhs.shape, False, transpose_rhs, ("lhs", "rhs"))
    checks.integers(x.sizes, "group_sizes")
    checks.countable(xp, x.lhs.shape[0], "rows in lhs")
    shape = tuple(x.sizes.shape)
    if x.start is None and shape != (groups,):
        raise ValueError(f"group_sizes must be [groups] = ({groups},), got shape {shape}")
    if x.start is not None:
        checks.integers(x.start, "group_offset")
        if tuple(x.start.shape) not in ((), (1,)):
            raise ValueError(f"group_offset must have shape () or (1,), got shape {tuple(x.start.shape)}")
        if len(shape) != 1 or not xp.holds(shape[0] >= groups):
            raise ValueError(f"group_sizes must cover all groups, of which rhs has {groups}, got shape {shape}")
    checks.bias_dtype(x.bias)
    if x.bias is not None and tuple(x.bias.shape) != (groups, n):
        raise ValueError(f"bias must be [groups, n] = {(groups, n)}, got shape {tuple(x.bias.shape)}")
    out_dtype = out_dtype or dtypes.product(dtypes.of(x.lhs), dtypes.of(x.rhs))
    return Options(
        out_dtype, transpose_rhs, compute_dtype=fp8_activations.checked(compute_dtype, x.lhs, {"rhs": x.rhs})
    )


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    dtype = dtypes.common(dtypes.of(x.lhs), dtypes.of(x.rhs))
    if x.start is not None:
        edges, count = group_edges(xp, xp.counts(x.sizes), None, x.lhs.shape[0]), x.sizes.shape[0]
        held = (xp.counts(x.start).reshape(1).clip(0, count) + xp.arange(x.rhs.shape[0] + 1)).clip(0, count)
        x = with_edges(x, xp.take(edges, xp.cast(held, "int64"), 0))
    rhs = x.rhs if widens(dtype, dtypes.of(x.rhs)) else xp.cast(x.rhs, dtype)
    return xp.call(operation, x._replace(lhs=xp.cast(x.lhs, dtype), rhs=rhs), options)


def _axes(x: Operands, options: Options) -> str:
    return "lhs: m k, sizes: g, start: , bias: g n, " + ("rhs: m n -> g k n" if is_outer(x) else "rhs: g k n -> m n")


def _even_sizes(x: Operands) -> dict[str, range]:
    size = x.lhs.shape[-2] // x.sizes.shape[-1]
    return {"sizes": range(size, size + 2)}


RAGGED_DOT = Operation(
    name="ragged_dot",
    operands=Operands,
    options=Options,
    axes=_axes,
    dtypes=lambda operands, options: [options.out_dtype],
    transposes={"transpose_rhs": ("rhs",)},
    arguments=("lhs", "rhs", "group_sizes", "group_offset", "bias"),
    check=_check,
    arrange=_arrange,
    typical_integers=_even_sizes,
    counts=("sizes", "start"),
    split="... m n k",
    separable=lambda x, options: "n k" if dtypes.is_inexact(options.out_dtype) and x.bias is None else "n",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["k"],
)
