"""The launch arguments of the quantised products. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.kernels.moe.planning.arguments import TrainingArguments
from jax_kernels.runtime.launch import Slot


class ScaleArrays(NamedTuple):
    """The addresses of a matrix's other leaves, or null for those that it lacks."""

    scales: Slot
    zero_points: Slot
    global_scale: Slot  # a float32 for each matrix


class BlockScales(NamedTuple):
    """A matrix's scales and zero points. Both are [batch, rows, columns], with the batch of that matrix."""

    arrays: ScaleArrays
    rows: Slot
    columns: Slot
    block_rows: Slot  # how many of the matrix's rows share a scale
    block_k: Slot  # how many entries along K share a scale


class QuantizedGemmArguments(NamedTuple):
    ragged: RaggedGemmArguments  # A dense product uses only its `product`. In a layer of experts, `sizes` is null.
    a: BlockScales
    b: BlockScales
    up: ScaleArrays  # They have the shapes of those of `b`.
    up_start: Slot  # up's first row, if it lies in the gate's matrix
    up_bias: Slot  # the address of up's bias, which may be that of the gate's
    partial_sums: Slot  # the address of scratch, which is float32 [batch, slices, m, n] or else stream-K's; or null
    slices: Slot
    entries: Slot  # in a layer of experts whose `a` has a row for each token, the address of the entry in each row
    experts_per_token: Slot


class QuantizedTrainingArguments(NamedTuple):
    gemm: QuantizedGemmArguments
    training: TrainingArguments


class FewTokensArguments(NamedTuple):
    """The arguments of a product in a layer that is not sorted. Only the first product has the last three."""

    gemm: QuantizedGemmArguments
    experts: Slot  # the address of each entry's expert
    tokens: Slot
    rows: Slot  # the address at which to write each entry's row
    next_b: Slot  # the address of the second product's values
    next_matrix_bytes: Slot  # the size of one expert's


class RoundingArguments(NamedTuple):
    gemm: QuantizedGemmArguments  # Its result is scratch, which is not used if the epilogue rounds.
    values: Slot  # the address of the fp8 result, [rows, n]
    scales: Slot  # the address of the float32 result, [rows, blocks in a row]


class QuantizeArguments(NamedTuple):
    x: Slot  # the address of [rows, k]
    values: Slot  # the address of the fp8 result, [rows, k]
    scales: Slot  # the address of the float32 result, [rows, blocks in a row]
    blocks: Slot  # the number of blocks in all
    k: Slot
