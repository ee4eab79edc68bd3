"""A launch as an XLA custom call. The object file travels in the call, so a lowered program stands alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.launch import encode
from jax_kernels.runtime.loader import extension
from jax_kernels.runtime.tunable import Array, Call, call_of

# Exported programs hold these names, and the meaning of their attributes: neither may ever change.
# XLA splits every operand of a call to the second by its rows, so a call with shared weights takes the first.
TARGET, ROW_TARGET = "jax_kernels_v1", "jax_kernels_rows_v1"

EXPORT_CHECKS = tuple(jax.export.DisabledSafetyCheck.custom_call(name) for name in (TARGET, ROW_TARGET))

for _name in (TARGET, ROW_TARGET):
    _stages = {"initialize": extension.initialize, "execute": extension.execute}
    jax.ffi.register_ffi_target(_name, _stages, platform="CUDA")
jax.ffi.register_ffi_target_as_batch_partitionable(ROW_TARGET)


def describe(call: Call) -> Call:
    """The call as a kernel's declaration sees it, in which symbolic sizes are None."""
    shapes = [tuple(None if jax.export.is_symbolic_dim(size) else size for size in x.shape) for x in call.inputs]
    return Call(tuple(Array(shape, x.dtype) for shape, x in zip(shapes, call.inputs, strict=True)), call.options)


def like(aval: Any, shape: Sequence[Any], dtype: Any) -> Any:
    """A result's type, which keeps an operand's mesh and varying axes. `shard_map` demands both."""
    sharding = aval.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return aval.update(shape=tuple(shape), dtype=dtype, sharding=sharding, weak_type=False)


def _row_rule(avals_in: Sequence[Any], avals_out: Sequence[Any], row_axes: int) -> Any:
    """Tells the partitioner that all buffers share their leading axes, and nothing else."""
    sizes = list(avals_in[0].shape[:row_axes])

    def factor(number: int) -> str:
        return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"

    def mapping(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - row_axes)
        sizes.extend(aval.shape[row_axes:])
        return f"[{', '.join(map(factor, (*range(row_axes), *own)))}]"

    operands, results = (", ".join(map(mapping, avals)) for avals in (avals_in, avals_out))
    factors = ", ".join(f"{factor(number)}={size}" for number, size in enumerate(sizes))
    return mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<({operands})->({results}) {{{factors}}}, custom>")


def _lower(ctx: Any, *operands: Any, choice: Choice, results: Any, row_axes: int, dry: bool) -> Any:
    launch = choice.launch
    entry = None if dry else kernel_cache.get(launch.spec, choice.target)
    extra = None
    if row_axes:
        extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(row_axes)})}
        if jax.config.values.get("jax_use_shardy_partitioner", True):
            extra["sdy.sharding_rule"] = _row_rule(ctx.avals_in, ctx.avals_out, row_axes)
    taken = choice.tunable.overwrites if choice.tunable.updates is None else [choice.tunable.updates % len(operands)]
    aliases = {operand: result for result, operand in enumerate(taken)} or None
    rule = jax.ffi.ffi_lowering(
        ROW_TARGET if row_axes else TARGET, operand_output_aliases=aliases, extra_attributes=extra
    )
    digest, code, words = entry.digest if entry else "", entry.code if entry else b"", encode(launch.arguments)
    return rule(ctx, *operands, name=str(launch.spec), digest=digest, code=code, arguments=np.array(words, np.int64))


_launch_p = jax.extend.core.Primitive("jax_kernels_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda x, *_, results, **__: [like(x, out.shape, out.dtype) for out in results])
mlir.register_lowering(_launch_p, _lower)


def emit(choice: Choice, inputs: Sequence[Any], *, row_axes: int = 0, dry: bool = False) -> list[jax.Array]:
    """The kernel's results. XLA may split the call along the first `row_axes` axes of every buffer."""
    call = call_of(inputs, choice.call.options)  # Symbolic sizes stay symbolic here.
    results, scratch = choice.tunable.results(call), choice.tunable.scratch(call, choice.config)
    buffers = _launch_p.bind(*inputs, choice=choice, results=(*results, *scratch), row_axes=row_axes, dry=dry)
    return buffers[: len(results)]
