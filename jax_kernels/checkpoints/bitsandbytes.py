"""Reads the NF4 weights that bitsandbytes writes."""

import json
import math

import numpy as np

from jax_kernels.checkpoints.folder import Entry, Json
from jax_kernels.checkpoints.layer import Format, Layer, Parts, blocks_in, setting
from jax_kernels.operations.quantized.codes import NF4_VALUES

_STATE = "*.quant_state.bitsandbytes__nf4"


class Bitsandbytes(Format):
    """The weight is flat, with the high half of a byte first, and its blocks run on from one row into the next.

    The scales may be quantised themselves. Those are decoded to float32, since no narrower type holds them exactly.
    """

    keys = ("*", "*.absmax", "*.quant_map", "*.nested_absmax", "*.nested_quant_map", _STATE)

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        setting(config, "load_in_8bit", [False], False)
        setting(config, "bnb_4bit_quant_type", ["nf4"], "fp4")

    def weight_name(self, name: str, entry: Entry) -> str | None:
        if name.endswith(_STATE[1:]):
            return name.removesuffix(_STATE[1:])
        return name if name.endswith("weight") and entry.dtype == "uint8" else None

    def _scales(self, layer: Layer, state: Json, count: int) -> np.ndarray:
        if "nested_blocksize" not in state:
            return layer.read("*.absmax", "float32", (count,))
        size = state["nested_blocksize"]
        numbers = layer.read("*.nested_quant_map", "float32", (256,))[layer.read("*.absmax", "uint8", (count,))]
        outer = layer.read("*.nested_absmax", "float32", (blocks_in(count, size),))
        return numbers * outer.repeat(size)[:count] + np.float32(state["nested_offset"])

    def parts(self, layer: Layer) -> Parts:
        state = json.loads(layer.read(_STATE, "uint8").tobytes())
        if not np.array_equal(layer.read("*.quant_map"), np.array(NF4_VALUES, np.float32)):
            raise ValueError("its quant_map is not NF4's table")
        (*rows, k), size, data = state["shape"], state["blocksize"], layer.read("*").reshape(-1).view(np.uint8)
        if k % 2 or 2 * data.size != k * math.prod(rows):
            raise ValueError(
                f"its shape {(*rows, k)} must have an even k, and twice as many entries as its {data.size} bytes"
            )
        length = math.gcd(k, size)  # Blocks of this length lie inside both a row and one of the stored blocks.
        scales = self._scales(layer, state, blocks_in(2 * data.size, size)).repeat(size // length)
        scales = scales[: 2 * data.size // length].reshape(*rows, k // length)
        return Parts((data << 4 | data >> 4).reshape(*rows, k // 2), scales, "nf4", (1, length))
