"""An entry-wise function, or its VJP, as one launch."""

from jax_kernels.kernels.activation.planning import tunables
from jax_kernels.operations.activation.definition import Options
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Results, present
from jax_kernels.operations.core.rules import Plan, Planner


def planner(operation: Operation) -> Planner:
    def plan(types: Operands, options: Options, devices: int) -> Plan | str:
        named = present(types)
        if len({x.shape for x in named.values()}) > 1:
            return "an operand is broadcast"

        def run(xp: Backend, x: Operands) -> Results:
            inputs = [xp.dense(each) for each in present(x).values()]
            found = xp.launch(tunables.ACTIVATION, inputs, tunables.Options(*options, "cotangent" in named))
            return [*found, *(xp.zeros(x.shape, x.dtype) for x in operation.result_types(types, options)[len(found) :])]

        return Plan(run)

    return plan
