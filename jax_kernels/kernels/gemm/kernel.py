"""The GEMM kernel: out[b] = epilogue(a[b] @ b[b]), persistent and warp-specialised.

One thread of the first warpgroup copies tiles of both operands into a ring of stages, and multicasts
those that the blocks of a cluster share (producer.py). Up to three more warpgroups multiply them, with
float32 sums in registers (mainloop.py). Either they share a tile's rows, or they take turns on whole
tiles, so that one's epilogue runs under the other's main loop. Where tiles are too few to occupy the GPU,
a cluster splits K (split.py). Each warp then finishes (epilogue.py) and stores (store.py) its own rows.

The copy engine reads zeros past every edge and drops writes there, so any M, N and K work, and no value
crosses from one row to another. Sums are always formed in the same order.
"""

import dataclasses
from typing import Any

from cutlass import Int64, Uint32, const_expr, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm import epilogue, hopper, mainloop, maps, pipeline, producer, schedule, split, store
from jax_kernels.kernels.gemm.variant import Variant

# The producer's warpgroup gives up the registers that it does not need. By the number of consumers:
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, {2: 240, 3: 160}


@cute.jit
def _consume(v: Variant, work: schedule.Dense, vectors: epilogue.Vectors, result: store.Result) -> None:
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
        terms = epilogue.prefetch(v, vectors, tile, row)
        if const_expr(v.pingpong):
            hopper.barrier_wait(pipeline.turn(v, consumer), (done ^ consumer ^ 1) & 1)
        sums, cursor = mainloop.multiply(v, cursor, tile.steps, consumer)
        stores = (row < result.m) & (row < tile.row + v.tile_m)
        if const_expr(v.split_k > 1):
            sums = split.gather(v, sums, warp, stores & (row + ptx.lane() // 4 < result.m))
            stores &= split.finishes(v, warp)
        if stores:
            store.store_tile(v, sums, terms, result, tile, row, warp)
        if const_expr(v.pingpong):
            cursor = pipeline.skip(v, cursor, tile.steps)
        number += clusters * (v.consumers // v.sharers)
        done += 1
    hopper.wait_for_stores(0)


def _operand_map(address: Any, dtype: str, shape: list[Int64], extent: int, k_major: bool, sharers: int) -> Any:
    return maps.describe(Int64(address.toint()), dtype, shape, producer.box_rows(extent, k_major, sharers))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemm(Variant):
    @cute.kernel
    def kernel(
        self,
        a_map: maps.TensorMap,
        b_map: maps.TensorMap,
        up_map: maps.TensorMap,
        out_map: maps.TensorMap,
        out: Int64,
        a_batch: Uint32,
        b_batch: Uint32,
        work: schedule.Dense,
        vectors: epilogue.Vectors,
    ) -> None:
        a_maps = [maps.address_of(a_map)]
        b_maps = [maps.address_of(described) for described in (b_map, up_map)[: 1 + self.gated]]
        result = store.Result(out, maps.address_of(out_map), work.m, work.n)
        pipeline.initialize(self)
        if ptx.warp() < 4:
            if const_expr(self.consumers > 1):
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if ptx.warp() == 0:
                if hopper.elect():
                    a, b = producer.Operand(a_maps, a_batch > 1), producer.Operand(b_maps, b_batch > 1)
                    producer.produce(self, work, a, b)
            if const_expr(self.split_k > 1):
                split.sync()
        else:
            if const_expr(self.consumers > 1):
                cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS[self.consumers])
            _consume(self, work, vectors, result)
        if const_expr(self.split_k > 1):
            split.sync()

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        """The arguments are those that plan.py lists."""
        a, b, up, out = arguments[:4]
        a_shape, b_shape, out_shape = (list(arguments[i : i + 3]) for i in (4, 7, 10))
        triples = [arguments[i : i + 3] for i in (13, 16, 19)]
        vectors = epilogue.Vectors(*[epilogue.Vector(Int64(p.toint()), Uint32(b), Uint32(n)) for p, b, n in triples])
        band, clusters = arguments[22:]

        a_map = _operand_map(a, self.a_dtype, a_shape, self.tile_m, self.a_k_major, self.cluster_n)
        b_map = _operand_map(b, self.b_dtype, b_shape, self.out_n, self.b_k_major, self.cluster_m)
        up_map, out_map = b_map, a_map  # stand-ins, which the kernel does not use
        if const_expr(self.gated):
            up_map = _operand_map(up, self.b_dtype, b_shape, self.out_n, self.b_k_major, self.cluster_m)
        if const_expr(self.aligned_out):
            out_map = maps.describe(Int64(out.toint()), self.out_dtype, out_shape, 16)

        work = schedule.Dense(*map(Uint32, (*out_shape, a_shape[1 + self.a_k_major], band)))
        count = schedule.count(self, work)
        if const_expr(self.split_k == 1):  # A split reuses its stages, so its clusters take one tile each.
            count = ptx.smaller(count, Uint32(clusters))
        ptx.name_kernel(self.kernel, f"gemm_{self.a_dtype}_{self.tile_m}x{self.tile_n}")
        batches = Uint32(a_shape[0]), Uint32(b_shape[0])
        self.kernel(a_map, b_map, up_map, out_map, Int64(out.toint()), *batches, work, vectors).launch(
            grid=(count * self.cluster, 1, 1),
            block=(128 * (1 + self.consumers), 1, 1),
            cluster=(self.cluster, 1, 1) if const_expr(self.cluster > 1) else None,
            smem=self.shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )
