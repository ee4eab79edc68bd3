"""A user's own kernel as a JAX operation."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_kernels.jax import binding, custom_call, lowering, meshes, scope
from jax_kernels.operations.core.operation import Results
from jax_kernels.runtime.shapes import is_empty
from jax_kernels.runtime.tunable import Tunable, call_of


def _abstract_eval(*inputs: Any, tunable: Tunable[Any], options: Any, scope: scope.Scope) -> list[Any]:
    return [custom_call.result_aval(inputs[0], x.shape, x.dtype) for x in tunable.results(call_of(inputs, options))]


def _serve(
    xp: lowering.LoweringBackend, inputs: Sequence[jax.Array], *, tunable: Tunable[Any], options: Any
) -> Results:
    results = tunable.results(call_of(inputs, options))
    if all(is_empty(x.shape) for x in results):
        return xp.zeros_of(results)
    return xp.serve_kernel(tunable, inputs, options)


_custom_p = lowering.define("custom", _abstract_eval, _serve)


def run(tunable: Tunable[Any], inputs: Sequence[object], options: Any) -> list[jax.Array]:
    """Calls a kernel on JAX arrays. It has no plain version, so lowering raises if the kernel cannot serve the call."""
    operands = [binding.as_array(x, f"input {i} of {tunable.name}") for i, x in enumerate(inputs)]
    if meshes.explicit_mesh(operands):
        raise ValueError(f"the inputs of {tunable.name} are on an explicit mesh; call it inside shard_map")
    return _custom_p.bind(
        *meshes.vary_alike(operands), tunable=tunable, options=options, scope=scope.current(None).using("cute")
    )
