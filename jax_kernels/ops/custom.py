"""A user's own kernel as a JAX operation."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_kernels.ops import arrays, custom_call, meshes, scope
from jax_kernels.ops.primitive import Site, define
from jax_kernels.runtime.tunable import Tunable, call_of


def _abstract(*inputs: Any, tunable: Tunable[Any], options: Any, scope: Any) -> list[Any]:
    results = tunable.results(call_of(inputs, options))
    return [custom_call.like(inputs[0], x.shape, x.dtype) for x in results]


def _serve(site: Site, *inputs: jax.Array, tunable: Tunable[Any], options: Any) -> list[jax.Array]:
    results = tunable.results(call_of(inputs, options))
    if not all(arrays.is_empty(x.shape) for x in results):
        if choice := site.named(tunable.name).choose(tunable, inputs, options, site.partitioning_veto):
            return site.launch(choice, inputs)
    return [jax.numpy.zeros(x.shape, x.dtype) for x in results]  # They are empty, or a survey has noted an error.


_custom_p = define("custom", _abstract, _serve, multiple_results=True)


def run(tunable: Tunable[Any], inputs: Sequence[Any], options: Any) -> list[jax.Array]:
    operands = [arrays.as_array(x, f"input {i} of {tunable.name}") for i, x in enumerate(inputs)]
    if meshes.explicit_mesh(operands):
        raise ValueError(f"the inputs of {tunable.name} are on an explicit mesh; call it inside shard_map")
    return _custom_p.bind(*meshes.vary_alike(operands), tunable=tunable, options=options, scope=scope.current("cute"))
