"""A warp's results, from registers to global memory, through its own slabs of 16 rows x 128 bytes.

Warps never wait for each other here. Where the result's rows are 16-byte aligned, the copy engine
empties a slab; elsewhere the warp does it, shifting each row so that its stores are aligned all the same.
"""

import itertools
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int64, Uint32, const_expr, cute, range_constexpr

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


def _staged(slabs: Uint32, row: Uint32, offset: Uint32) -> Uint32:
    """Where the byte at `offset` in a row of the tile is, while its slab is one of the last two."""
    return _swizzled(slabs + offset // ROW_BYTES % SLABS_PER_WARP * SLAB_BYTES, row, offset % ROW_BYTES)


def _unaligned_vector(slabs: Uint32, row: Uint32, offset: Uint32, item: int) -> list[Uint32]:
    words = [w for i in (0, 16) for w in ptx.load_vector("shared", _staged(slabs, row, (offset & -16) + i))]
    for distance in (2, 1):
        far = (offset & (4 * distance)) != 0
        words = [ptx.select(far, words[i + distance], words[i]) for i in range(4 + distance)]
    if item == 4:
        return words[:4]
    return [ptx.compute("shf.r.wrap.b32 $0, $1, $2, $3;", Uint32, *words[i : i + 2], offset * 8) for i in range(4)]


def _copy_element(slabs: Uint32, row: Uint32, address: Int64, offset: Uint32, item: int, when: Boolean) -> None:
    value = ptx.load("shared", _staged(slabs, row, offset), bits=8 * item)
    ptx.store("global", address + Int64(offset), value, bits=8 * item, when=when)


@cute.jit
def _copy_lines(v: Variant, slabs: Uint32, result: Result, place: list[Uint32], row_end: Uint32, staged: int) -> None:
    """Writes the 128-byte line of each row that slab number `staged` of the strip completes.

    Lines are aligned in global memory, so one straddles two slabs. Eight lanes write it, 16 bytes each;
    they also write the tile's first and last 8 elements singly, which covers any partial vector.
    """
    batch, first_row, column = place
    item = ITEM_BYTES[v.out_dtype]
    width = ptx.smaller(ptx.larger(result.n, column) - column, Uint32(v.out_n)) * item
    start, member = staged * ROW_BYTES, ptx.lane() % 8
    is_last = start + ROW_BYTES == v.out_n * item
    ptx.sync_warp()
    for group in cutlass.range(4, unroll=2):
        row = Uint32(group) * 4 + ptx.lane() // 8
        exists = first_row + row < row_end
        element = (Int64(batch) * Int64(result.m) + Int64(first_row + row)) * Int64(result.n) + Int64(column)
        address = result.address + element * item
        for line in range_constexpr(1 + is_last):
            offset = (start + line * ROW_BYTES) + member * 16 - Uint32(address) % ROW_BYTES
            whole = exists & (offset < width) & (offset + 16 <= width)
            words = _unaligned_vector(slabs, row, offset, item)
            ptx.store_vector("global", address + Int64(offset), words, when=whole)
        if const_expr(staged == 0):
            _copy_element(slabs, row, address, member * item, item, exists & (member * item < width))
        if (width - 1) // ROW_BYTES == staged:
            from_end = (member + 1) * item
            _copy_element(slabs, row, address, width - from_end, item, exists & (from_end <= width))
    ptx.sync_warp()


@cute.jit
def _send(v: Variant, slabs: Uint32, slab: Uint32, result: Result, tile: Tile, row: Uint32, first: int) -> None:
    """The copy engine cannot stop at the end of a group, so a slab that crosses one is copied as if unaligned."""
    staged = first * ITEM_BYTES[v.out_dtype] // ROW_BYTES
    if const_expr(not v.aligned_out):
        _copy_lines(v, slabs, result, [tile.batch, row, tile.column], tile.row_end, staged)
    elif const_expr(v.ragged != "rows"):
        hopper.store_box(slab, result.described, [tile.batch, row, tile.column + first])
    else:
        if row + 16 <= tile.row_end:
            hopper.store_box(slab, result.described, [tile.batch, row, tile.column + first])
        else:
            _copy_lines(v, slabs, result, [tile.batch, row, tile.column], tile.row_end, staged)


def store_tile(
    v: Variant, sums: Sums, terms: epilogue.Terms, result: Result, tile: Tile, row: Uint32, warp: Uint32
) -> None:
    """`row` is the warp's first."""
    columns = ROW_BYTES // ITEM_BYTES[v.out_dtype]
    slabs = pipeline.staging(v) + warp * (SLABS_PER_WARP * SLAB_BYTES)
    for sent, (strip, first) in enumerate(itertools.product(range(v.strips), range(0, v.out_n, columns))):
        slab = slabs + (sent if v.aligned_out else first // columns) % SLABS_PER_WARP * SLAB_BYTES
        if v.aligned_out and (sent == 0 or sent >= SLABS_PER_WARP):
            # The last tile's stores have had a whole main loop to finish in.
            hopper.wait_for_stores(SLABS_PER_WARP - 1 if sent else 0)
        for pair in range(columns // 16):
            groups = (first // 8 + 2 * pair + i for i in (0, 1))
            _stage(v, slab, pair, [x for g in groups for x in epilogue.finish(v, sums[strip], terms, strip, g)])
        _send(v, slabs, slab, result, tile, row + 64 * strip, first)
