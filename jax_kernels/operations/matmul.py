"""matmul: `activation((a @ b) * a_scale * b_scale + bias)`, and with `up` that times `a @ up`."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax_kernels.kernels.gemm import plan as kernel
from jax_kernels.kernels.gemm.layout import broadcast, lay_out
from jax_kernels.operations import checks
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    present,
    product_rule,
    summed_to,
    total,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Shape, Shard, Tensor
from jax_kernels.runtime.tunable import Array


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    up: Tensor = None
    a_scale: Tensor = None
    b_scale: Tensor = None
    bias: Tensor = None


class Options(NamedTuple):
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    precision: Any = None  # JAX's
    summed: int = 0  # how many of the last batch axes are contracted too, as they are in a shared weight's gradient


def _check(
    xp: Backend, x: Operands, transpose_a: bool, transpose_b: bool, activation: object, out_dtype: str | None
) -> Options:
    transpose_a = checks.flag(transpose_a, "transpose_a") and len(x.a.shape) > 1
    transpose_b = checks.flag(transpose_b, "transpose_b") and len(x.b.shape) > 1
    *batch, m, n = checks.product(x.a.shape, x.b.shape, transpose_a, transpose_b, ("a", "b"))
    checks.real(x.a_scale, "a_scale")
    checks.real(x.b_scale, "b_scale")
    checks.bias(x.bias, n)
    if x.a_scale is not None and (shape := tuple(x.a_scale.shape)):
        if shape[-2:] != (m, 1) or broadcast([shape[:-2], batch]) != tuple(batch):
            raise ValueError(f"a_scale must be a scalar or [..., m, 1] = {(*batch, m, 1)}, got shape {shape}")
    if x.b_scale is not None and (shape := tuple(x.b_scale.shape)) and shape != (1, n):
        raise ValueError(f"b_scale must be a scalar or [1, n] = (1, {n}), got shape {shape}")
    out_dtype = out_dtype or dtypes.product(dtypes.of(x.a), dtypes.of(x.b))
    return Options(out_dtype, transpose_a, transpose_b, checks.activation(activation))


def _arrange(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """A vector is multiplied as a matrix of one row or column."""
    is_row, is_column = len(x.a.shape) == 1, len(x.b.shape) == 1
    matrices = Operands(x.a[None] if is_row else x.a, x.b[:, None] if is_column else x.b, *x[2:])
    (out,) = xp.call(operation, matrices, options)
    out = out.squeeze(-2) if is_row else out
    return [out.squeeze(-1) if is_column else out]


def _axes(operands: Operands, options: Options) -> str:
    summed = "".join(f"s{i} " for i in range(options.summed)) if options.summed else ""
    return f"a: {summed}m k, b: {summed}k n, up: k n, a_scale: m 1, b_scale: 1 n, bias: 1 n -> m n"


def _folded_shape(shape: Shape, summed: int, k_is_last: bool) -> tuple[Any, ...]:
    batch, count, (rows, columns) = shape[: -2 - summed], math.prod(shape[-2 - summed : -2]), shape[-2:]
    return (*batch, rows, count * columns) if k_is_last else (*batch, count * rows, columns)


def folded(xp: Backend, x: Operands, options: Options) -> Operands:
    """The operands with their summed batch axes made part of K."""

    def fold(matrix: Tensor, k_is_last: bool) -> Tensor:
        moved = xp.moveaxis(matrix, [-2], [-2 - options.summed]) if k_is_last else matrix
        return moved.reshape(_folded_shape(matrix.shape, options.summed, k_is_last))

    return Operands(fold(x.a, not options.transpose_a), fold(x.b, options.transpose_b)) if options.summed else x


def _plan(types: Operands, options: Options, devices: int) -> Plan:
    named = present(types)
    for name, k_is_last in (("a", not options.transpose_a), ("b", options.transpose_b)):
        named[name] = Array(_folded_shape(named[name].shape, options.summed, k_is_last), named[name].dtype)
    flags, extras = (options.transpose_a, options.transpose_b), tuple(named)[2:]
    layout = lay_out(list(named.values()), kernel.Options(options.out_dtype, *flags, options.activation, extras))

    def run(xp: Backend, operands: Operands) -> Results:
        (out,) = xp.launch(kernel.GEMM, layout.apply(xp, folded(xp, operands, options)), layout.options)
        return [out.reshape(layout.result)]

    return Plan(kernel.GEMM, layout.call, run, layout.copies(named))


def accumulator(x: Operands, options: Options) -> str:
    return dtypes.accumulator(dtypes.of(x.a), dtypes.of(x.b), options.out_dtype)


def _sums(xp: Backend, a: Tensor, b: Tensor, options: Options) -> Tensor:
    """The bare product, not yet rounded."""
    operands = Operands(a, b)
    return xp.call(MATMUL, operands, options._replace(out_dtype=accumulator(operands, options), activation=None))[0]


def _wide(xp: Backend, x: Tensor) -> Tensor:
    return xp.cast(x, dtypes.common(dtypes.of(x), "float32"))


def _times(xp: Backend, x: Tensor, *factors: Tensor | None) -> Tensor:
    for factor in factors:
        x = x if factor is None else _wide(xp, x) * xp.cast(factor, dtypes.common(dtypes.of(x), "float32"))
    return x


def _before_activation(xp: Backend, sums: Tensor, x: Operands) -> Tensor:
    scaled = _times(xp, _wide(xp, sums), x.a_scale, x.b_scale)
    return scaled if x.bias is None else scaled + xp.cast(x.bias, dtypes.of(scaled))


def finish(xp: Backend, sums: Sequence[Tensor], x: Operands, options: Options) -> Tensor:
    """The epilogue, from the bare products with b and, if there is one, with `up`."""
    out = sums[0]
    if options.activation or any(vector is not None for vector in (x.a_scale, x.b_scale, x.bias)):
        out = xp.activate(options.activation, _before_activation(xp, out, x))
    return xp.cast(_times(xp, out, *sums[1:]), options.out_dtype)


def weights(x: Operands) -> list[Tensor]:
    return [x.b] if x.up is None else [x.b, x.up]


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Where K is split, the devices add up their bare products before the epilogue."""
    if shard.count("k") == 1:
        return xp.call(MATMUL, part, options)
    return [finish(xp, [shard.sum(_sums(xp, part.a, w, options), "k") for w in weights(part)], part, options)]


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    bare = functools.partial(_sums, xp, options=options)
    # Where the tangent does not depend on the bare products, they are never stored.
    is_fused = not options.activation and x.up is None and dots.a_scale is None and dots.b_scale is None
    sums = [None] if is_fused else [_sums(xp, x.a, weight, options) for weight in weights(x)]
    out = xp.call(MATMUL, x, options)[0] if is_fused else finish(xp, sums, x, options)
    wide = dtypes.common(accumulator(x, options), "float32")
    terms = [(product_rule(bare, x, dots), x.a_scale, x.b_scale), (dots.bias,)]
    terms += [(dots.a_scale, sums[0], x.b_scale), (dots.b_scale, sums[0], x.a_scale)]
    dot = total(_times(xp, xp.cast(term, wide), *factors) for term, *factors in terms if term is not None)
    if not is_fused:
        inner = _before_activation(xp, sums[0], x)
        if dot is not None:
            dot = _times(xp, xp.times_slope(options.activation, inner, xp.broadcast(dot, inner.shape)), *sums[1:])
        if (up_dot := product_rule(bare, (x.a, x.up), (dots.a, dots.up))) is not None:
            dot = total([dot, up_dot * xp.activate(options.activation, inner)])
    return [out], [xp.broadcast(xp.cast(dot, options.out_dtype), out.shape)]


def _gradient(
    xp: Backend, pair: Sequence[Tensor], flags: Sequence[bool], like: Tensor, dtype: str, options: Options
) -> Tensor:
    """A product that is the gradient of `like`, and so is summed along the batch axes in which that is broadcast."""
    rank = len(like.shape) - 2
    shared = [axis for axis in range(rank) if like.shape[axis] == 1 and pair[0].shape[axis] != 1]
    a, b = (xp.moveaxis(x, shared, range(rank - len(shared), rank)) for x in pair) if shared else pair
    own = Options(
        "float32" if dtypes.is_fp8(dtype) else dtype, flags[0], flags[1], None, options.precision, len(shared)
    )
    (out,) = xp.call(MATMUL, Operands(a, b), own)
    return out.reshape(like.shape) if shared else out


def _through_epilogue(xp: Backend, x: Operands, options: Options, g: Tensor, wanted: Collection[str]) -> Gradients:
    """The gradients of the vectors, and under the names "b" and "up" those of the bare products with these weights."""
    found, is_fused = {}, not options.activation and x.up is None
    # The bare products were never stored, so they are computed again where the derivative depends on them.
    sums = None if is_fused and not {"a_scale", "b_scale"} & set(wanted) else _sums(xp, x.a, x.b, options)
    if not is_fused:
        g, inner = _wide(xp, g), _before_activation(xp, sums, x)
        if x.up is not None:
            found["up"], g = g * xp.activate(options.activation, inner), g * _sums(xp, x.a, x.up, options)
        g = xp.times_slope(options.activation, inner, g)
    factors = {"a_scale": (sums, x.b_scale), "b_scale": (sums, x.a_scale), "bias": ()}
    found |= {name: _times(xp, g, *factors[name]) for name in factors if name in wanted}
    return found | {"b": _times(xp, g, x.a_scale, x.b_scale)}


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    """For `out = a @ w` with the gradient g, that of a is `g @ w.T` and that of w is `a.T @ g`.

    An operand that is stored transposed gets the transpose of that, which is the product of the same two matrices in
    the other order. g is first rounded to the operands' dtype, so that these products run on the kernels too.
    """
    (g,), wanted, ta, tb = pullback.cotangents, pullback.wanted, options.transpose_a, options.transpose_b
    g = g.reshape(*g.shape[:-2], *[1] * options.summed, *g.shape[-2:]) if options.summed else g
    found, of_a = dict(_through_epilogue(xp, x, options, g, wanted)), []
    for name, w in zip(("b", "up"), weights(x), strict=False):
        # A vector may have batch axes that neither matrix has.
        sizes = zip(found[name].shape, x.a.shape[:-2], w.shape[:-2], strict=False)
        batch = [1 if left == right == 1 else size for size, left, right in sizes]
        g = xp.cast(summed_to(found[name], (*batch, *g.shape[-2:])), dtypes.common(dtypes.of(x.a), dtypes.of(w)))
        if "a" in wanted:
            pair, flags = ((w, g), (tb, True)) if ta else ((g, w), (False, not tb))
            dtype = dtypes.of(x.a) if x.up is None else accumulator(x, options)
            of_a.append(_gradient(xp, pair, flags, x.a, dtype, options))
        if name in wanted:
            pair, flags = ((g, x.a), (True, ta)) if tb else ((x.a, g), (not ta, False))
            found[name] = _gradient(xp, pair, flags, w, dtypes.of(w), options)
    return found | {"a": total(of_a)}


MATMUL = Operation(
    name="matmul",
    operands=Operands,
    options=Options,
    check=_check,
    arrange=_arrange,
    axes=_axes,
    transposes={"transpose_a": ("a",), "transpose_b": ("b", "up")},
    dtypes=lambda operands, options: [options.out_dtype],
    plan=_plan,
    split="... m n k",
    merge=_merge,
    tangent=_tangent,
    backward=_backward,
    saves=Operands._fields,
)
