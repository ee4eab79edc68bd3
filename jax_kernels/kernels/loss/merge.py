"""Brings each token's tiles to one shift, which is the largest of theirs, and adds up their totals.

A warp owns one token, and its lanes take the tiles in turn, so the order of summing never changes. Where the masses
are stored, it also rescales those of any tile whose shift was lower. The factors are powers of two.
"""

import dataclasses
import math
from typing import Any

from cutlass import Float32, Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.loss.planning.arguments import ExpLogitsArguments
from jax_kernels.kernels.ptx import ceil_div

_WARPS, _LOADS = 4, 8
_COLUMNS = 256  # that a warp reads with one load
_DISTANCES = (1, 2, 4, 8, 16)


def _pair(pairs: Int64, tile: Uint32, tiles: Uint32) -> list[Float32]:
    """Past the last tile, the shift is the last one's and the total is zero."""
    address = pairs + Int64(ptx.smaller(tile, tiles - 1)) * 8
    shift, total = ptx.load_vector("global", address, Float32, words=2)
    return [shift, ptx.select(tile < tiles, total, 0.0)]


def _warp_maximum(x: Float32) -> Float32:
    for distance in _DISTANCES:
        x = ptx.float_maximum(x, ptx.shuffle_xor(x, distance))
    return x


def _write(job: ExpLogitsArguments, token: Int64, shift: Float32, total: Float32) -> None:
    for distance in _DISTANCES:
        total += ptx.shuffle_xor(total, distance)
    is_first, lacks_label = ptx.lane() == 0, ptx.load("global", job.labels + token * 4) >= Uint32(job.n)
    ptx.store("global", job.shifts + token * 4, shift, when=is_first)
    ptx.store("global", job.totals + token * 4, total, when=is_first)
    ptx.store("global", job.picked + token * 4, Float32(0), when=is_first & lacks_label)


@dataclasses.dataclass(frozen=True)
class MergeKernel:
    tile_n: int
    dtype: str | None  # of the masses, if they are stored

    def _rescale(self, job: ExpLogitsArguments, token: Int64, first: Uint32, factor: Float32) -> None:
        """The 32 tiles from `first` on, of which each lane holds one's factor."""
        out, dtype = job.product.out, str(self.dtype)
        for start in range(0, 32 * self.tile_n, _LOADS * _COLUMNS):
            runs = []
            for offset in (start + i * _COLUMNS + ptx.lane() * 8 for i in range(_LOADS)):
                own, column = ptx.shuffle_from(factor, offset // self.tile_n), first * self.tile_n + offset
                address = out.address + (token * out.columns + Int64(column)) * 2
                changes = (own < 1.0) & (column < Uint32(out.columns))
                runs.append((own, address, changes, ptx.load_vector("global", address, when=changes)))
            for own, address, changes, words in runs:
                scaled = [x * own for x in ptx.unpacked(dtype, words)]
                ptx.store_vector("global", address, ptx.packed(dtype, scaled), when=changes)

    @cute.kernel
    def merge(self, job: ExpLogitsArguments) -> None:
        token = Int64(ptx.block()) * _WARPS + Int64(ptx.warp())
        if token < job.product.out.batch * job.product.out.rows:
            tiles = ceil_div(Uint32(job.n), self.tile_n)
            pairs = job.pairs + token * Int64(tiles) * 8
            first, shift = Uint32(0), Float32(-math.inf)
            while first < tiles:
                shift = ptx.float_maximum(shift, _pair(pairs, first + ptx.lane(), tiles)[0])
                first += 32
            first, shift, total = Uint32(0), _warp_maximum(shift), Float32(0)
            while first < tiles:
                own = _pair(pairs, first + ptx.lane(), tiles)
                factor = ptx.exp2(own[0] - shift)
                total = ptx.fma(own[1], factor, total)
                if const_expr(self.dtype):
                    if ptx.warp_any(factor < 1.0):
                        self._rescale(job, token, first, factor)
                first += 32
            _write(job, token, shift, total)

    def launch(self, stream: Any, job: ExpLogitsArguments) -> None:
        ptx.name_kernel(self.merge, "loss_exp_logits_merge")
        blocks = ceil_div(Uint32(job.product.out.batch * job.product.out.rows), _WARPS)
        self.merge(job).launch(grid=(blocks, 1, 1), block=(32 * _WARPS, 1, 1), stream=stream)
