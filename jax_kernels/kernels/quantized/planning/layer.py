"""The `Tunable`s that a layer of quantised experts needs beside the quantised product (tunables.py).

They stand in for those of the same names in moe/planning/products.py, and have the inputs of the quantised product.

- SAVING_UP may have `slots`. It also gives the gate's pre-activations and any of up's.
- GATE_BACKWARD has the `gate_value`, any `up_value`, the routing `weights` and any `slots`. It gives the
  pre-activations' gradients, and last the partial sums of the weights' gradients.
- ROUNDING_UP has fp8 activations, and gives the values and the scales of its result, rounded as those are.
- FEW_TOKENS is either product of a layer that is not sorted. It has the `experts`, and the first also has `next_b`.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax_kernels.expressions.activations import kernel_text
from jax_kernels.kernels.gemm.planning import ragged_heuristic
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning.arguments import COLUMNS_PER_SUM, MAX_UNSORTED_TOKENS
from jax_kernels.kernels.moe.planning.products import training_arguments
from jax_kernels.kernels.quantized.planning import heuristic, tunables
from jax_kernels.kernels.quantized.planning.arguments import (
    FewTokensArguments,
    QuantizedGemmArguments,
    QuantizedTrainingArguments,
    RoundingArguments,
)
from jax_kernels.kernels.quantized.planning.cost_model import Problem, microseconds
from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH, QUANTIZE
from jax_kernels.kernels.quantized.planning.tunables import QUANTIZED, inputs_by_name
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.launch import Pointer, Scalar, Size, Slot
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call

_ENTRIES = "jax_kernels.kernels.quantized.layer"
# The names that these kernels have for some inputs of the layer's own products. In the quantised product `up` is a
# matrix, and in the layer's it is a pre-activation. Tuning results hold both sets of names.
INPUT_NAMES = {"second_b": "up", "gate": "gate_value", "up": "up_value"}


@dataclasses.dataclass(frozen=True)
class BackwardOptions(tunables.Options):
    layout: str = "halves"  # that of the gradients
    is_pair: bool = False  # whether the gate's gradient and up's have an array each


def _buffers(call: Call, results: dict[str, Array]) -> dict[str, int]:
    """The numbers of a call's buffers, by the names that the layer's own products give them."""
    names = {own: of_layer for of_layer, own in INPUT_NAMES.items()}
    return {name: i for i, name in enumerate([*(names.get(x, x) for x in inputs_by_name(call)), *results])}


def _with_result(gemm: QuantizedGemmArguments, **changes: Slot) -> QuantizedGemmArguments:
    product = gemm.ragged.product
    return gemm._replace(ragged=gemm.ragged._replace(product=product._replace(out=product.out._replace(**changes))))


def _saving_results(call: Call) -> dict[str, Array]:
    (out,), is_gated = tunables.results(call), tunables.problem(call).untiled_traits.gated
    return {"out": out, **dict.fromkeys(("gate", "up") if is_gated else ("gate",), Array(out.shape[1:], out.dtype))}


def _saving_arguments(call: Call, config: Config, target: Target) -> QuantizedTrainingArguments:
    training = training_arguments(_buffers(call, _saving_results(call)))
    return QuantizedTrainingArguments(tunables.arguments(call, config, target), training)


def _backward_results(call: Call) -> dict[str, Array]:
    (out,), options = tunables.results(call), call.options
    _, rows, n = out.shape
    if options.is_pair:
        gradients = {"gate_gradient": out, "up_gradient": out}
    elif options.layout == "ungated":
        gradients = {"gate_gradient": out}
    else:
        gradients = {"gate_gradient": Array((1, rows, 2 * n), out.dtype)}
    return gradients | {"weight_gradient_sums": Array((rows, -(-n // COLUMNS_PER_SUM)), "float32")}


def _backward_static(call: Call, config: Config) -> dict[str, Scalar]:
    options = call.options
    return tunables.static(Call(call.inputs, dataclasses.replace(options, activation=None)), config) | {
        "function": kernel_text(options.activation, 1 if options.layout == "ungated" else 2, with_gradients=True),
        "layout": options.layout,
        "weights_dtype": inputs_by_name(call)["weights"].dtype,
    }


def _backward_arguments(call: Call, config: Config, target: Target) -> QuantizedTrainingArguments:
    gemm, buffers = tunables.arguments(call, config, target), _buffers(call, _backward_results(call))
    return QuantizedTrainingArguments(
        _with_result(gemm, columns=Size.of(buffers["gate"], 1)), training_arguments(buffers)
    )


def _rounded_results(call: Call) -> Sequence[Array]:
    return QUANTIZE.results(Call(tuple(tunables.results(call))))


def _rounds_in_epilogue(call: Call, config: Config) -> bool:
    problem = tunables.problem(call)
    has_whole_blocks = (
        problem.untiled_traits.gated and config.tile_n == 2 * BLOCK_LENGTH and problem.n % BLOCK_LENGTH == 0
    )
    return has_whole_blocks and not config.swapped


def _rounding_scratch(call: Call, config: Config) -> list[Array]:
    """The result before it is rounded, or a placeholder if the epilogue rounds it."""
    return [Array((16,), "uint8")] if _rounds_in_epilogue(call, config) else tunables.results(call)


def _rounding_arguments(call: Call, config: Config, target: Target) -> RoundingArguments:
    gemm, values = tunables.arguments(call, config, target), len(call.inputs)
    return RoundingArguments(_with_result(gemm, address=Pointer(values + 2)), Pointer(values), Pointer(values + 1))


def _few_tokens_results(call: Call) -> list[Array]:
    (out,), inputs = tunables.results(call), inputs_by_name(call)
    tokens, k = inputs["experts"].shape
    rows = [Array((tokens * k,), "int32")] if "next_b" in inputs else []
    return [Array((1, tokens * k * tokens, out.shape[2]), out.dtype), *rows]


def _few_tokens_problem(call: Call) -> Problem:
    problem, shape = tunables.problem(call), inputs_by_name(call)["experts"].shape
    return dataclasses.replace(
        problem, batch=ragged_heuristic.used_groups(math.prod(shape), problem.groups), m=shape[0]
    )


def _few_tokens_candidates(call: Call, target: Target) -> list[Config]:
    problem = _few_tokens_problem(call)
    return [x for x in heuristic.candidates(problem, target) if problem.m <= x.tile_m <= MAX_UNSORTED_TOKENS]


def _few_tokens_default(call: Call, target: Target) -> Config:
    problem = _few_tokens_problem(call)
    return min(_few_tokens_candidates(call, target), key=lambda config: microseconds(problem, config, target))


def _few_tokens_static(call: Call, config: Config) -> dict[str, Scalar]:
    inputs = inputs_by_name(call)
    return tunables.static(call, config) | {
        "index_bits": dtypes.bits(inputs["experts"].dtype),
        "is_first": "next_b" in inputs,
    }


def _few_tokens_arguments(call: Call, config: Config, target: Target) -> FewTokensArguments:
    gemm, buffers = tunables.arguments(call, config, target), _buffers(call, {})
    experts, next_b = buffers["experts"], buffers.get("next_b")
    shared = gemm, Pointer(experts), Size.of(experts, 0)
    if next_b is None:
        return FewTokensArguments(*shared, rows=Pointer(None), next_b=Pointer(None), next_matrix_bytes=0)
    rows = Pointer(len(call.inputs) + 1)
    return FewTokensArguments(*shared, rows=rows, next_b=Pointer(next_b), next_matrix_bytes=Size(next_b, 1))


SAVING_UP = dataclasses.replace(
    QUANTIZED,
    name="moe_quantized_saving_up",
    entry=f"{_ENTRIES}:SavingUpProjection",
    results=lambda call: list(_saving_results(call).values()),
    arguments=_saving_arguments,
    tuned_as=lambda call: call,
    row_counts=(),
)
GATE_BACKWARD = dataclasses.replace(
    SAVING_UP,
    name="moe_quantized_gate_backward",
    entry=f"{_ENTRIES}:GateBackward",
    results=lambda call: list(_backward_results(call).values()),
    static=_backward_static,
    arguments=_backward_arguments,
)
ROUNDING_UP = dataclasses.replace(
    SAVING_UP,
    name="moe_quantized_rounding_up",
    entry="jax_kernels.kernels.quantized.rounding_up:RoundingUpProjection",
    results=_rounded_results,
    static=lambda call, config: (
        tunables.static(call, config) | {"rounds_in_epilogue": _rounds_in_epilogue(call, config)}
    ),
    arguments=_rounding_arguments,
    scratch=_rounding_scratch,
)
FEW_TOKENS = dataclasses.replace(
    SAVING_UP,
    name="moe_quantized_few_tokens",
    entry=f"{_ENTRIES}:FewTokensGemm",
    results=_few_tokens_results,
    default=_few_tokens_default,
    candidates=_few_tokens_candidates,
    static=_few_tokens_static,
    arguments=_few_tokens_arguments,
    slower=lambda call, target: None,
)
