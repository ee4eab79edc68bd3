"""ragged_dot where an operand is a Quantized. Its functions take views (quantized/operation.py)."""

from collections.abc import Mapping

from jax_kernels.kernels.quantized.planning.tunables import QUANTIZED
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results, present
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.quantized import array, fp8_activations, products
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.operations.ragged_dot import launches
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT, Operands, Options, group_edges, is_outer
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def check(x: Operands, options: Options, names: Mapping[str, str]) -> None:
    products.check_weights(x, names, "transpose_rhs", options.transpose_rhs)


def _by_kernel_names(x: Operands) -> dict[str, Tensor]:
    return {{"lhs": "a", "rhs": "b"}.get(name, name): each for name, each in present(x).items()}


def with_order(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """Gives each row the order of its group's matrix. A row in no group is not read, so any order will do for it."""
    (m, k), groups = x.lhs.shape, x.rhs.shape[0]
    if groups:
        ends = group_edges(xp, xp.counts(x.sizes), x.start, m)[1:]
        group = xp.count_up_to(ends, xp.cast(xp.arange(m), dtypes.of(ends))).clip(0, groups - 1)
        orders = xp.take(x.rhs.order.reshape(groups, k), xp.cast(group, "int64")[:, None], 0)
        x = x._replace(lhs=xp.take(x.lhs, xp.cast(orders, "int64"), 1))
    return xp.call(operation, x._replace(rhs=array.without_order(x.rhs)), options)


def plan(x: Operands, options: Options, devices: int) -> Plan | str:
    if options.compute_dtype:
        return fp8_activations.plan_rounded(plan, x, options, devices)
    contracts_rows = isinstance(x.rhs, QuantizedView) and not options.transpose_rhs
    if is_outer(x) or (contracts_rows and not products.reads_transposed(x.lhs, x.rhs)):
        return products.plan_dequantized(launches.plan, x, options, devices)
    (out,), views = RAGGED_DOT.result_types(x, options), _by_kernel_names(x)
    values = x._replace(lhs=products.values_type(x.lhs), rhs=products.values_type(x.rhs))
    prepared = launches.prepare(values, options, out, products.kernel_formats(x.lhs, x.rhs))
    return products.with_scales(prepared, views).plan(
        QUANTIZED,
        products.leaves(views),
        arrays=lambda xp, x: products.leaves(_by_kernel_names(x)).values(),
        unpadded=lambda padded: padded[..., : out.shape[-1]],
    )


def plain_dtype(x: Operands, options: Options) -> str:
    """The dtype that the plain version dequantises to."""
    return products.dequantized_dtype(x, options, is_gradient=options.is_intermediate or not options.transpose_rhs)


def dequantizes_all(xp: Backend, x: Operands, options: Options) -> bool:
    """Whether a call that no quantised kernel serves is dequantised whole, and passed on as an unquantised one.

    That is worthwhile where kernels serve the latter. Otherwise each front end dequantises only the matrices of the
    groups that have rows, a few at a time.
    """
    if is_outer(x) or not isinstance(x.rhs, QuantizedView):
        return any(isinstance(each, QuantizedView) for each in x[:2])
    dtype = plain_dtype(x, options)
    types, wide_options = products.dequantized_types(x, dtype), products.dequantized_options(x, options, dtype)
    return xp.has_kernels(RAGGED_DOT, types, wide_options)


def call_rounded(xp: Backend, x: Operands, options: Options) -> Results:
    return fp8_activations.call_rounded(xp, RAGGED_DOT, x, options, plain_dtype(x, options))


def call_dequantized(xp: Backend, x: Operands, options: Options) -> Results:
    return [products.call_dequantized(xp, RAGGED_DOT, x, options, plain_dtype(x, options))]


def with_real_lhs(xp: Backend, x: Operands, options: Options) -> tuple[Operands, Options]:
    """For a call whose `rhs` is a view, gives `lhs` the dtype that the matrices are to be dequantised to."""
    dtype = plain_dtype(x, options)
    precision = products.dequantized_options(x, options, dtype).precision
    # Quantised activations are never dequantised to float16, so they have no factor.
    lhs, _ = products.dequantized(xp, x.lhs, dtype, ())
    return x._replace(lhs=lhs, rhs=xp.broadcast(x.rhs, x.rhs.shape)), options._replace(precision=precision)
