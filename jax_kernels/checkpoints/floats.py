"""The formats whose values are floating-point numbers, and are stored as a Quantized takes them."""

import math

import numpy as np

from jax_kernels.checkpoints.folder import PACKED_FP4, Entry, Json
from jax_kernels.checkpoints.layer import Format, Layer, Parts, block_size

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
_MX_BLOCK = (1, 32)
_DEFAULT_FP8_BLOCK = (128, 128)  # transformers assumes it where a config names none.


class FineGrainedFp8(Format):
    """fp8 with a scale for each block or for the whole matrix. Values in int8 are pairs of fp4, as in DeepSeek-V4."""

    _SCALES = ("*_scale_inv", "*_scale", "scale")
    keys = ("*", *_SCALES, "*_activation_scale", "activation_scale", "input_scale")

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.block = block_size(config, "weight_block_size") if config.get("weight_block_size") else None

    def weight_name(self, name: str, entry: Entry) -> str | None:
        return name if entry.dtype in (FP8, "int8", PACKED_FP4) and len(entry.shape) > 1 else None

    def parts(self, layer: Layer) -> Parts:
        scales = layer.read(next((key for key in self._SCALES if key in layer), self._SCALES[0]))
        if (values := layer.read("*")).dtype.name != FP8:
            return Parts(values.view(np.uint8), scales, FP4, _MX_BLOCK)
        if self.block is None and scales.size == math.prod(values.shape[:-2]):
            return Parts(values, scales.reshape(values.shape[:-2]), FP8, (None, None))
        return Parts(values, scales, FP8, self.block or _DEFAULT_FP8_BLOCK)


class Mxfp4(Format):
    """gpt-oss's blocks of 32 fp4 values, each with the bits of an e8m0 scale."""

    keys = ("*_blocks", "*_scales")

    def weight_name(self, name: str, entry: Entry) -> str | None:
        return name.removesuffix("_blocks") if name.endswith("_blocks") else None

    def parts(self, layer: Layer) -> Parts:
        shape = layer.matrix_shape("*_scales")
        blocks = layer.read("*_blocks", "uint8", (*shape, _MX_BLOCK[1] // 2))
        return Parts(blocks.reshape(*shape[:-1], -1), layer.read("*_scales"), FP4, _MX_BLOCK)
