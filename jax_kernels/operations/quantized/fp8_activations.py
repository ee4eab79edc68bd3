"""`compute_dtype`, under which a product first rounds its activations to fp8, in blocks of 128 along k.

The option belongs to the product itself, and not to its tangent or its gradient. So those pass straight through the
rounding.
"""

from collections.abc import Mapping

from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH, refusal
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Operation, Options, Results
from jax_kernels.operations.core.rules import OperandType, Plan, Planner
from jax_kernels.operations.quantized import array, quantize
from jax_kernels.operations.quantized.array import ACTIVATION_FORMAT
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.operations.quantized.products import values_dtype
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor, is_one
from jax_kernels.runtime.tunable import dtype_name

_FP8 = ACTIVATION_FORMAT.dtype


def name_of(compute_dtype: object) -> str | None:
    """The name of what a public function was given as `compute_dtype`."""
    return None if compute_dtype is None else dtype_name(compute_dtype)


def _suits_fp8_activations(w: Tensor) -> bool:
    """Whether weights are fp8 with no zero points, and no scale of theirs changes inside a block of activations."""
    if not isinstance(w, QuantizedView) or w.format.dtype != _FP8 or w.zero_points is not None:
        return False
    return is_one(w.scales.shape[-1]) or (w.block[1] or 0) % BLOCK_LENGTH == 0


def checked(compute_dtype: str | None, activations: Tensor, weights: Mapping[str, Tensor]) -> str | None:
    """Checks `compute_dtype` against a product's weights, by their names, and gives it as an option."""
    if compute_dtype is None or compute_dtype == values_dtype(activations):
        return None
    if compute_dtype != _FP8:
        own = values_dtype(activations)
        raise ValueError(f"compute_dtype must be None, {_FP8}, or the activations' own {own}, got {compute_dtype}")
    for name, w in weights.items():
        if _suits_fp8_activations(w):
            continue
        actual = array.description(w) if isinstance(w, QuantizedView) else f"an array of {dtypes.of(w)}"
        raise ValueError(
            f"compute_dtype={_FP8} needs {name} to be a Quantized of that dtype with no zero points, in blocks of "
            f"{BLOCK_LENGTH} entries or of all of k, got {actual}"
        )
    return compute_dtype


def unrounded(options: Options) -> Options:
    """The options of a product that is linear in its activations."""
    return options._replace(compute_dtype=None)


def rounded(xp: Backend, x: Tensor) -> Tensor:
    """The numbers that the activations are rounded to, in float32."""
    return array.dequantize(xp, quantize.by_array_steps(xp, x, ACTIVATION_FORMAT))


def call_rounded(xp: Backend, operation: Operation, x: Operands, options: Options, dtype: str) -> Results:
    """The plain version, which is the product of the rounded activations in the dtype that it dequantises to."""
    first = xp.cast(rounded(xp, x[0]), dtype)
    return xp.call(operation, x._replace(**{x._fields[0]: first}), unrounded(options))


def plan_rounded(planner: Planner, x: Operands, options: Options, devices: int) -> Plan | str:
    """The plan that quantises the activations, and then follows the plan for operands that are both fp8."""
    name, (*rows, k), dtype = x._fields[0], x[0].shape, dtypes.of(x[0])
    leaves = OperandType((*rows, k), _FP8), OperandType((*rows, -(-k // BLOCK_LENGTH)), "float32"), None
    types = x._replace(**{name: QuantizedView(*leaves, ACTIVATION_FORMAT, dtype)})
    if isinstance(plan := planner(types, unrounded(options), devices), str):
        return plan

    def run(xp: Backend, views: Operands) -> Results:
        if refusal(x[0]):
            values, scales, _ = quantize.by_array_steps(xp, views[0], ACTIVATION_FORMAT).leaves
        else:
            values, scales = quantize.launch(xp, views[0])
        view = QuantizedView(values, scales, None, ACTIVATION_FORMAT, dtype)
        return plan.run(xp, views._replace(**{name: view}))

    return plan._replace(run=run, copies=[*plan.copies, f"{name} (quantised)"])
