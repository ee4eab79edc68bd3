"""ragged_dot: each group of rows of `lhs` times its own matrix of `rhs`.

Where `rhs` has rows in place of matrices, the result is each group's `lhs.T @ rhs`. That outer form is the gradient of
the matrices.
"""

import math
from typing import Any, NamedTuple

from jax_kernels.kernels.gemm import ragged_plan as kernel
from jax_kernels.operations import checks
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    present,
    product_rule,
    within_float16,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shape, Shard, Tensor, is_empty, is_one


class Operands(NamedTuple):
    lhs: Tensor
    rhs: Tensor
    sizes: Tensor


class Options(NamedTuple):
    out_dtype: str
    transpose_rhs: bool = False
    precision: Any = None  # JAX's


def _check(xp: Backend, x: Operands, transpose_rhs: bool, out_dtype: str | None) -> Options:
    matrices = "groups, n, k" if (transpose_rhs := checks.flag(transpose_rhs, "transpose_rhs")) else "groups, k, n"
    for name, shape, wanted in (("lhs", x.lhs.shape, "m, k"), ("rhs", x.rhs.shape, matrices)):
        if len(shape) != wanted.count(",") + 1:
            raise ValueError(f"{name} must be [{wanted}], got shape {tuple(shape)}")
    checks.product(x.lhs.shape, x.rhs.shape, False, transpose_rhs, ("lhs", "rhs"))
    checks.integers(x.sizes, "group_sizes")
    if tuple(x.sizes.shape) != (x.rhs.shape[0],):
        raise ValueError(f"group_sizes must be [groups] = ({x.rhs.shape[0]},), got shape {tuple(x.sizes.shape)}")
    return Options(out_dtype or dtypes.product(dtypes.of(x.lhs), dtypes.of(x.rhs)), transpose_rhs)


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    dtype = dtypes.common(dtypes.of(x.lhs), dtypes.of(x.rhs))
    return xp.call(operation, Operands(xp.cast(x.lhs, dtype), xp.cast(x.rhs, dtype), x.sizes), options)


def is_outer(x: Operands) -> bool:
    return len(x.rhs.shape) == len(x.sizes.shape) + 1


def _axes(x: Operands, options: Options) -> str:
    return "lhs: m k, sizes: g, " + ("rhs: m n -> g k n" if is_outer(x) else "rhs: g k n -> m n")


def accumulator(x: Operands, options: Options) -> str:
    return dtypes.accumulator(dtypes.of(x.lhs), dtypes.of(x.rhs), options.out_dtype)


def group_ends(xp: Backend, sizes: Tensor, m: Extent) -> Tensor:
    """Where each group ends, among m rows. The running sum may wrap, but only after it has passed m."""
    ends = sizes.clip(0, m).cumsum(-1)
    return xp.where(xp.cast((ends >= m) | (ends < 0), "int32").cumsum(-1) > 0, m, ends)


def _sizes_between(xp: Backend, ends: Tensor) -> Tensor:
    return xp.concatenate([ends[..., :1], ends[..., 1:] - ends[..., :-1]], -1)


def flat_rows(xp: Backend, x: Tensor, batch: Shape) -> Tensor:
    """The rows of all members of a batch, end to end."""
    return xp.broadcast(x, (*batch, *x.shape[-2:])).reshape(math.prod(batch) * x.shape[-2], x.shape[-1])


def regrouped(xp: Backend, sizes: Tensor, batch: Shape, m: Extent) -> tuple[Tensor, Tensor]:
    """Makes one call of a batch whose members share the matrices: the order for its flat rows, and its group sizes."""
    sets, groups = math.prod(batch), sizes.shape[-1]
    ends = group_ends(xp, flat_rows(xp, sizes[..., None, :], batch), m)
    # Each member gets one more group, for the rows that are in none.
    edges = xp.concatenate([ends, ends[:, :1] * 0 + m], -1) + xp.arange(sets)[:, None] * m
    order = xp.argsort(xp.count_up_to(edges.reshape(-1), xp.arange(sets * m)) % (groups + 1))
    return order, xp.counts(_sizes_between(xp, ends).sum(0))


def shares_matrices(x: Operands, batch: Shape) -> bool:
    return not is_outer(x) and all(map(is_one, x.rhs.shape[:-3])) and not all(map(is_one, batch))


def _plan(types: Operands, options: Options, devices: int) -> Plan:
    (out,), outer = RAGGED_DOT.results(types, options), is_outer(types)
    own = kernel.Options(out.dtype, "k" if outer else "rows", options.transpose_rhs)
    layout = kernel.lay_out(types, out.shape, own)

    def run(xp: Backend, x: Operands) -> Results:
        (padded,) = xp.launch(kernel.RAGGED, layout.apply(xp, x), layout.options)
        return [(padded[:, : out.shape[-2]] if outer else padded)[..., : out.shape[-1]].reshape(out.shape)]

    return Plan(kernel.RAGGED, layout.call, run, layout.copies(present(types)))


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the rows counts how many of each group's are among them."""
    rows, summed = part.lhs.shape[-2], "m" if is_outer(part) else "k"
    if shard.count("m") > 1:
        ends = (group_ends(xp, part.sizes, rows * shard.count("m")) - shard.index("m") * rows).clip(0, rows)
        part = part._replace(sizes=_sizes_between(xp, ends))
    if shard.count(summed) == 1:
        return xp.call(RAGGED_DOT, part, options)
    (sums,) = xp.call(RAGGED_DOT, part, options._replace(out_dtype=accumulator(part, options)))
    return [xp.cast(shard.sum(sums, summed), options.out_dtype)]


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    dot = product_rule(lambda lhs, rhs: xp.call(RAGGED_DOT, Operands(lhs, rhs, x.sizes), options)[0], x, dots)
    return xp.call(RAGGED_DOT, x, options), [dot]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g,), rank, dtype, factor = pullback.cotangents, len(x.sizes.shape) - 1, dtypes.of(x.lhs), None
    batch, transposed, found = tuple(g.shape[:rank]), options.transpose_rhs, {}
    if dtype == "float16" and dtypes.of(g) != dtype:
        is_separate = all(tuple(getattr(x, name).shape[:rank]) == batch for name in pullback.wanted)
        g, factor = within_float16(xp, xp.cast(g, "float32"), range(rank if is_separate else 0, len(g.shape)))
    g = xp.cast(g, dtype)
    if is_outer(x):
        products = {"lhs": (x.rhs, g, True), "rhs": (x.lhs, g, False)}
    else:
        products = {"lhs": (g, x.rhs, not transposed), "rhs": (g, x.lhs, False) if transposed else (x.lhs, g, False)}
    for name in pullback.wanted:
        (lhs, rhs, flag), sizes, like = products[name], x.sizes, getattr(x, name)
        is_final = factor is None and tuple(like.shape[:rank]) == batch  # If not, it is rounded later.
        if name == "rhs" and shares_matrices(x, batch) and not is_empty(like.shape):
            order, sizes = regrouped(xp, sizes, batch, g.shape[-2])
            lhs, rhs = (xp.take(flat_rows(xp, rows, batch), order[:, None], 0)[(None,) * rank] for rows in (lhs, rhs))
            sizes, is_final = sizes[(None,) * rank], factor is None
        own = Options(dtype if is_final else dtypes.accumulator(dtype, dtype, dtype), flag, options.precision)
        (gradient,) = xp.call(RAGGED_DOT, Operands(lhs, rhs, sizes), own)
        ones = [1] * (len(gradient.shape) - rank)
        found[name] = gradient if factor is None else gradient * factor.reshape(*factor.shape[:rank], *ones)
    return found


RAGGED_DOT = Operation(
    name="ragged_dot",
    operands=Operands,
    options=Options,
    arguments=("lhs", "rhs", "group_sizes"),
    check=_check,
    arrange=_arrange,
    axes=_axes,
    transposes={"transpose_rhs": ("rhs",)},
    counts=("sizes",),
    dtypes=lambda operands, options: [options.out_dtype],
    plan=_plan,
    split="... m n k",
    merge=_merge,
    separable=lambda x, options: "n k" if dtypes.is_inexact(options.out_dtype) else "n",
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["k"],
    tangent=_tangent,
    backward=_backward,
    saves=Operands._fields,
)
