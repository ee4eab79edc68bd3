"""sample as one launch."""

from jax_kernels.kernels.sampling.planning import tunables
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results, present
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.sample.definition import INTEGERS, PARAMETERS, SAMPLE, Operands, Options
from jax_kernels.runtime.shapes import Tensor, is_one
from jax_kernels.runtime.tunable import Array


def _kernel_dtype(name: str, dtype: str) -> str:
    if name in INTEGERS:
        return dtype if dtype in ("int32", "int64") else "int32"
    return "float32" if name in PARAMETERS else dtype


def _converted(xp: Backend, x: Tensor, wanted: Array) -> Tensor:
    x = xp.counts(x) if wanted.dtype == "int32" else xp.cast(x, wanted.dtype)
    return xp.broadcast(x, wanted.shape)


def plan(types: Operands, options: Options, devices: int) -> Plan:
    rows, inputs = SAMPLE.result_types(types, options)[0].shape, {}
    for name, x in present(types).items():
        # A number for all rows is read in place, unless XLA may split the call, which takes every buffer by rows.
        is_shared = name != "logits" and devices == 1 and all(map(is_one, x.shape[: len(rows)]))
        inputs[name] = Array(x.shape if is_shared else (*rows, *x.shape[len(rows) :]), _kernel_dtype(name, x.dtype))

    def run(xp: Backend, operands: Operands) -> Results:
        arrays = [_converted(xp, x, inputs[name]) for name, x in present(operands).items()]
        return xp.launch(tunables.SAMPLE, arrays, tunables.Options(tuple(inputs)[2:], options.index_dtype))

    shape = inputs["logits"].shape
    copies = [] if shape == types.logits.shape else ["logits are repeated for each key or parameter"]
    return Plan(run, copies, splits_rows=all(isinstance(size, int) for size in shape))
