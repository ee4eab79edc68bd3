"""The `Tunable`s of three variants of the GEMM. Each takes the GEMM's options, and its a and b as the first inputs.

- GATED_FORWARD is the gated product. It also gives the two pre-activations, `gate = a @ b` and `a @ up`.
- GATE_BACKWARD takes those pre-activations as its next inputs. Its `a @ b` is the gradient of the gating's
  result, and it gives the gradients of the gate and of up.
- SUM takes another a and b of the same types, and gives the sum of both products.
"""

import dataclasses
from collections.abc import Callable

from jax_kernels.expressions.activations import kernel_text
from jax_kernels.kernels.gating.planning.arguments import GateBackwardArguments, GatedForwardArguments, GemmSumArguments
from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import heuristic
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.launch import Pointer
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Tunable

# What saving the pre-activations, and computing their gradients, add to the cost of the activation's epilogue, in
# multiples of a plain store's. The gradients' loads wait on memory, since all blocks issue them at about the same time.
_PRE_ACTIVATIONS_COST, _GRADIENTS_COST = 1.0, 6.0
# Each of the three kernels saves at least two reads or writes of an array of its result's size.
_SAVED_ARRAYS = 2


def _refusal(call: Call, target: Target) -> str | None:
    if reason := dense_gemm.refusal(call, target):
        return reason
    (out,) = dense_gemm.results(call)
    if out.dtype == "float32" or not dense_gemm.has_aligned_rows(out):
        return "the pre-activations must have 16 bits, in rows that are whole multiples of 16 bytes"
    return None


def _sum_refusal(call: Call, target: Target) -> str | None:
    is_too_long = dense_gemm.size_or_default(dense_gemm.contracted_size(call)) >= 2**30
    return "the contracted size is 2**30 or more" if is_too_long else dense_gemm.refusal(call, target)


def _problem_with_extra_cost(extra: float, buffers: int = 1) -> Callable[[Call], Problem]:
    def problem(call: Call) -> Problem:
        plain = dense_gemm.problem(call)
        return plain.with_needs(cost=plain.epilogue.cost + extra, buffers=buffers)

    return problem


def _sum_problem(call: Call) -> Problem:
    one_product = dense_gemm.problem(call)
    return dataclasses.replace(one_product, k=2 * one_product.k)


def _gemm_variant(name: str, entry: str, result_count: int, problem: Callable[[Call], Problem]) -> Tunable[Config]:
    return Tunable(
        name=name,
        entry=f"jax_kernels.kernels.gating.entries:{entry}",
        results=lambda call: dense_gemm.results(call) * result_count,
        default=lambda call, target: heuristic.default(problem(call), target),
        candidates=lambda call, target: heuristic.candidates(problem(call), target),
        static=dense_gemm.GEMM.static,
        arguments=dense_gemm.arguments,
        refusal=_refusal,
        slower=lambda call, target: dense_gemm.slower_than_unfused(problem(call), target, _SAVED_ARRAYS),
    )


GATED_FORWARD = dataclasses.replace(
    _gemm_variant("gemm_gated_forward", "GatedForward", 3, _problem_with_extra_cost(_PRE_ACTIVATIONS_COST)),
    arguments=lambda call, config, target: GatedForwardArguments(
        dense_gemm.arguments(call, config, target), gate=Pointer(4), up=Pointer(5)
    ),
)
GATE_BACKWARD = dataclasses.replace(
    _gemm_variant("gemm_gate_backward", "GateBackward", 2, _problem_with_extra_cost(_GRADIENTS_COST, buffers=2)),
    arguments=lambda call, config, target: GateBackwardArguments(
        dense_gemm.arguments(call, config, target), gate=Pointer(2), up=Pointer(3), up_gradient=Pointer(5)
    ),
    static=lambda call, config: {
        **dense_gemm.GEMM.static(call, config),
        "function": kernel_text(call.options.activation, 2, with_gradients=True),
    },
    overwrites=(2, 3),
)
SUM = dataclasses.replace(
    _gemm_variant("gemm_sum", "GemmSum", 1, _sum_problem),
    arguments=lambda call, config, target: GemmSumArguments(
        dense_gemm.arguments(call, config, target), second_a=Pointer(2), second_b=Pointer(3)
    ),
    refusal=_sum_refusal,
)
