"""The formats of compressed-tensors, which llm-compressor writes. Each group of layers has a scheme of its own."""

import math
import re

import numpy as np

from jax_kernels.checkpoints import integers
from jax_kernels.checkpoints.floats import FP4, FP8
from jax_kernels.checkpoints.folder import Entry, Json
from jax_kernels.checkpoints.layer import Format, Layer, Parts, block_size, blocks_in, group_size, setting
from jax_kernels.operations.quantized.array import Block

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def _block(scheme: Json) -> Block:
    strategy = setting(scheme, "strategy", ["tensor", "channel", "group", "tensor_group", "block"])
    if strategy == "block":
        return block_size(scheme, "block_structure")
    if strategy == "tensor":
        return None, None
    return 1, None if strategy == "channel" else group_size(scheme)


def _for_each_block(layer: Layer, key: str, shape: tuple[int, ...], block: Block) -> np.ndarray:
    """Reads the scales or the zero points of a weight of some shape."""
    counts = (*shape[:-2], *map(blocks_in, shape[-2:], block))
    is_one_number = block == (None, None) and math.prod(layer.entry(key).shape) == math.prod(counts)
    return layer.read(key, shape=None if is_one_number else counts).reshape(counts)


class CompressedTensors(Format):
    keys = (
        *("*", "*_packed", "*_scale", "*_zero_point", "*_shape", "*_g_idx", "*_global_scale"),
        *("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point"),
    )

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        setting(config, "format", _LAYOUTS)
        setting(config.get("sparsity_config") or {}, "format", ["dense"], "dense")
        if (config.get("transform_config") or {}).get("config_groups"):
            raise ValueError("the config has a transform_config, whose rotations the weights alone do not express")
        self.schemes: dict[str, Json] = {}  # by target, which is a module's name, a pattern or a class
        for name, group in (config.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise ValueError(f"the config's group {name} must give its targets and weights, got {group!r:.60}")
            setting(group, "format", _LAYOUTS, config["format"])
            if group.get("weights"):
                self.schemes |= dict.fromkeys(group["targets"], group["weights"])

    def weight_name(self, name: str, entry: Entry) -> str | None:
        if name.endswith("_packed"):
            return name.removesuffix("_packed")
        is_narrow = entry.dtype in (FP8, "int8") and len(entry.shape) > 1
        return name if is_narrow and not name.endswith(("_scale", "_zero_point")) else None

    def _scheme(self, layer: Layer) -> Json:
        """Finds a layer's scheme by its module's name, else by a pattern, else by the class that the name suggests."""
        module = layer.name.removesuffix(".weight")
        patterns = [x for x in sorted(self.schemes) if x.startswith("re:") and re.match(x[3:], module)]
        classes = ["Embedding", "Linear"] if "embed" in module else ["Linear"]
        for target in (module, *patterns, *classes):
            if target in self.schemes:
                return self.schemes[target]
        raise ValueError(f"none of the config's targets matches it: {', '.join(self.schemes):.200}")

    def _packed_integers(self, layer: Layer, scheme: Json, bits: int, block: Block) -> Parts:
        *batch, n, k = shape = tuple(layer.read("*_shape").tolist())
        words = layer.read("*_packed", "int32", (*batch, n, blocks_in(k, 32 // bits)))
        codes, zero_codes, order = integers.unpacked(words, bits)[..., :k], None, None
        scales = _for_each_block(layer, "*_scale", shape, block)
        if not scheme.get("symmetric", True) and block[0] == 1:  # These are packed along n.
            words = layer.read("*_zero_point", "int32", (*batch, blocks_in(n, 32 // bits), scales.shape[-1]))
            zero_codes = integers.unpacked(words.mT, bits)[..., :n].mT
        if "*_g_idx" in layer or scheme.get("actorder") in ("group", "dynamic", True):
            order = integers.order_of(layer.read("*_g_idx", shape=(*batch, k)), block[1])
        return integers.signed_parts(codes, zero_codes, scales, bits, block, order)

    def parts(self, layer: Layer) -> Parts:
        scheme = self._scheme(layer)
        kind, bits = setting(scheme, "type", ["int", "float"], "int"), setting(scheme, "num_bits", [4, 8], 8)
        block, shape = _block(scheme), layer.matrix_shape("*_packed" if "*_packed" in layer else "*")
        if kind == "int" and "*_packed" in layer:
            found = self._packed_integers(layer, scheme, bits, block)
        elif "*_g_idx" in layer:
            raise ValueError("it has a g_idx, which is supported only beside packed integers")
        elif kind == "float" and bits == 4:
            scales = _for_each_block(layer, "*_scale", (*shape[:-1], 2 * shape[-1]), block)
            found = Parts(layer.read("*_packed", "uint8"), scales, FP4, block)
        else:  # Integers of 4 bits that are not packed take a byte each.
            dtype = "int8" if kind == "int" else FP8
            found = Parts(layer.read("*", dtype), _for_each_block(layer, "*_scale", shape, block), dtype, block)
        if not scheme.get("symmetric", True) and found.zero_points is None:
            zero_points = layer.read("*_zero_point")
            found = found._replace(zero_points=zero_points.reshape(found.scales.shape))
        if scheme["strategy"] == "tensor_group":  # The scales are divided by it.
            found = found._replace(global_scale=1 / layer.read("*_global_scale").astype(np.float32))
        return found
