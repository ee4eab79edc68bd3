"""The GEMM kernel: out[b] = epilogue(a[b] @ b[b]), persistent and warp-specialised.

One thread of the first warpgroup copies tiles of both operands into a ring of stages, and multicasts
those that the blocks of a cluster share (producer.py). Up to three more warpgroups multiply them, with
float32 sums in registers (mainloop.py). Either they share a tile's rows, or they take turns on whole
tiles, so that one's epilogue runs under the other's main loop. Where tiles are too few to occupy the GPU,
a cluster splits K (split.py). Each warp then finishes (epilogue.py) and stores (store.py) its own rows.
Ragged products differ only in their tiles (schedule.py), and searches in their epilogue (scores.py).

The copy engine reads zeros past every edge and drops writes there, so any M, N and K work, and no value
crosses from one row to another. Sums are always formed in the same order.
"""

import dataclasses
from typing import Any, NamedTuple

from cutlass import Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import (
    contested,
    epilogue,
    hopper,
    mainloop,
    maps,
    pipeline,
    producer,
    schedule,
    scores,
    split,
    store,
)
from jax_kernels.kernels.gemm.variant import Variant

# The producer's warpgroup gives up the registers that it does not need. By the number of consumers:
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, {2: 240, 3: 160}


class Matrix(NamedTuple):
    address: Int64
    shape: list[Int64]  # batch, rows, columns


class Launch(NamedTuple):
    a: Matrix
    b: Matrix
    up: Matrix
    out: Matrix
    vectors: epilogue.Vectors
    work: schedule.Work
    clusters: Uint32  # that fit on the GPU at once


def _finish(
    v: Variant, work: schedule.Work, tile: schedule.Tile, sums: Any, terms: Any, result: store.Result, row: Uint32
) -> None:
    if work.chunks:
        scores.finish(v, work, work.chunks, tile, sums, terms, result.address, row)
    else:
        store.store_tile(v, sums, terms, result, tile, row, ptx.warp() - 4)


def _own_work(v: Variant, work: schedule.Work) -> schedule.Work:
    return work._replace(listed=contested.list_tiles(v, work, work.chunks)) if v.sifts else work


@cute.jit
def _consume(v: Variant, work: schedule.Work, vectors: epilogue.Vectors, result: store.Result) -> None:
    warp = ptx.warp() - 4
    consumer = warp // 4
    clusters = ptx.blocks() // v.cluster
    number = ptx.block() // v.cluster
    count = schedule.count(v, work)
    cursor = pipeline.Cursor(Uint32(0), Uint32(0))
    done = Uint32(0)
    if const_expr(v.pingpong):
        cursor = pipeline.skip(v, cursor, consumer * schedule.tile(v, work, number).steps)
        number += consumer * clusters
    while number < count:
        tile = schedule.tile(v, work, number)
        row = tile.row + consumer % v.sharers * (64 * v.strips) + warp % 4 * 16
        terms = epilogue.prefetch(v, work, vectors, tile, row)
        if const_expr(v.pingpong):
            hopper.barrier_wait(pipeline.turn(v, consumer), (done ^ consumer ^ 1) & 1)
        sums, cursor = mainloop.multiply(v, cursor, tile.steps, consumer)
        has_rows = (row < tile.row_end) & (row < tile.row + v.tile_m)
        if const_expr(v.split_k > 1):
            sums = split.gather(v, sums, warp, has_rows & (row + ptx.lane() // 4 < tile.row_end))
            has_rows &= split.finishes(v, warp)
        if has_rows:
            _finish(v, work, tile, sums, terms, result, row)
        if const_expr(v.pingpong):
            cursor = pipeline.skip(v, cursor, tile.steps)
        number += clusters * (v.consumers // v.sharers)
        done += 1
    hopper.wait_for_stores(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel(Variant):
    @cute.kernel
    def kernel(
        self,
        a_map: maps.TensorMap,
        b_map: maps.TensorMap,
        up_map: maps.TensorMap,
        out_map: maps.TensorMap,
        out: Int64,
        a_batch: Uint32,
        work: schedule.Work,
        vectors: epilogue.Vectors,
    ) -> None:
        b_maps = [maps.address_of(described) for described in (b_map, up_map)[: 1 + self.gated]]
        operands = producer.Operands(maps.address_of(a_map), a_batch, producer.a_rows(self, work), b_maps)
        result = store.Result(out, maps.address_of(out_map), work.m, work.n)
        pipeline.initialize(self)
        own = _own_work(self, work)
        if ptx.warp() < 4:
            if const_expr(self.consumers > 1):
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if ptx.warp() == 0:
                if hopper.elect():
                    producer.produce(self, own, operands)
            if const_expr(self.split_k > 1):
                split.sync()
        else:
            if const_expr(self.consumers > 1):
                cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS[self.consumers])
            _consume(self, own, vectors, result)
        if const_expr(self.split_k > 1):
            split.sync()

    def _operand_map(self, x: Matrix, dtype: str, extent: Any, k_major: bool, sharers: int) -> Any:
        rows = producer.box_rows(extent, k_major, sharers)
        if self.ragged == "k":
            return maps.describe_windows(x.address, dtype, x.shape[1:], self.tile_k, rows)
        return maps.describe(x.address, dtype, x.shape, rows)

    def launch(self, name: str, stream: Any, on: Launch) -> None:
        rows = producer.a_rows(self, on.work) if self.trims_a else self.tile_m
        a_map = self._operand_map(on.a, self.a_dtype, rows, self.a_k_major, self.cluster_n)
        b_form = self.b_dtype, self.chunk if self.gathers else self.out_n, self.b_k_major, self.cluster_m
        b_map = self._operand_map(on.b, *b_form)
        # A map that the kernel does not use is stood in for by another.
        up_map = self._operand_map(on.up, *b_form) if self.gated else b_map
        out_map = maps.describe(on.out.address, self.out_dtype, on.out.shape, 16) if self.aligned_out else a_map

        # Only the device knows how many tiles ragged rows make. A split reuses its stages, so it does not persist.
        count = on.clusters if self.ragged == "rows" else schedule.count(self, on.work)
        most = ptx.larger(on.clusters, schedule.ceil_div(count, contested.CAPACITY)) if self.sifts else on.clusters
        count = ptx.smaller(count, most) if self.split_k == 1 else count
        ptx.name_kernel(self.kernel, f"{name}_{self.a_dtype}_{self.tile_m}x{self.tile_n}")
        self.kernel(a_map, b_map, up_map, out_map, on.out.address, Uint32(on.a.shape[0]), on.work, on.vectors).launch(
            grid=(count * self.cluster, 1, 1),
            block=(128 * (1 + self.consumers), 1, 1),
            cluster=(self.cluster, 1, 1) if self.cluster > 1 else None,
            smem=self.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )
