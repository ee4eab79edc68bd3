"""The derivative of ragged_dot, which is made of further ragged products."""

from jax_kernels.kernels.gemm.planning.ragged import ALIGNMENT
from jax_kernels.operations.core.arrays import scaled_to_float16, total
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.core.rules import Gradients, Pullback
from jax_kernels.operations.quantized.fp8_activations import unrounded
from jax_kernels.operations.ragged_dot import plain
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT, Operands, Options, is_outer
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import is_empty


def jvp(xp: Backend, x: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
    """The bias's tangent goes with one of the products, if need be with one that has nothing to contract."""
    pairs = [(a, b) for a, b in ((tangents.lhs, x.rhs), (x.lhs, tangents.rhs)) if a is not None and b is not None]
    if not pairs:
        (*groups, n), dtype = tangents.bias.shape, dtypes.of(x.lhs)
        rhs = xp.zeros((*groups, n, 0) if options.transpose_rhs else (*groups, 0, n), dtype)
        pairs = [(xp.zeros((*x.lhs.shape[:-1], 0), dtype), rhs)]
    calls = (Operands(*pair, x.sizes, x.start, bias) for pair, bias in zip(pairs, (tangents.bias, None), strict=False))
    return xp.call(RAGGED_DOT, x, options), [total(xp.call(RAGGED_DOT, each, unrounded(options))[0] for each in calls)]


def vjp(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    (g,), rank, dtype, factor = pullback.cotangents, len(x.sizes.shape) - 1, dtypes.of(x.lhs), None
    batch, transposed, found = tuple(g.shape[:rank]), options.transpose_rhs, {}
    if dtype == "float16" and dtypes.of(g) != dtype:
        is_separate = all(tuple(getattr(x, name).shape[:rank]) == batch for name in pullback.wanted)
        g, factor = scaled_to_float16(xp, xp.cast(g, "float32"), range(rank if is_separate else 0, len(g.shape)))
    g = xp.cast(g, dtype)
    # If `rhs` is a transposed view, its gradient is one too, so that it has the layout of the array behind it.
    is_viewed = not is_outer(x) and "rhs" in pullback.wanted and xp.is_transposed(x.rhs)
    # For each operand: the two factors of its gradient, and whether the second is transposed.
    if is_outer(x):
        products = {"lhs": (x.rhs, g, True), "rhs": (x.lhs, g, False)}
    else:
        outer = (g, x.lhs) if transposed != is_viewed else (x.lhs, g)
        products = {"lhs": (g, x.rhs, not transposed), "rhs": (*outer, False)}
    if "bias" in pullback.wanted:  # Each group's sum of rows is its product with ones.
        products["bias"] = xp.zeros((*[1] * rank, g.shape[-2], ALIGNMENT), dtype) + 1, g, False
    for name in pullback.wanted:
        (lhs, rhs, transpose_rhs), like, groups = products[name], getattr(x, name), (x.sizes, x.start)
        is_final = factor is None and tuple(like.shape[:rank]) == batch  # If not, it is rounded later.
        if name == "rhs" and plain.shares_matrices(x, batch) and not is_empty(like.shape):
            order, sizes = plain.regrouped(xp, x, batch)
            lhs, rhs = (
                xp.take(plain.flat_rows(xp, each, batch), order[:, None], 0)[(None,) * rank] for each in (lhs, rhs)
            )
            groups, is_final = (sizes[(None,) * rank], None), factor is None
        out_dtype = dtype if is_final and name != "bias" else dtypes.accumulator(dtype, dtype, dtype)
        product = Options(out_dtype, transpose_rhs, options.precision, is_gradient=True)
        (gradient,) = xp.call(RAGGED_DOT, Operands(lhs, rhs, *groups), product)
        if name == "bias":
            gradient = gradient[..., 0, :]
        elif name == "rhs" and is_viewed:
            gradient = gradient.mT
        ones = [1] * (len(gradient.shape) - rank)
        found[name] = gradient if factor is None else gradient * factor.reshape(*factor.shape[:rank], *ones)
    return found
