"""matmul on a device's part of the operands."""

from jax_kernels.operations.core.arrays import summed_labels
from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.matmul import plain
from jax_kernels.operations.matmul.definition import Operands, Options, weights


def merge(operation: Operation, xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Where K is split, the devices add up their bare products before the epilogue."""
    summed = [label for label in (*summed_labels(options.summed), "k") if shard.count(label) > 1]
    if not summed or options.is_gradient:
        return [shard.sum(share, *summed) for share in xp.call(operation, part, options)]
    bare = plain.with_float16_range(part, options)
    sums = [shard.sum(plain.bare_product(xp, part.a, w, bare), *summed) for w in weights(part)]
    return [plain.epilogue(xp, sums, part, options)]
