"""Hopper's implementation of gemm/hardware.py."""

from cutlass import Boolean, Int64, Uint32, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.arch import copies, cp_async
from jax_kernels.kernels.gemm.arch.sm90 import tensor_maps, wgmma
from jax_kernels.kernels.gemm.arch.sm90.tma import TmaLoader
from jax_kernels.kernels.gemm.hardware import Hardware
from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.parts import Loader
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.ptx import sm90


class _Stores:
    """Results are staged with stmatrix and sent with TMA. Lane 0 issues a warp's stores, and so tracks them."""

    def stage(self, buffer: Uint32, offset: int, words: list[Uint32]) -> None:
        sm90.stmatrix(swizzled(buffer, ptx.lane() % 16, offset + 16 * (ptx.lane() // 16)), words)

    def transposed_address(self, buffer: Uint32, offset: Uint32) -> Uint32:
        lane = ptx.lane()
        return swizzled(buffer, lane // 16 * 8 + lane % 8, offset + lane // 8 % 2 * 16)

    def stage_transposed(self, address: Uint32, words: list[Uint32]) -> None:
        sm90.stmatrix(address, words, transposed=True)

    def describe(self, matrix: Matrix, dtype: str, *, adds: bool) -> tensor_maps.TensorMap:
        return tensor_maps.describe(matrix, dtype, 16, adds=adds)

    def send(self, buffer: Uint32, descriptor: Int64, coordinates: list[Uint32], *, adds: bool) -> None:
        sm90.fence_async_proxy()
        ptx.sync_warp()
        sm90.tma_store(buffer, descriptor, coordinates, ptx.lane() == 0, adds=adds)
        sm90.tma_store_commit()

    def skip(self) -> None:
        sm90.tma_store_commit()

    def wait(self, pending: int) -> None:
        sm90.tma_store_wait(pending)
        ptx.sync_warp()


class _Synchronization:
    elect = staticmethod(sm90.elect)
    fence_barrier_init = staticmethod(sm90.fence_mbarrier_init)
    fence_shared = staticmethod(sm90.fence_async_proxy)
    wait = staticmethod(sm90.mbarrier_wait)

    def expect_bytes(self, barrier: Uint32, size: Uint32 | int, after_stores: Boolean | None = None) -> None:
        sm90.mbarrier_arrive_expect_tx(barrier, size)


class _Clusters:
    arrive_in = staticmethod(sm90.mbarrier_arrive_remote)
    in_block = staticmethod(sm90.map_to_block)
    send_vector = staticmethod(sm90.store_async)

    def sync_cluster(self) -> None:
        sm90.cluster_arrive("relaxed")
        sm90.cluster_wait()


def _set_registers(count: int, grows: bool) -> None:
    if grows:
        cute.arch.setmaxregister_increase(count)
    else:
        cute.arch.setmaxregister_decrease(count)


def _loader(traits: GemmTraits, operand: Operand) -> Loader:
    """TMA cannot gather rows, or read those that are not aligned to 16 bytes, so threads copy those."""
    if operand.row_map:
        return cp_async.loader(traits, operand)
    return TmaLoader.of(traits, operand) if traits.alignment(operand.role) == 16 else copies.loader(traits, operand)


HOPPER = Hardware(
    mma=wgmma,
    stores=_Stores(),
    sync=_Synchronization(),
    loader=_loader,
    bulk_stores=_Stores(),
    clusters=_Clusters(),
    set_registers=_set_registers,
)
