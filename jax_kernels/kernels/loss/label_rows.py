"""Adds each token's x, times a factor, to its label's row of the table's gradient.

The tokens come sorted by row. A warp owns 256 columns of one position in that order, and works only if its position is
the first with that row. It then sums the whole run in float32, in the order of the tokens, so there are no atomics.
A negative row stands for none.
"""

import dataclasses
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.loss.planning.arguments import LabelRowsArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _COLUMNS = 4, 256
_AT_ONCE = 8  # tokens whose loads are in flight together


def _row(job: LabelRowsArguments, position: Uint32) -> Int32:
    """It is -1 past either end, since the position before the first wraps around."""
    return ptx.load(
        "global.nc", job.rows + Int64(position) * 4, Int32, when=position < Uint32(job.tokens), otherwise=-1
    )


def _loaded(address: Int64) -> list[Float32]:
    return [x for half in (0, 1) for x in ptx.load_vector("global", address + 16 * half, Float32)]


def _store(address: Int64, sums: list[Float32]) -> None:
    for half in (0, 1):
        ptx.store_vector("global", address + 16 * half, sums[4 * half :][:4])


@dataclasses.dataclass(frozen=True)
class AddLabelRows:
    dtype: str

    def _added(
        self, job: LabelRowsArguments, sums: list[Float32], first: Uint32, row: Int32, column: Uint32
    ) -> list[Float32]:
        """The sums with those of the next tokens added that have this row."""
        places = [(first + i, _row(job, first + i) == row) for i in range(_AT_ONCE)]
        tokens = [(Int64(ptx.load("global.nc", job.order + Int64(x) * 4, when=has)), has) for x, has in places]
        factors = [ptx.load("global.nc", job.factors + token * 4, Float32, when=has) for token, has in tokens]
        addresses = [(job.x + (token * job.width + Int64(column)) * 2, has) for token, has in tokens]
        vectors = [ptx.load_vector("global.nc", address, when=has) for address, has in addresses]
        for factor, words in zip(factors, vectors, strict=True):
            sums = [ptx.fma(factor, *pair) for pair in zip(ptx.unpacked(self.dtype, words), sums, strict=True)]
        return sums

    @cute.kernel
    def kernel(self, job: LabelRowsArguments) -> None:
        position, column = ptx.block() * _WARPS + ptx.warp(), Uint32(cute.arch.block_idx()[1]) * _COLUMNS
        row, column = _row(job, position), column + ptx.lane() * 8
        if (row >= 0) & (row != _row(job, position - 1)) & (column < Uint32(job.width)):
            address = job.sums + (Int64(row) * job.width + Int64(column)) * 4
            sums = _loaded(address)
            while _row(job, position) == row:
                sums = self._added(job, sums, position, row, column)
                position += _AT_ONCE
            _store(address, sums)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        job = ptx.named(LabelRowsArguments, arguments)
        grid = ceil_div(Uint32(job.tokens), _WARPS), ceil_div(Uint32(job.width), _COLUMNS), 1
        ptx.name_kernel(self.kernel, f"loss_label_rows_{self.dtype}")
        self.kernel(job).launch(grid=grid, block=(32 * _WARPS, 1, 1), stream=stream)
