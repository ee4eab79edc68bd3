"""The `Tunable` of the kernel that sums each expert's rows.

It takes the rows [1, entries, width] and the routing's tables, and gives float32 [groups, width]. For the bias of the
experts' results it takes a row for each token instead, and after the tables, the entry in each row, the routing weights
[tokens, k] and that bias. It then also gives the partial sums of what the bias adds to the weights' gradients.
"""

import math

import numpy as np

from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import COLUMNS_PER_SUM, BiasGradientArguments
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable


def _is_gathered(call: Call) -> bool:
    return len(call.inputs) > 2


def _expert_count(call: Call) -> int:
    return routing.expert_count(call.inputs[1])


def _results(call: Call) -> list[Array]:
    width = call.inputs[0].shape[2]
    sums = Array((_expert_count(call), width), "float32")
    if not _is_gathered(call):
        return [sums]
    return [sums, Array((math.prod(call.inputs[3].shape), -(-width // COLUMNS_PER_SUM)), "float32")]


def _static(call: Call, config: Fixed) -> dict[str, Scalar]:
    gathered = {"weights_dtype": call.inputs[3].dtype, "bias_dtype": call.inputs[4].dtype} if _is_gathered(call) else {}
    return {"dtype": call.inputs[0].dtype, **gathered}


def _arguments(call: Call, config: Fixed, target: Target) -> BiasGradientArguments:
    shared = Pointer(0), Size.of(0, 2), Pointer(1), _expert_count(call), Pointer(len(call.inputs))
    if not _is_gathered(call):
        return BiasGradientArguments(*shared, Pointer(None), 0, 0, Pointer(None), Pointer(None), Pointer(None))
    vectors = Pointer(3, align=1), Pointer(4, align=1)
    return BiasGradientArguments(*shared, Pointer(2), Size(3), Size.of(3, 1), *vectors, Pointer(6))


def _examples(call: Call) -> dict[int, np.ndarray]:
    count = call.inputs[2].shape[0] if _is_gathered(call) else call.inputs[0].shape[1]
    maps = routing.reference_maps(routing.example_experts(count, _expert_count(call)), _expert_count(call))
    return {1: maps.tables, 2: maps.entries} if _is_gathered(call) else {1: maps.tables}


BIAS_GRADIENT = Tunable(
    name="moe_bias_gradient",
    entry="jax_kernels.kernels.moe.bias_gradient:BiasGradient",
    results=_results,
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=_static,
    arguments=_arguments,
    examples=_examples,
    exact=True,
)
