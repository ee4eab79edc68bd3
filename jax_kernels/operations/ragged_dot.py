"""ragged_dot: each group of rows of `lhs` times its own matrix of `rhs`, plus its own row of `bias`.

Where `rhs` has rows in place of matrices, the result is each group's `lhs.T @ rhs`. That outer form is the gradient of
the matrices.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_kernels.kernels.gemm.planning import ragged as kernel
from jax_kernels.kernels.gemm.planning.preparation import Layout, broadcast
from jax_kernels.kernels.quantized.planning import tunables as quantized
from jax_kernels.operations import checks, matmul
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    present,
    total,
    within_float16,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shape, Shard, Tensor, is_empty, is_one
from jax_kernels.runtime.tunable import Array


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
    is_gradient: bool = False  # as in matmul


def _check(xp: Backend, x: Operands, transpose_rhs: bool, out_dtype: str | None) -> Options:
    matrices = "groups, n, k" if (transpose_rhs := checks.flag(transpose_rhs, "transpose_rhs")) else "groups, k, n"
    for name, shape, wanted in (("lhs", x.lhs.shape, "m, k"), ("rhs", x.rhs.shape, matrices)):
        if len(shape) != wanted.count(",") + 1:
            raise ValueError(f"{name} must be [{wanted}], got shape {tuple(shape)}")
    checks.product(x.lhs.shape, x.rhs.shape, False, transpose_rhs, ("lhs", "rhs"))
    checks.integers(x.sizes, "group_sizes")
    checks.countable(xp, x.lhs.shape[0], "rows in lhs")
    groups, n, shape = x.rhs.shape[0], x.rhs.shape[2 - transpose_rhs], tuple(x.sizes.shape)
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
    return Options(out_dtype or dtypes.product(dtypes.of(x.lhs), dtypes.of(x.rhs)), transpose_rhs)


def _with_edges(x: Operands, edges: Tensor) -> Operands:
    return x._replace(sizes=edges[..., 1:] - edges[..., :-1], start=edges[..., 0])


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    dtype = dtypes.common(dtypes.of(x.lhs), dtypes.of(x.rhs))
    if x.start is not None:
        edges, count = group_edges(xp, xp.counts(x.sizes), None, x.lhs.shape[0]), x.sizes.shape[0]
        own = (xp.counts(x.start).reshape(1).clip(0, count) + xp.arange(x.rhs.shape[0] + 1)).clip(0, count)
        x = _with_edges(x, xp.take(edges, xp.cast(own, "int64"), 0))
    rhs = x.rhs if quantized.widens(dtype, dtypes.of(x.rhs)) else xp.cast(x.rhs, dtype)
    return xp.call(operation, x._replace(lhs=xp.cast(x.lhs, dtype), rhs=rhs), options)


def is_outer(x: Operands) -> bool:
    return len(x.rhs.shape) == len(x.sizes.shape) + 1


def _axes(x: Operands, options: Options) -> str:
    return "lhs: m k, sizes: g, start: , bias: g n, " + ("rhs: m n -> g k n" if is_outer(x) else "rhs: g k n -> m n")


def accumulator(x: Operands, options: Options) -> str:
    return dtypes.accumulator(dtypes.of(x.lhs), dtypes.of(x.rhs), options.out_dtype)


def group_edges(xp: Backend, sizes: Tensor, start: Tensor, m: Extent) -> Tensor:
    """Where each group starts among m rows, and where the last ends. The running sum may wrap, but only past m."""
    batch = sizes.shape[:-1] if start is None else broadcast([sizes.shape[:-1], start.shape])
    assert batch is not None
    start = xp.zeros((*batch, 1), dtypes.of(sizes)) if start is None else xp.broadcast(start, batch)[..., None]
    ends = xp.concatenate([start, xp.broadcast(sizes, (*batch, sizes.shape[-1]))], -1).clip(0, m).cumsum(-1)
    return xp.where(xp.cast((ends >= m) | (ends < 0), "int32").cumsum(-1) > 0, m, ends)


def flat_rows(xp: Backend, x: Tensor, batch: Shape) -> Tensor:
    """The rows of all members of a batch, end to end."""
    return xp.broadcast(x, (*batch, *x.shape[-2:])).reshape(math.prod(batch) * x.shape[-2], x.shape[-1])


def flat_edges(xp: Backend, x: Operands, batch: Shape) -> Tensor:
    """`group_edges` of each member of a batch, among the flat rows."""
    m = x.lhs.shape[-2]
    edges = flat_rows(xp, group_edges(xp, x.sizes, x.start, m)[..., None, :], batch)
    return edges + xp.arange(edges.shape[0])[:, None] * m


def regrouped(xp: Backend, x: Operands, batch: Shape) -> tuple[Tensor, Tensor]:
    """Makes one call of a batch whose members share the matrices: the order for its flat rows, and its group sizes."""
    edges = flat_edges(xp, x, batch)
    # A row that is past a member's last edge, or before its first, is in one more group.
    passed = xp.count_up_to(edges.reshape(-1), xp.arange(edges.shape[0] * x.lhs.shape[-2]))
    return xp.argsort((passed - 1) % edges.shape[1]), xp.counts(_with_edges(x, edges).sizes.sum(0))


def shares_matrices(x: Operands, batch: Shape) -> bool:
    return not is_outer(x) and all(map(is_one, x.rhs.shape[:-3])) and not all(map(is_one, batch))


def layout_of(types: Operands, options: Options, out: Array, formats: Mapping[str, Any] | None) -> Layout:
    """`formats` is for the quantised kernel."""
    named = present(types)
    own = kernel.Options(out.dtype, "k" if is_outer(types) else "rows", options.transpose_rhs, tuple(named)[3:])
    layout = kernel.lay_out(list(named.values()), out.shape, own)
    if not formats:
        return layout
    narrow = quantized.Options(out.dtype, transpose_b=options.transpose_rhs, extras=tuple(named)[2:], **formats)
    return dataclasses.replace(layout, options=narrow)


def _plan(types: Operands, options: Options, devices: int) -> Plan:
    (out,), outer = RAGGED_DOT.results(types, options), is_outer(types)
    widens = quantized.widens(types.lhs.dtype, types.rhs.dtype) and not outer
    layout = layout_of(types, options, out, {"b_dtype": types.rhs.dtype} if widens else None)
    tunable = quantized.QUANTIZED if widens else kernel.RAGGED

    def fitted(padded: Tensor) -> Tensor:
        return (padded[:, : out.shape[-2]] if outer else padded)[..., : out.shape[-1]]

    return matmul.planned(tunable, layout, present(types), fitted=fitted)


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the rows counts how many of each group's are among them."""
    rows, summed = part.lhs.shape[-2], "m" if is_outer(part) else "k"
    if shard.count("m") > 1:
        edges = group_edges(xp, part.sizes, part.start, rows * shard.count("m"))
        part = _with_edges(part, (edges - shard.index("m") * rows).clip(0, rows))
    if shard.count(summed) == 1:
        return xp.call(RAGGED_DOT, part, options)
    if part.bias is not None:
        part = part._replace(bias=xp.where(shard.index(summed) == 0, part.bias, 0))
    own = options if options.is_gradient else options._replace(out_dtype=accumulator(part, options))
    (sums,) = xp.call(RAGGED_DOT, part, own)
    return [xp.cast(shard.sum(sums, summed), options.out_dtype)]


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    """The bias's tangent goes with one of the products, if need be with one that has nothing to contract."""
    pairs = [pair for pair in ((dots.lhs, x.rhs), (x.lhs, dots.rhs)) if pair[0] is not None and pair[1] is not None]
    if not pairs:
        (*groups, n), dtype = dots.bias.shape, dtypes.of(x.lhs)
        rhs = xp.zeros((*groups, n, 0) if options.transpose_rhs else (*groups, 0, n), dtype)
        pairs = [(xp.zeros((*x.lhs.shape[:-1], 0), dtype), rhs)]
    calls = (Operands(*pair, x.sizes, x.start, bias) for pair, bias in zip(pairs, (dots.bias, None), strict=False))
    return xp.call(RAGGED_DOT, x, options), [total(xp.call(RAGGED_DOT, each, options)[0] for each in calls)]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g,), rank, dtype, factor = pullback.cotangents, len(x.sizes.shape) - 1, dtypes.of(x.lhs), None
    batch, transposed, found = tuple(g.shape[:rank]), options.transpose_rhs, {}
    if dtype == "float16" and dtypes.of(g) != dtype:
        is_separate = all(tuple(getattr(x, name).shape[:rank]) == batch for name in pullback.wanted)
        g, factor = within_float16(xp, xp.cast(g, "float32"), range(rank if is_separate else 0, len(g.shape)))
    g = xp.cast(g, dtype)
    is_viewed = not is_outer(x) and "rhs" in pullback.wanted and xp.is_transposed(x.rhs)
    if is_outer(x):
        products = {"lhs": (x.rhs, g, True), "rhs": (x.lhs, g, False)}
    else:
        outer = (g, x.lhs) if transposed != is_viewed else (x.lhs, g)
        products = {"lhs": (g, x.rhs, not transposed), "rhs": (*outer, False)}
    if "bias" in pullback.wanted:  # Each group's sum of rows is its product with ones.
        products["bias"] = xp.zeros((*[1] * rank, g.shape[-2], kernel.ALIGNMENT), dtype) + 1, g, False
    for name in pullback.wanted:
        (lhs, rhs, flag), like, groups = products[name], getattr(x, name), (x.sizes, x.start)
        is_final = factor is None and tuple(like.shape[:rank]) == batch  # If not, it is rounded later.
        if name == "rhs" and shares_matrices(x, batch) and not is_empty(like.shape):
            order, sizes = regrouped(xp, x, batch)
            lhs, rhs = (xp.take(flat_rows(xp, rows, batch), order[:, None], 0)[(None,) * rank] for rows in (lhs, rhs))
            groups, is_final = (sizes[(None,) * rank], None), factor is None
        out_dtype = dtype if is_final and name != "bias" else dtypes.accumulator(dtype, dtype, dtype)
        own = Options(out_dtype, flag, options.precision, is_gradient=True)
        (gradient,) = xp.call(RAGGED_DOT, Operands(lhs, rhs, *groups), own)
        gradient = gradient[..., 0, :] if name == "bias" else gradient.mT if name == "rhs" and is_viewed else gradient
        ones = [1] * (len(gradient.shape) - rank)
        found[name] = gradient if factor is None else gradient * factor.reshape(*factor.shape[:rank], *ones)
    return found


RAGGED_DOT = Operation(
    name="ragged_dot",
    operands=Operands,
    options=Options,
    arguments=("lhs", "rhs", "group_sizes", "group_offset", "bias"),
    check=_check,
    arrange=_arrange,
    axes=_axes,
    transposes={"transpose_rhs": ("rhs",)},
    counts=("sizes", "start"),
    dtypes=lambda operands, options: [options.out_dtype],
    plan=_plan,
    split="... m n k",
    merge=_merge,
    separable=lambda x, options: "n k" if dtypes.is_inexact(options.out_dtype) and x.bias is None else "n",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["k"],
    tangent=_tangent,
    backward=_backward,
    saves=("lhs", "rhs", "sizes"),
)
