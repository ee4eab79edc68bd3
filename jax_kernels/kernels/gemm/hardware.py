"""The interfaces through which the GEMM's driver, main loops and epilogues use an architecture's instructions.

`arch.hardware` gives their implementation for a tiling.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels.gemm.operands import Operand
from jax_kernels.kernels.gemm.parts import Accumulators, Loader
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.tiling import GemmTraits


class Mma(Protocol):
    """The tensor cores.

    In an asynchronous tiling, all threads of a warpgroup call each method, and a product may finish after it returns.
    In any other, each warp calls them by itself, and `accumulate` is a Python value.
    """

    def start_stage(
        self,
        traits: GemmTraits,
        accumulators: Accumulators,
        stage: Uint32,
        strips: list[Uint32],
        accumulate: Boolean | bool,
        first_column: int = 0,
    ) -> Accumulators:
        """Starts to multiply a stage's two tiles for some strips. Without `accumulate`, the old sums are dropped.

        The accumulators may be for only some of the columns, from a multiple of 64 on.
        """

    def start_from_registers(
        self,
        traits: GemmTraits,
        accumulators: Accumulators,
        fragments: list[list[Uint32]],
        stage: Uint32,
        first_k: int,
        accumulate: bool,
    ) -> Accumulators:
        """Starts to multiply each strip's fragments by a stage's tile of `a`, from `first_k` on, in a swapped tiling.

        For every 8 entries along K, a thread's fragments have a pair of 16-bit numbers from each of its two rows.
        """

    def wait(self, pending: int) -> None:
        """Waits for all but the last `pending` products. Read their accumulators through `ptx.opaque`."""

    def uninitialized(self, count: int) -> list[Float32]:
        """Gives registers with undefined contents, for a product that overwrites its accumulators."""


class Descriptor(Protocol):
    """A result, as an architecture's bulk stores need it described."""

    def address(self) -> Int64:
        """In the kernel: gives the address of this descriptor, which `BulkStores.send` takes."""


class Stores(Protocol):
    """Moves results through a warp's epilogue buffer to global memory. All lanes call each method together."""

    def stage(self, buffer: Uint32, offset: int, words: list[Uint32]) -> None:
        """Writes 16 x 16 packed 16-bit results to a buffer, at an offset in bytes within its rows."""

    def transposed_address(self, buffer: Uint32, offset: Uint32) -> Uint32:
        """Gives this lane's address for `stage_transposed`, at an offset in bytes within a buffer's first 16 rows."""

    def stage_transposed(self, address: Uint32, words: list[Uint32]) -> None:
        """Writes the transpose of 16 x 16 packed 16-bit results. The address may have moved on by 16 rows at a time."""

    def wait(self, pending: int) -> None:
        """Waits until all but the last `pending` buffers that the warp has sent may be written again."""


class BulkStores(Protocol):
    """Empties epilogue buffers while the warp goes on. All lanes call each method together."""

    def describe(self, matrix: Matrix, dtype: str, *, adds: bool) -> Descriptor:
        """On the host: prepares bulk stores to a result whose rows are aligned to 16 bytes."""

    def send(self, buffer: Uint32, descriptor: Int64, coordinates: list[Uint32], *, adds: bool) -> None:
        """Starts a bulk store of a buffer to a batch, a row and a column. Whatever lies past an edge is dropped."""

    def skip(self) -> None:
        """Counts a buffer that the warp has stored by other means as one of its bulk stores."""


class Synchronization(Protocol):
    """How a kernel's warps wait for each other."""

    def elect(self) -> Boolean:
        """Gives true in one lane of the warp, which is always the same lane."""

    def fence_barrier_init(self) -> None:
        """Makes the mbarriers that this thread has initialised visible to the copies and to other blocks."""

    def fence_shared(self) -> None:
        """Orders the earlier loads and stores in shared memory before later copies and products."""

    def wait(self, barrier: Uint32, phase: Uint32) -> None:
        """Waits until an mbarrier's phase with this parity is over. A new barrier has finished phase 1."""

    def expect_bytes(self, barrier: Uint32, size: Uint32 | int, after_stores: Boolean | None = None) -> None:
        """Arrives at an mbarrier, and makes its phase wait for `size` more bytes.

        `after_stores` says whether the thread has stored anything that those who wait for the barrier will read.
        """


class Clusters(Protocol):
    """How the blocks of a cluster reach each other."""

    def sync_cluster(self) -> None:
        """Waits for every thread of the cluster. It orders no memory."""

    def arrive_in(self, barrier: Uint32, rank: Uint32, when: Boolean) -> None:
        """Arrives at the mbarrier that has this address in another block of the cluster."""

    def in_block(self, address: Uint32, rank: Uint32) -> Uint32:
        """Maps an address in this block's shared memory to the same place in another block of the cluster."""

    def send_vector(self, to: Uint32, words: list[Float32], barrier: Uint32, when: Boolean) -> None:
        """Stores 16 bytes at an address that `in_block` gave, where an mbarrier counts them."""


class Hardware(NamedTuple):
    mma: Mma
    stores: Stores
    sync: Synchronization
    loader: Callable[[GemmTraits, Operand], Loader]  # On the host, it gives the part that copies an operand.
    bulk_stores: BulkStores | None = None
    clusters: Clusters | None = None
    # It changes the number of registers in each thread of a warpgroup, and is told whether that number grows.
    set_registers: Callable[[int, bool], None] | None = None
