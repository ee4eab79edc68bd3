"""The implementation of gemm/hardware.py in Ampere's instructions."""

from cutlass import Boolean, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.gemm.arch import copies, cp_async
from jax_kernels.kernels.gemm.arch.sm80 import mma_sync
from jax_kernels.kernels.gemm.hardware import Hardware
from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.parts import Loader
from jax_kernels.kernels.gemm.planning.tiling import ROW_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled
from jax_kernels.kernels.ptx import sm80


class _Stores:
    """Results are staged with ordinary stores. Each word holds a lane's two entries of a matrix of 8 x 8."""

    def stage(self, buffer: Uint32, offset: int, words: list[Uint32]) -> None:
        first = swizzled(buffer, ptx.lane() // 4, ptx.lane() % 4 * 4)
        for i, word in enumerate(words):
            ptx.store("shared", (first ^ (offset + i // 2 * 16)) + i % 2 * 8 * ROW_BYTES, word)

    def transposed_address(self, buffer: Uint32, offset: Uint32) -> Uint32:
        return swizzled(buffer, ptx.lane() // 4, offset + ptx.lane() % 4 * 4)

    def stage_transposed(self, address: Uint32, words: list[Uint32]) -> None:
        for i, word in enumerate(words):
            ptx.store("shared", (address ^ (i % 2 * 16)) + i // 2 * 8 * ROW_BYTES, sm80.movmatrix(word))

    def wait(self, pending: int) -> None:
        ptx.sync_warp()


class _Synchronization:
    """Copies and products access shared memory as the threads do, so they need no fences."""

    wait = staticmethod(sm80.mbarrier_wait)

    def elect(self) -> Boolean:
        return ptx.lane() == 0

    def fence_barrier_init(self) -> None:
        pass

    def fence_shared(self) -> None:
        pass

    def expect_bytes(self, barrier: Uint32, size: Uint32 | int, after_stores: Boolean | None = None) -> None:
        """Before Hopper, an ordinary arrival comes with a memory barrier, which may wait for the copies in flight."""
        assert size == 0, "only Hopper's mbarriers count bytes"
        if after_stores is not None:
            sm80.mbarrier_arrive(barrier, after_stores)
        sm80.cp_async_arrive(barrier, None if after_stores is None else ~after_stores)


def _loader(traits: GemmTraits, operand: Operand) -> Loader:
    return cp_async.loader(traits, operand) if operand.row_map else copies.loader(traits, operand)


AMPERE = Hardware(mma=mma_sync, stores=_Stores(), sync=_Synchronization(), loader=_loader)
