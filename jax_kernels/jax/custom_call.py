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

# The names of the two FFI targets. Exported programs hold them, so neither the names nor the meaning of the calls'
# attributes may ever change. XLA may partition a call to ROW_FFI_TARGET along the leading axes of all its operands, so
# a call with weights that all rows share must go to FFI_TARGET.
FFI_TARGET, ROW_FFI_TARGET = "jax_kernels_v1", "jax_kernels_rows_v1"

EXPORT_CHECKS = tuple(jax.export.DisabledSafetyCheck.custom_call(name) for name in (FFI_TARGET, ROW_FFI_TARGET))

for _name in (FFI_TARGET, ROW_FFI_TARGET):
    _stages = {"initialize": extension.initialize, "execute": extension.execute}
    jax.ffi.register_ffi_target(_name, _stages, platform="CUDA")
jax.ffi.register_ffi_target_as_batch_partitionable(ROW_FFI_TARGET)


def without_symbolic_sizes(call: Call) -> Call:
    """The call as a Tunable sees it, with None in place of each symbolic size."""
    shapes = [tuple(None if jax.export.is_symbolic_dim(size) else size for size in x.shape) for x in call.inputs]
    return Call(tuple(Array(shape, x.dtype) for shape, x in zip(shapes, call.inputs, strict=True)), call.options)


def result_aval(aval: Any, shape: Sequence[Any], dtype: Any) -> Any:
    """The abstract value of a result. It keeps an operand's mesh and varying axes, because `shard_map` demands both."""
    sharding = aval.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return aval.update(shape=tuple(shape), dtype=dtype, sharding=sharding, weak_type=False)


def _row_sharding_rule(avals_in: Sequence[Any], avals_out: Sequence[Any], row_axes: int) -> Any:
    """Makes the Shardy rule which says that all buffers share their first `row_axes` axes, and no other axis."""
    sizes = list(avals_in[0].shape[:row_axes])

    def factor_name(number: int) -> str:
        """Shardy names its factors i to z, and then z_1, z_2 and so on."""
        letters = "ijklmnopqrstuvwxyz"
        return letters[number] if number < len(letters) else f"z_{number - len(letters) + 1}"

    def mapping(aval: Any) -> str:
        unshared = range(len(sizes), len(sizes) + aval.ndim - row_axes)
        sizes.extend(aval.shape[row_axes:])
        return f"[{', '.join(map(factor_name, (*range(row_axes), *unshared)))}]"

    operands, results = (", ".join(map(mapping, avals)) for avals in (avals_in, avals_out))
    factors = ", ".join(f"{factor_name(number)}={size}" for number, size in enumerate(sizes))
    return mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<({operands})->({results}) {{{factors}}}, custom>")


def _lower(ctx: Any, *operands: Any, choice: Choice, results: Any, row_axes: int, is_dry_run: bool) -> Any:
    launch = choice.launch
    entry = None if is_dry_run else kernel_cache.get(launch.spec, choice.target)
    extra_attributes = None
    if row_axes:
        extra_attributes = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(row_axes)})}
        if jax.config.values.get("jax_use_shardy_partitioner", True):
            extra_attributes["sdy.sharding_rule"] = _row_sharding_rule(ctx.avals_in, ctx.avals_out, row_axes)
    tunable = choice.tunable
    aliased_operands = tunable.overwrites if tunable.updates is None else [tunable.updates % len(operands)]
    aliases = {operand: result for result, operand in enumerate(aliased_operands)} or None
    rule = jax.ffi.ffi_lowering(
        ROW_FFI_TARGET if row_axes else FFI_TARGET, operand_output_aliases=aliases, extra_attributes=extra_attributes
    )
    digest, code = (entry.digest, entry.code) if entry else ("", b"")
    words = encode(launch.arguments)
    return rule(ctx, *operands, name=str(launch.spec), digest=digest, code=code, arguments=np.array(words, np.int64))


_launch_p = jax.extend.core.Primitive("jax_kernels_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda x, *_, results, **__: [result_aval(x, out.shape, out.dtype) for out in results])
mlir.register_lowering(_launch_p, _lower)


def emit(choice: Choice, inputs: Sequence[Any], *, row_axes: int = 0, is_dry_run: bool = False) -> list[jax.Array]:
    """Adds a kernel's custom call to the program that is being traced, and gives its results.

    Args:
      row_axes: the number of leading axes, which all buffers share, along which XLA may partition the call.
      is_dry_run: whether to leave the object file out, so that no kernel is compiled and the program cannot run.
    """
    call = call_of(inputs, choice.call.options)  # Symbolic sizes stay symbolic here.
    results, scratch = choice.tunable.results(call), choice.tunable.scratch(call, choice.config)
    buffers = _launch_p.bind(
        *inputs, choice=choice, results=(*results, *scratch), row_axes=row_axes, is_dry_run=is_dry_run
    )
    return buffers[: len(results)]
