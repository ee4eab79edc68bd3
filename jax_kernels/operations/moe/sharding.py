"""moe and its backward pass on a device's part of the operands."""

from jax_kernels.operations.core.arrays import insert_batch_axes
from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results
from jax_kernels.operations.core.rules import sum_over_devices
from jax_kernels.operations.moe import flat
from jax_kernels.operations.moe.definition import DERIVATIVE, FORWARD
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def _with_local_experts(shard: Shard, part: Operands) -> Operands:
    """Numbers the experts from this device's first. Those of other devices then do not exist."""
    if shard.count("e") == 1:
        return part
    return part._replace(experts=part.experts - shard.index("e") * part.w_out.shape[-3])


def _on_first_of_width(xp: Backend, shard: Shard, x: Tensor) -> Tensor:
    """Zeros on all but the first of the devices that share an expert's width, so that their sum has x only once."""
    return x if x is None or shard.count("n") == 1 else xp.where(shard.index("n") == 0, x, 0)


def merge_forward(operation: Operation, xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """A device that has some of the experts, or some of their width, gives its share of each token's sum."""
    if shard.count("e") * shard.count("n") == 1:
        return xp.call(operation, part, options)
    part, wide = _with_local_experts(shard, part), dtypes.common(options.out_dtype, "float32")
    part = part._replace(b_out=_on_first_of_width(xp, shard, part.b_out))
    share, *residuals = xp.call(operation, part, options._replace(out_dtype=wide))
    if shard.count("e") > 1:
        is_local = ((part.experts >= 0) & (part.experts < part.w_out.shape[-3]))[..., None]
        residuals = [xp.where(is_local, x, 0) for x in residuals]
    out, *residuals = sum_over_devices(operation, shard, part, options, [share, *residuals])
    return [xp.cast(out, options.out_dtype), *residuals]


def merge_backward(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """With the experts split, a device computes its own pre-activations again. XLA then drops their sum in FORWARD."""
    if shard.count("e") > 1:
        part, rank = _with_local_experts(shard, part), len(part.w_out.shape) - 3
        shared = {name: insert_batch_axes(x, rank, rank + options.summed) for name, x in flat.of_experts(part).items()}
        layer = DERIVATIVE.primal_operands(part)._replace(**shared)
        _, gate, up = xp.call(FORWARD, layer, DERIVATIVE.primal_options(options))
        part = part._replace(gate_value=gate, up_value=None if part.up_value is None else up)
    part = part._replace(b_out=_on_first_of_width(xp, shard, part.b_out))
    shares = dict(zip(DERIVATIVE.differentiable, xp.call(DERIVATIVE.vjp, part, options), strict=True))
    if "b_out" in options.wanted:
        shares["b_out"] = _on_first_of_width(xp, shard, shares["b_out"])
    return sum_over_devices(DERIVATIVE.vjp, shard, part, options, list(shares.values()))
