"""matmul: `activation((a @ b) * a_scale * b_scale + bias)`, and with `up` that times `a @ up`."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_kernels.kernels.gemm.planning import dense as kernel
from jax_kernels.kernels.gemm.planning.preparation import Layout, broadcast, lay_out
from jax_kernels.kernels.quantized.planning import tunables as quantized
from jax_kernels.operations import checks
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    present,
    product_rule,
    summed_labels,
    summed_to,
    total,
    within_float16,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Shape, Shard, Tensor, is_one
from jax_kernels.runtime.tunable import Array, Tunable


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
    # For a bare product: whether it ends as float16 with no scale on the way, so that its gradient has that range too.
    ends_as_float16: bool = False
    is_gradient: bool = False  # If so, the devices' shares of it are rounded before they are summed, as JAX's own are.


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
    if x.b_scale is not None and (shape := tuple(x.b_scale.shape)) and shape not in ((1, n), (n,)):
        raise ValueError(f"b_scale must be a scalar, [n] or [1, n] = (1, {n}), got shape {shape}")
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
    summed = " ".join([*summed_labels(options.summed), ""])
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


def layout_of(named: Mapping[str, Array], options: Options, formats: Mapping[str, Any] | None = None) -> Layout:
    """`named` is a, b and those of `up` and the vectors that there are. `formats` is for the quantised kernel."""
    shared = options.out_dtype, options.transpose_a, options.transpose_b, options.activation, tuple(named)[2:]
    own = quantized.Options(*shared, **formats) if formats else kernel.Options(*shared)
    return lay_out(list(named.values()), own, keeps_b=bool(formats))


def planned(
    tunable: Tunable[Any],
    layout: Layout,
    types: Mapping[str, Array],
    inputs: Callable[[Backend, Any], Iterable[Tensor]] = lambda xp, operands: operands,
    fitted: Callable[[Tensor], Tensor] = lambda out: out,
) -> Plan:
    """One launch of a product. `inputs` gives the arrays that `types` describes, and `fitted` cuts off any padding."""

    def run(xp: Backend, operands: Any) -> Results:
        results = xp.launch(tunable, layout.apply(xp, inputs(xp, operands)), layout.options)
        return [fitted(out).reshape(layout.result) for out in results]

    return Plan(tunable, layout.call, run, layout.copies(types))


def _plan(types: Operands, options: Options, devices: int) -> Plan:
    named = present(types)
    for name, k_is_last in (("a", not options.transpose_a), ("b", options.transpose_b)):
        named[name] = Array(_folded_shape(named[name].shape, options.summed, k_is_last), named[name].dtype)
    widens = quantized.widens(types.a.dtype, types.b.dtype)
    layout = layout_of(named, options, {"b_dtype": types.b.dtype} if widens else None)
    tunable = quantized.QUANTIZED if widens else kernel.GEMM
    return planned(tunable, layout, named, functools.partial(folded, options=options))


def accumulator(x: Operands, options: Options) -> str:
    return dtypes.accumulator(dtypes.of(x.a), dtypes.of(x.b), options.out_dtype)


def bare(xp: Backend, a: Tensor, b: Tensor, options: Options) -> Tensor:
    """The bare product, not yet rounded."""
    operands = Operands(a, b)
    return xp.call(MATMUL, operands, options._replace(out_dtype=accumulator(operands, options), activation=None))[0]


def with_range(x: Operands, options: Options) -> Options:
    """The options for the bare products of this call."""
    is_float16 = options.ends_as_float16 or options.out_dtype == "float16"
    return options._replace(ends_as_float16=is_float16 and x.a_scale is None and x.b_scale is None)


def wide(xp: Backend, x: Tensor) -> Tensor:
    return xp.cast(x, dtypes.common(dtypes.of(x), "float32"))


def _times(xp: Backend, x: Tensor, *factors: Tensor | None) -> Tensor:
    for factor in factors:
        x = x if factor is None else wide(xp, x) * xp.cast(factor, dtypes.common(dtypes.of(x), "float32"))
    return x


def _before_activation(xp: Backend, sums: Tensor, x: Operands) -> Tensor:
    scaled = _times(xp, wide(xp, sums), x.a_scale, x.b_scale)
    return scaled if x.bias is None else scaled + xp.cast(x.bias, dtypes.of(scaled))


def finish(xp: Backend, sums: Sequence[Tensor], x: Operands, options: Options) -> Tensor:
    """The epilogue, from the bare products with b and, if there is one, with `up`."""
    out = sums[0]
    if options.activation or any(vector is not None for vector in (x.a_scale, x.b_scale, x.bias)):
        out = xp.activate(options.activation, _before_activation(xp, out, x))
    return xp.cast(_times(xp, out, *sums[1:]), options.out_dtype)


def weights(x: Operands) -> list[Tensor]:
    return [x.b] if x.up is None else [x.b, x.up]


def merge(operation: Operation, xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Where K is split, the devices add up their bare products before the epilogue."""
    summed = [label for label in (*summed_labels(options.summed), "k") if shard.count(label) > 1]
    if not summed or options.is_gradient:
        return [shard.sum(share, *summed) for share in xp.call(operation, part, options)]
    sums = [shard.sum(bare(xp, part.a, w, with_range(part, options)), *summed) for w in weights(part)]
    return [finish(xp, sums, part, options)]


def _separable(x: Operands, options: Options) -> str:
    is_linear = not options.activation and x.up is None and x.bias is None and dtypes.is_inexact(options.out_dtype)
    return "m n k" if is_linear else "m n"


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    multiply = functools.partial(bare, xp, options=with_range(x, options))
    # Where the tangent does not depend on the bare products, they are never stored.
    is_fused = not options.activation and x.up is None and dots.a_scale is None and dots.b_scale is None
    sums = [None] if is_fused else [multiply(x.a, weight) for weight in weights(x)]
    out = xp.call(MATMUL, x, options)[0] if is_fused else finish(xp, sums, x, options)
    dtype = dtypes.common(accumulator(x, options), "float32")
    terms = [(product_rule(multiply, x, dots), x.a_scale, x.b_scale), (dots.bias,)]
    terms += [(dots.a_scale, sums[0], x.b_scale), (dots.b_scale, sums[0], x.a_scale)]
    dot = total(_times(xp, xp.cast(term, dtype), *factors) for term, *factors in terms if term is not None)
    if not is_fused:
        inner = _before_activation(xp, sums[0], x)
        if dot is not None:
            dot = _times(xp, xp.times_slope(options.activation, inner, xp.broadcast(dot, inner.shape)), *sums[1:])
        if (up_dot := product_rule(multiply, (x.a, x.up), (dots.a, dots.up))) is not None:
            dot = total([dot, up_dot * xp.activate(options.activation, inner)])
    return [out], [xp.broadcast(xp.cast(dot, options.out_dtype), out.shape)]


def _gradient(
    xp: Backend, pair: Sequence[Tensor], flags: Sequence[bool], like: Tensor, dtype: str, options: Options
) -> Tensor:
    """A product that is the gradient of `like`, and so is summed along the batch axes in which that is broadcast."""
    rank, shared = len(like.shape) - 2, _shared_axes(like, pair[0])
    a, b = (xp.moveaxis(x, shared, range(rank - len(shared), rank)) for x in pair) if shared else pair
    own = Options(
        "float32" if dtypes.is_fp8(dtype) else dtype, flags[0], flags[1], None, options.precision, len(shared)
    )
    (out,) = xp.call(MATMUL, Operands(a, b), own._replace(is_gradient=True))
    return out.reshape(like.shape) if shared else out


def _shared_axes(x: Tensor, other: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape[:-2]) if is_one(size) and not is_one(other.shape[axis])]


def gradient_of(xp: Backend, name: str, g: Tensor, a: Tensor, b: Tensor, dtype: str, options: Options) -> Tensor:
    """That of "a" or "b", whose values are not read, from the gradient g of their bare product.

    They are `g @ b.T` and `a.T @ g`. An operand that is stored transposed gets the transpose of that, which is the
    product of the same two matrices in the other order. g is first rounded to the operands' dtype, so that the product
    runs on the kernels too. Where g may be out of float16's range, a power of two is taken out until after the product.
    """
    ta, tb, narrow = options.transpose_a, options.transpose_b, dtypes.common(dtypes.of(a), dtypes.of(b))
    like, is_transposed = (a, ta) if name == "a" else (b, tb)
    # A vector may have batch axes that neither matrix has.
    sizes = zip(g.shape, a.shape[:-2], b.shape[:-2], strict=False)
    g, factor = summed_to(g, (*(1 if is_one(i) and is_one(j) else size for size, i, j in sizes), *g.shape[-2:])), None
    if narrow == "float16" and not options.ends_as_float16 and dtypes.of(g) != "float16":
        g, factor = within_float16(xp, wide(xp, g), [*_shared_axes(like, g), -1 if name == "a" else -2])
    g, dtype = xp.cast(g, narrow), dtype if factor is None else "float32"
    if name == "a":
        pair, flags = ((b, g), (tb, True)) if ta else ((g, b), (False, not tb))
    else:
        pair, flags = ((g, a), (True, ta)) if tb else ((a, g), (not ta, False))
    found = _gradient(xp, pair, flags, like, dtype, options)
    return found if factor is None else found * (factor.mT if is_transposed else factor)


def _through_epilogue(xp: Backend, x: Operands, options: Options, g: Tensor, wanted: Collection[str]) -> Gradients:
    """The gradients of the vectors, and under the names "b" and "up" those of the bare products with these weights."""
    found, is_fused = {}, not options.activation and x.up is None
    # The bare products were never stored, so they are computed again where the derivative depends on them.
    sums = None if is_fused and not {"a_scale", "b_scale"} & set(wanted) else bare(xp, x.a, x.b, options)
    if not is_fused:
        g, inner = wide(xp, g), _before_activation(xp, sums, x)
        if x.up is not None:
            found["up"], g = g * xp.activate(options.activation, inner), g * bare(xp, x.a, x.up, options)
        g = xp.times_slope(options.activation, inner, g)
    factors = {"a_scale": (sums, x.b_scale), "b_scale": (sums, x.a_scale), "bias": ()}
    found |= {name: _times(xp, g, *factors[name]) for name in factors if name in wanted}
    return found | {"b": _times(xp, g, x.a_scale, x.b_scale)}


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g,), wanted, own = pullback.cotangents, pullback.wanted, with_range(x, options)
    g = g.reshape(*g.shape[:-2], *[1] * options.summed, *g.shape[-2:]) if options.summed else g
    found, of_a = dict(_through_epilogue(xp, x, options, g, wanted)), []
    for name, w in zip(("b", "up"), weights(x), strict=False):
        if "a" in wanted:
            dtype = dtypes.of(x.a) if x.up is None else accumulator(x, options)
            of_a.append(gradient_of(xp, "a", found[name], x.a, w, dtype, own))
        if name in wanted:
            found[name] = gradient_of(xp, "b", found[name], x.a, w, dtypes.of(w), own)
    return found | {"a": total(of_a)}


MATMUL: Operation = Operation(
    name="matmul",
    operands=Operands,
    options=Options,
    check=_check,
    arrange=_arrange,
    axes=_axes,
    transposes={"transpose_a": ("a",), "transpose_b": ("b", "up")},
    dtypes=lambda operands, options: [options.out_dtype],
    plan=_plan,
    split=lambda options: " ".join(["...", *summed_labels(options.summed), "m n k"]),
    merge=lambda *given: merge(MATMUL, *given),
    outruns_plain=lambda x: quantized.widens(dtypes.of(x.a), dtypes.of(x.b)),
    separable=_separable,
    work=lambda x, sizes: sizes["m"] * sizes["n"] * sizes["k"] * len(weights(x)),
    tangent=_tangent,
    backward=_backward,
    saves=Operands._fields,
)
