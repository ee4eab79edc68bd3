"""The `Tunable` of the kernel that rounds activations [..., k] to e4m3. It gives their values and their scales."""

import math

from jax_kernels.kernels.quantized.planning.arguments import QuantizeArguments
from jax_kernels.runtime.launch import Pointer, Size
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

BLOCK_LENGTH, ENTRIES_PER_LANE = 128, 8
_DTYPES = ("bfloat16", "float16", "float32")


def refusal(x: Array) -> str | None:
    if x.dtype not in _DTYPES:
        return f"the kernel rounds {', '.join(_DTYPES)}"
    if not isinstance(k := x.shape[-1], int) or k % ENTRIES_PER_LANE:
        return f"the kernel takes rows whose length is a multiple of {ENTRIES_PER_LANE}"
    if math.prod(size for size in x.shape[:-1] if isinstance(size, int)) * -(-k // BLOCK_LENGTH) >= 1 << 31:
        return "the kernel takes under 2**31 blocks"
    return None


def _results(call: Call) -> list[Array]:
    *rows, k = call.inputs[0].shape
    return [Array((*rows, k), "float8_e4m3fn"), Array((*rows, -(-k // BLOCK_LENGTH)), "float32")]


QUANTIZE = Tunable(
    name="quantize",
    entry="jax_kernels.kernels.quantized.quantize:Quantize",
    results=_results,
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=lambda call, config: {"dtype": call.inputs[0].dtype},
    arguments=lambda call, config, target: QuantizeArguments(
        Pointer(0), Pointer(1), Pointer(2), Size(2), Size.of(0, -1)
    ),
    refusal=lambda call, target: refusal(call.inputs[0]),
    exact=True,
    prepares=True,
)
