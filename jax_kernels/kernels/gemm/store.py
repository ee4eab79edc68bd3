"""A warp's results, from registers to global memory, through its own slabs of 16 rows x 128 bytes.

Warps never wait for each other here. Where the result's rows are 16-byte aligned, the copy engine
empties a slab; elsewhere the warp does it, a row at a time.
"""

import itertools
from typing import NamedTuple

from cutlass import Float32, Int64, Uint32, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import epilogue, hopper, pipeline
from jax_kernels.kernels.gemm.mainloop import Sums
from jax_kernels.kernels.gemm.schedule import Tile
from jax_kernels.kernels.gemm.variant import ITEM_BYTES, ROW_BYTES, SLAB_BYTES, SLABS_PER_WARP, Variant


class Result(NamedTuple):
    address: Int64
    described: Int64  # its map, if its rows are aligned
    m: Uint32
    n: Uint32


def _swizzled(slab: Uint32, row: Uint32 | int, offset: Uint32) -> Uint32:
    return slab + row * ROW_BYTES + (offset ^ ((row & 7) << 4))


def _stage(v: Variant, slab: Uint32, pair: int, values: list[Float32]) -> None:
    """Writes the `pair`-th 16 columns of a slab."""
    lane = ptx.lane()
    if v.out_dtype == "float32":
        for i in range(4):
            address = _swizzled(slab, lane // 4 + 8 * (i % 2), 64 * pair + 32 * (i // 2) + 8 * (lane % 4))
            ptx.store_vector("shared", address, values[2 * i : 2 * i + 2])
        return
    convert = f"cvt.rn.{hopper.PTX_TYPES[v.out_dtype]}x2.f32 $0, $2, $1;"
    words = [ptx.compute(convert, Uint32, *values[i : i + 2]) for i in range(0, 8, 2)]
    address = _swizzled(slab, lane % 16, 32 * pair + 16 * (lane // 16))
    ptx.asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.registers(1, 4)};", [], address, *words)


@cute.jit
def _copy_rows(v: Variant, slab: Uint32, result: Result, place: list[Uint32]) -> None:
    batch, first_row, column = place
    item = ITEM_BYTES[v.out_dtype]
    columns = [ptx.lane() + first for first in range(0, ROW_BYTES // item, 32)]
    pitch = Int64(result.n) * item
    address = result.address + (Int64(batch) * Int64(result.m) + Int64(first_row)) * pitch
    address += Int64(column + ptx.lane()) * item
    ptx.sync_warp()
    half = Uint32(0)
    while half < 16:
        start = slab + half * ROW_BYTES
        values = [[ptx.load("shared", _swizzled(start, r, c * item), bits=8 * item) for c in columns] for r in range(8)]
        for row in range_constexpr(8):
            for i in range_constexpr(len(columns)):
                inside = (first_row + half + row < result.m) & (column + columns[i] < result.n)
                ptx.store("global", address + 32 * item * i, values[row][i], bits=8 * item, when=inside)
            address += pitch
        half += 8


def store_tile(
    v: Variant, sums: Sums, terms: epilogue.Terms, result: Result, tile: Tile, row: Uint32, warp: Uint32
) -> None:
    """`row` is the warp's first."""
    columns = ROW_BYTES // ITEM_BYTES[v.out_dtype]
    for sent, (strip, first) in enumerate(itertools.product(range(v.strips), range(0, v.out_n, columns))):
        slab = pipeline.staging(v) + (warp * SLABS_PER_WARP + sent % SLABS_PER_WARP) * SLAB_BYTES
        if sent == 0 or sent >= SLABS_PER_WARP:  # The last tile's stores have had a main loop to finish in.
            hopper.wait_for_stores(SLABS_PER_WARP - 1 if sent else 0)
        for pair in range(columns // 16):
            groups = (first // 8 + 2 * pair + i for i in (0, 1))
            _stage(v, slab, pair, [x for g in groups for x in epilogue.finish(v, sums[strip], terms, strip, g)])
        place = [tile.batch, row + 64 * strip, tile.column + first]
        if v.aligned_out:
            hopper.store_box(slab, result.described, place)
        else:
            _copy_rows(v, slab, result, place)
