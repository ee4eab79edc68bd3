"""The launch arguments of the quantised products. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.runtime.launch import Slot


class Blocks(NamedTuple):
    """A matrix's scales and zero points. Both are [batch, rows, columns], with the batch of that matrix."""

    scales: Slot  # their address, or null
    zero_points: Slot
    rows: Slot
    columns: Slot
    block_rows: Slot  # how many of the matrix's rows share an entry
    block_k: Slot


class QuantizedGemmArguments(NamedTuple):
    ragged: RaggedGemmArguments  # In a dense product, all but its `product` is null. After a routing, `sizes` is.
    a: Blocks
    b: Blocks
    up: Blocks
    up_start: Slot  # the row at which up begins, if it lies in the gate's matrix
