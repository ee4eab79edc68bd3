"""Reads unsigned codes of 4 or 8 bits that are packed into int32 words, and AWQ and GPTQ, which store only those."""

import numpy as np

from jax_kernels.checkpoints.folder import Entry, Json
from jax_kernels.checkpoints.layer import Format, Layer, Parts, blocks_in, group_size, setting
from jax_kernels.operations.quantized.array import Block


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """The codes along the last axis, from each word's lowest bits up, as uint8."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


def paired(codes: np.ndarray) -> np.ndarray:
    """Puts two neighbouring codes of 4 bits into each byte, with the first in its low half."""
    if codes.shape[-1] % 2:
        raise ValueError(f"k must be even for values of 4 bits, got {codes.shape[-1]}")
    return codes[..., ::2] | codes[..., 1::2] << 4


def signed_parts(
    codes: np.ndarray,
    zero_codes: np.ndarray | None,
    scales: np.ndarray,
    bits: int,
    block: Block,
    order: np.ndarray | None,
) -> Parts:
    """The parts of a weight [..., n, k] from its unsigned codes, with its columns in `order` if there is one.

    The middle of the codes' range is subtracted from each, and from each zero point.
    """
    if order is not None:
        codes = np.take_along_axis(codes, order[..., None, :], -1)
    middle = np.uint8(1 << bits - 1)
    values = (codes ^ middle).view(np.int8) if bits == 8 else paired(codes ^ middle)
    zero_points = None if zero_codes is None else (zero_codes - middle).view(np.int8)
    return Parts(values, scales, f"int{bits}", block, zero_points, order=order)


def order_of(groups: np.ndarray, size: int | None) -> np.ndarray | None:
    """From each column's group, gives the order that makes a group's columns neighbours, or None if they are."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    k = groups.shape[-1]
    if (np.take_along_axis(groups, order, -1) != np.arange(k) // (size or k)).any():
        raise ValueError(f"g_idx must put {size or k} columns in each group, as the config's group_size says")
    return None if (order == np.arange(k)).all() else order


class _WithQweight(Format):
    """AWQ and GPTQ name their tensors alike, and differ in how they pack their codes."""

    keys = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.group_size = group_size(config)

    def weight_name(self, name: str, entry: Entry) -> str | None:
        return name.removesuffix("qweight") + "weight" if name.rpartition(".")[2] == "qweight" else None

    def _parts(self, layer: Layer, codes: np.ndarray, zero_codes: np.ndarray | None, bits: int) -> Parts:
        """Finishes a weight from its codes [..., n, k] and those of its zero points [..., n, groups]."""
        *batch, n, k = codes.shape
        scales, order = layer.read("scales", shape=(*batch, blocks_in(k, self.group_size), n)).mT, None
        if "g_idx" in layer or self.config.get("desc_act"):
            order = order_of(layer.read("g_idx", shape=(*batch, k)), self.group_size)
        return signed_parts(codes, zero_codes, scales, bits, (1, self.group_size), order)


class Awq(_WithQweight):
    """Codes are packed along n, and nibble j of a word holds column (0, 2, 4, 6, 1, 3, 5, 7)[j]."""

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        setting(config, "bits", [4])
        setting(config, "zero_point", [True], True)
        for key in ("version", "format"):
            setting(config, key, ["gemm"], "gemm")
        if config.get("backend") == "llm-awq":
            raise ValueError("the config's backend is 'llm-awq', which packs its weights in another way")

    def parts(self, layer: Layer) -> Parts:
        def codes(key: str, shape: tuple[int, ...]) -> np.ndarray:
            nibbles = unpacked(layer.read(key, "int32", shape), 4)
            return nibbles.reshape(*shape, 2, 4).mT.reshape(nibbles.shape).mT

        *batch, k, words = layer.matrix_shape("qweight")
        zero_codes = codes("qzeros", (*batch, blocks_in(k, self.group_size), words))
        return self._parts(layer, codes("qweight", (*batch, k, words)), zero_codes, 4)


class Gptq(_WithQweight):
    """Codes are packed along k, and zero points along n. Except in gptq_v2, each zero point is stored less one."""

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.bits = setting(config, "bits", [4, 8])
        setting(config, "is_marlin_format", [False], False)
        key = "checkpoint_format" if config.get("checkpoint_format") else "format"
        self.zero_offset = np.uint8(setting(config, key, ["gptq", "gptq_v2"], "gptq") == "gptq")

    def parts(self, layer: Layer) -> Parts:
        *batch, words, n = layer.matrix_shape("qweight")
        per_word, codes = 32 // self.bits, unpacked(layer.read("qweight", "int32").mT, self.bits)
        stored = layer.read("qzeros", "int32", (*batch, blocks_in(words * per_word, self.group_size), n // per_word))
        zero_codes = (unpacked(stored, self.bits).mT + self.zero_offset) & np.uint8(2**self.bits - 1)
        is_symmetric = self.config.get("sym", True) and (zero_codes == 2 ** (self.bits - 1)).all()
        return self._parts(layer, codes, None if is_symmetric else zero_codes, self.bits)
