"""The operation that rounds activations to fp8 in blocks of 128. `quantize` calls it, since it has a kernel."""

from typing import NamedTuple

from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH, QUANTIZE
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.core.rules import Plan, Rules
from jax_kernels.operations.quantized import array
from jax_kernels.operations.quantized.array import ACTIVATION_FORMAT, Format, QuantizedLeaves
from jax_kernels.runtime.shapes import Tensor


class Operands(NamedTuple):
    x: Tensor


class Options(NamedTuple):
    blocks: int  # the number of blocks in a row


QUANTIZATION = Operation(
    name="quantize",
    operands=Operands,
    options=Options,
    results=("values", "scales"),
    axes="x: m k -> m k, m blocks",
    dtypes=lambda x, options: [ACTIVATION_FORMAT.dtype, "float32"],
    split="... m",
    separable=lambda x, options: "m",
)


def _plain(xp: Backend, x: Operands, options: Options) -> Results:
    return array.quantize(xp, x.x, ACTIVATION_FORMAT).leaves[:2]


def launch(xp: Backend, x: Tensor) -> Results:
    """Launches the kernel from within a plan, and gives the values and the scales."""
    return xp.launch(QUANTIZE, [xp.dense(x)], None)


def quantize(xp: Backend, x: Tensor, format_: Format) -> QuantizedLeaves:
    """Checks and quantises an array. The activations' format goes through the operation, and so may take its kernel."""
    array.check_quantizable(x)
    if format_ != ACTIVATION_FORMAT or not isinstance(k := x.shape[-1], int) or k == 0:
        return array.quantize(xp, x, format_)
    values, scales = xp.call(QUANTIZATION, Operands(x), Options(-(-k // BLOCK_LENGTH)))
    return array.new_array(QuantizedLeaves(values, scales, None, format_))


RULES = (
    Rules(
        operation=QUANTIZATION,
        plain=_plain,
        is_composite=True,
        plan=lambda types, options, devices: Plan(lambda xp, x: launch(xp, x.x)),
        outruns_plain=lambda x: False,
        heeds_invariance=False,
    ),
)
