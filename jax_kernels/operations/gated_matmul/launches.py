"""The three fusions of gated_matmul's derivative, each as one launch. The operation itself has matmul's plan."""

import dataclasses

from jax_kernels.kernels.gating.planning import tunables
from jax_kernels.operations.core.operation import present
from jax_kernels.operations.core.preparation import Preparation
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.gated_matmul.definition import GateBackwardOperands, SumOperands
from jax_kernels.operations.matmul.definition import Operands, Options
from jax_kernels.operations.matmul.launches import prepare


def plan_forward(types: Operands, options: Options, devices: int) -> Plan:
    return prepare(present(types), options).plan(tunables.GATED_FORWARD, present(types))


def plan_gate_backward(types: GateBackwardOperands, options: Options, devices: int) -> Plan | str:
    product = prepare({"a": types.a, "b": types.b}, options)
    if not product.result_shape == types.gate.shape == types.up.shape:
        return "the pre-activations are broadcast"
    folded = tunables.GATE_BACKWARD.results(product.call)[0].shape
    like_result = Preparation(options.out_dtype, False, 0, product.result_shape, folded)
    product = dataclasses.replace(product, inputs=(*product.inputs, like_result, like_result))
    return product.plan(tunables.GATE_BACKWARD, present(types))


def plan_matmul_sum(types: SumOperands, options: Options, devices: int) -> Plan | str:
    if [(x.shape, x.dtype) for x in types[:2]] != [(x.shape, x.dtype) for x in types[2:]]:
        return "the two products differ in their operands' types"
    product = prepare({"a": types.a, "b": types.b}, options)
    return dataclasses.replace(product, inputs=product.inputs * 2).plan(tunables.SUM, present(types))
