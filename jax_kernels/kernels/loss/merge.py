"""Brings each token's tiles to one shift, which is the largest of theirs, and adds up their sums of exponentials.

A warp owns one token, and its lanes take the tiles in turn, so the order of summing never changes. Where the
exponentials are stored, it also rescales those of any tile whose shift was lower. The factors are powers of two.
It merges the tiles' `Statistics` too, if any are wanted.
"""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.loss.planning.arguments import LOWEST_EXPONENT, ExpLogitsArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _LOADS_IN_FLIGHT = 4, 8
_COLUMNS_PER_LOAD = 256  # Each lane of a warp loads 8 columns.


def _load_shift_and_sum(tile_sums: Int64, tile: Uint32, tiles: Uint32) -> list[Float32]:
    """Loads a token's shift and sum in a tile. Past the last tile, it gives the last shift and a sum of zero."""
    address = tile_sums + Int64(ptx.smaller(tile, tiles - 1)) * 8
    shift, exp_sum = ptx.load_vector("global", address, Float32, words=2)
    return [shift, ptx.select(tile < tiles, exp_sum, 0.0)]


def _warp_maximum(x: Float32) -> Float32:
    return ptx.reduce_lanes(ptx.float_maximum, x)


def _warp_sum(x: Float32) -> Float32:
    return ptx.reduce_lanes(operator.add, x)


class _Merged(NamedTuple):
    """A lane's share of a token's `Statistics`, over the tiles that it has seen."""

    exponent_sum: Float32
    best_logit: Float32
    best_column: Uint32

    def with_tile(self, record: Int64, exists: Boolean, lowering: Float32, exp_sum: Float32) -> "_Merged":
        """Adds a later tile, whose exponents all change by `lowering` as it takes the token's shift."""
        exponent_sum, logit, column, _ = ptx.load_vector("global", record, Float32, when=exists)
        lowered = ptx.fma(ptx.float_maximum(lowering, Float32(LOWEST_EXPONENT)), exp_sum, exponent_sum)
        is_better = exists & (logit > self.best_logit)
        return _Merged(
            ptx.fma(lowered, ptx.exp2(lowering), self.exponent_sum),
            ptx.select(is_better, logit, self.best_logit),
            ptx.select(is_better, ptx.bitcast(column, Uint32), self.best_column),
        )


def _write_token(args: ExpLogitsArguments, token: Int64, shift: Float32, exp_sum: Float32) -> None:
    """Writes a token's shift and the total of the lanes' sums. A label outside the table gets the logit 0."""
    exp_sum = _warp_sum(exp_sum)
    is_first, lacks_label = ptx.lane() == 0, ptx.load("global", args.labels + token * 4) >= Uint32(args.n)
    ptx.store("global", args.shifts + token * 4, shift, when=is_first)
    ptx.store("global", args.exp_sums + token * 4, exp_sum, when=is_first)
    ptx.store("global", args.label_logits + token * 4, Float32(0), when=is_first & lacks_label)


@dataclasses.dataclass(frozen=True)
class MergeKernel:
    tile_n: int
    dtype: str | None  # the dtype of the exponentials, or None if they are not stored
    gives_entropy: bool
    gives_best: bool

    def _write_statistics(self, args: ExpLogitsArguments, token: Int64, merged: _Merged) -> None:
        results, is_first = args.statistics, ptx.lane() == 0
        if self.gives_entropy:
            ptx.store("global", results.exponent_sums + token * 4, _warp_sum(merged.exponent_sum), when=is_first)
        if self.gives_best:
            best = _warp_maximum(merged.best_logit)
            column = ptx.warp_reduce("min", ptx.select(merged.best_logit == best, merged.best_column, Uint32(args.n)))
            ptx.store("global", results.best_logits + token * 4, best, when=is_first)
            ptx.store("global", results.best_columns + token * 4, column, when=is_first)

    def _rescale(self, args: ExpLogitsArguments, token: Int64, first: Uint32, factor: Float32) -> None:
        """Rescales a token's stored exponentials in the 32 tiles from `first` on. Lane i has tile i's factor."""
        out, dtype = args.product.out, str(self.dtype)
        for start in range(0, 32 * self.tile_n, _LOADS_IN_FLIGHT * _COLUMNS_PER_LOAD):
            loaded = []
            for offset in (start + i * _COLUMNS_PER_LOAD + ptx.lane() * 8 for i in range(_LOADS_IN_FLIGHT)):
                tile_factor, column = ptx.shuffle_from(factor, offset // self.tile_n), first * self.tile_n + offset
                address = out.address + (token * out.columns + Int64(column)) * 2
                changes = (tile_factor < 1.0) & (column < Uint32(out.columns))
                loaded.append((tile_factor, address, changes, ptx.load_vector("global", address, when=changes)))
            for tile_factor, address, changes, words in loaded:
                scaled = [x * tile_factor for x in ptx.unpacked(dtype, words)]
                ptx.store_vector("global", address, ptx.packed(dtype, scaled), when=changes)

    @cute.kernel
    def merge(self, args: ExpLogitsArguments) -> None:
        token = Int64(ptx.block()) * _WARPS + Int64(ptx.warp())
        tokens = Uint32(args.product.out.batch * args.product.out.rows)
        if token < Int64(ptx.load("global.nc", args.count, when=args.count != 0, otherwise=tokens)):
            tiles = ceil_div(Uint32(args.n), self.tile_n)
            tile_sums = args.tile_sums + token * Int64(tiles) * 8
            first, shift = Uint32(0), Float32(-math.inf)
            while first < tiles:
                shift = ptx.float_maximum(shift, _load_shift_and_sum(tile_sums, first + ptx.lane(), tiles)[0])
                first += 32
            first, shift, exp_sum = Uint32(0), _warp_maximum(shift), Float32(0)
            merged = _Merged(Float32(0), Float32(-math.inf), Uint32(0))
            while first < tiles:
                shift_and_sum = _load_shift_and_sum(tile_sums, first + ptx.lane(), tiles)
                factor = ptx.exp2(shift_and_sum[0] - shift)
                exp_sum = ptx.fma(shift_and_sum[1], factor, exp_sum)
                if const_expr(self.gives_entropy or self.gives_best):
                    tile = first + ptx.lane()
                    record = args.statistics.tile_records + (token * Int64(tiles) + Int64(tile)) * 16
                    merged = merged.with_tile(record, tile < tiles, shift_and_sum[0] - shift, shift_and_sum[1])
                if const_expr(self.dtype):
                    if ptx.warp_any(factor < 1.0):
                        self._rescale(args, token, first, factor)
                first += 32
            _write_token(args, token, shift, exp_sum)
            self._write_statistics(args, token, merged)

    def launch(self, stream: Any, args: ExpLogitsArguments) -> None:
        ptx.name_kernel(self.merge, "loss_exp_logits_merge")
        blocks = ceil_div(Uint32(args.product.out.batch * args.product.out.rows), _WARPS)
        self.merge(args).launch(grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), stream=stream)
