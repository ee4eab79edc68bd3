"""The launch arguments of the quantised products. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.runtime.launch import Slot


class BlockScales(NamedTuple):
    """A matrix's scales and zero points. Both are [batch, rows, columns], with the batch of that matrix."""

    scales: Slot  # the address of the scales, or null
    zero_points: Slot  # the address of the zero points, or null
    rows: Slot
    columns: Slot
    block_rows: Slot  # how many of the matrix's rows share a scale
    block_k: Slot  # how many entries along K share a scale


class QuantizedGemmArguments(NamedTuple):
    ragged: RaggedGemmArguments  # A dense product uses only its `product`. In a layer of experts, `sizes` is null.
    a: BlockScales
    b: BlockScales
    up: BlockScales
    up_start: Slot  # up's first row, if it lies in the gate's matrix
    up_bias: Slot  # the address of up's bias, which may be that of the gate's
    slice_sums: Slot  # the address of float32 scratch, [batch, slices, m, n], or null if K is not sliced
    slices: Slot
    entries: Slot  # in a layer of experts whose `a` has a row for each token, the address of the entry in each row
    experts_per_token: Slot


class QuantizeArguments(NamedTuple):
    x: Slot  # the address of [rows, k]
    values: Slot  # the address of the fp8 result, [rows, k]
    scales: Slot  # the address of the float32 result, [rows, blocks in a row]
    blocks: Slot  # the number of blocks in all
    k: Slot
