"""Adds each token's x, times a factor, to its label's row of the table's gradient.

The tokens come sorted by row. A warp owns 256 columns of one position in that order, and works only if its position is
the first with that row. It then adds all tokens of that row in float32, in their order, so there are no atomics.
A token whose row is negative is skipped.
"""

import dataclasses
from typing import Any

from cutlass import Float32, Int32, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.loss.planning.arguments import LabelRowsArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _COLUMNS_PER_WARP = 4, 256
_TOKENS_IN_FLIGHT = 8  # A warp loads this many tokens before it uses any.


def _row_at(args: LabelRowsArguments, position: Uint32) -> Int32:
    """The table's row at a sorted position. It is -1 past either end, as the position before the first wraps round."""
    return ptx.load(
        "global.nc", args.rows + Int64(position) * 4, Int32, when=position < Uint32(args.tokens), otherwise=-1
    )


def _load_sums(address: Int64) -> list[Float32]:
    return [x for half in (0, 1) for x in ptx.load_vector("global", address + 16 * half, Float32)]


def _store_sums(address: Int64, sums: list[Float32]) -> None:
    for half in (0, 1):
        ptx.store_vector("global", address + 16 * half, sums[4 * half :][:4])


@dataclasses.dataclass(frozen=True)
class AddLabelRows:
    dtype: str

    def _add_tokens(
        self, args: LabelRowsArguments, sums: list[Float32], first: Uint32, row: Int32, column: Uint32
    ) -> list[Float32]:
        """Adds to the sums those of the next few tokens, from position `first` on, whose label is this row."""
        positions = [(first + i, _row_at(args, first + i) == row) for i in range(_TOKENS_IN_FLIGHT)]
        tokens = [
            (Int64(ptx.load("global.nc", args.order + Int64(x) * 4, when=matches)), matches) for x, matches in positions
        ]
        factors = [ptx.load("global.nc", args.factors + token * 4, Float32, when=matches) for token, matches in tokens]
        addresses = [(args.x + (token * args.width + Int64(column)) * 2, matches) for token, matches in tokens]
        vectors = [ptx.load_vector("global.nc", address, when=matches) for address, matches in addresses]
        for factor, words in zip(factors, vectors, strict=True):
            sums = [ptx.fma(factor, *pair) for pair in zip(ptx.unpacked(self.dtype, words), sums, strict=True)]
        return sums

    @cute.kernel
    def kernel(self, args: LabelRowsArguments) -> None:
        position, column = ptx.block() * _WARPS + ptx.warp(), Uint32(cute.arch.block_idx()[1]) * _COLUMNS_PER_WARP
        row, column = _row_at(args, position), column + ptx.lane() * 8
        if (row >= 0) & (row != _row_at(args, position - 1)) & (column < Uint32(args.width)):
            address = args.sums + (Int64(row) * args.width + Int64(column)) * 4
            sums = _load_sums(address)
            while _row_at(args, position) == row:
                sums = self._add_tokens(args, sums, position, row, column)
                position += _TOKENS_IN_FLIGHT
            _store_sums(address, sums)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        args = ptx.named_arguments(LabelRowsArguments, arguments)
        grid = ceil_div(Uint32(args.tokens), _WARPS), ceil_div(Uint32(args.width), _COLUMNS_PER_WARP), 1
        ptx.name_kernel(self.kernel, f"loss_label_rows_{self.dtype}")
        self.kernel(args).launch(grid=grid, block=(32 * _WARPS, 1, 1), stream=stream)
