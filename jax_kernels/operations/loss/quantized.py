"""The loss with a quantised table. Its functions take views (quantized/operation.py)."""

from collections.abc import Mapping

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.loss.definition import Operands, Options
from jax_kernels.operations.quantized import array


def check(x: Operands, options: Options, names: Mapping[str, str]) -> None:
    if options.transpose_table:
        raise ValueError("a Quantized table has d as its last axis, so it cannot have transpose_table=True")


def with_order(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """Gives x's entries the table's order."""
    order = x.table.order.reshape(*[1] * options.token_axes, x.x.shape[-1])
    reordered = xp.take(x.x, xp.cast(order, "int64"), -1)
    return xp.call(operation, x._replace(x=reordered, table=array.without_order(x.table)), options)
