"""ragged_dot on a device's part of the operands."""

from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.ragged_dot.definition import (
    RAGGED_DOT,
    Operands,
    Options,
    group_edges,
    is_outer,
    with_edges,
)
from jax_kernels.runtime import dtypes


def merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the rows counts how many of each group's are among them."""
    rows, summed = part.lhs.shape[-2], "m" if is_outer(part) else "k"
    if shard.count("m") > 1:
        edges = group_edges(xp, part.sizes, part.start, rows * shard.count("m"))
        part = with_edges(part, (edges - shard.index("m") * rows).clip(0, rows))
    if shard.count(summed) == 1:
        return xp.call(RAGGED_DOT, part, options)
    if part.bias is not None:
        part = part._replace(bias=xp.where(shard.index(summed) == 0, part.bias, 0))
    unrounded = dtypes.accumulator(dtypes.of(part.lhs), dtypes.of(part.rhs), options.out_dtype)
    (sums,) = xp.call(RAGGED_DOT, part, options if options.is_gradient else options._replace(out_dtype=unrounded))
    return [xp.cast(shard.sum(sums, summed), options.out_dtype)]
