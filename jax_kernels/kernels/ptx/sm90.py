"""The instructions that came with Hopper: clusters, mbarriers that count bytes, TMA, stmatrix and wgmma."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int64, Uint32, Uint64

from jax_kernels.kernels import ptx
from jax_kernels.runtime import dtypes


def elect() -> Boolean:
    """Gives true in one lane of the warp, which is always the same lane."""
    return ptx.asm("elect.sync _|$0, 0xffffffff;", [Boolean])[0]


def cluster_arrive(order: str = "release") -> None:
    ptx.asm(f"barrier.cluster.arrive.{order};", [])


def cluster_wait() -> None:
    ptx.asm("barrier.cluster.wait;", [])


def map_to_block(address: Uint32, rank: Uint32 | int) -> Uint32:
    """Maps an address in this block's shared memory to the same place in the cluster's block that has this rank."""
    return ptx.compute("mapa.shared::cluster.u32 $0, $1, $2;", Uint32, address, rank)


def fence_mbarrier_init() -> None:
    ptx.asm("fence.mbarrier_init.release.cluster;", [])


def fence_async_proxy() -> None:
    """Orders the earlier loads and stores in shared memory before what TMA and wgmma later do there."""
    ptx.asm("fence.proxy.async.shared::cta;", [])


def mbarrier_wait(barrier: Uint32, phase: Uint32) -> None:
    """Waits until the phase with this parity is over. A new barrier counts as having finished phase 1."""
    attempt = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    ptx.asm(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", [], barrier, phase)


def mbarrier_arrive_remote(barrier: Uint32, rank: Uint32, when: Boolean) -> None:
    """Arrives at the mbarrier that has this address in the cluster's block of this rank."""
    ptx.predicated("mbarrier.arrive.shared::cluster.b64 _, [$0];", when, map_to_block(barrier, rank))


def mbarrier_arrive_expect_tx(barrier: Uint32, size: Uint32 | int) -> None:
    """Arrives at an mbarrier, and makes its phase wait for `size` more bytes."""
    ptx.asm("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", [], barrier, size)


def store_async(destination: Uint32, words: list[Float32], barrier: Uint32, when: Boolean) -> None:
    """Stores 16 bytes in the shared memory of any block of the cluster, and counts them at an mbarrier there."""
    store = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    ptx.predicated(f"{store} [$0], {ptx.registers(2, 4)}, [$1];", when, destination, barrier, *words)


def tma_load(
    destination: Uint32, tensor_map: Int64, coordinates: list[Uint32], barrier: Uint32, multicast_mask: Uint32 | None
) -> None:
    """Starts a TMA load of the box whose `coordinates` are a batch, a row and a column.

    `multicast_mask` has a bit for each block of the cluster that receives the box, or is None for this block alone. The
    load has no L2 eviction hint: with any hint, even the default one, tiles that SMs share load up to 40% slower.
    """
    copy = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[$0], [$1, {$4, $3, $2}], [$5]"
    if multicast_mask is None:
        ptx.asm(f"{copy} {operands};", [], destination, tensor_map, *coordinates, barrier)
    else:
        text = f"{{ .reg .b16 m; cvt.u16.u32 m, $6; {copy}.multicast::cluster {operands}, m; }}"
        ptx.asm(text, [], destination, tensor_map, *coordinates, barrier, multicast_mask)


def tma_store(source: Uint32, tensor_map: Int64, coordinates: list[Uint32], when: Boolean, *, adds: bool) -> None:
    """Starts a TMA store of a box from shared memory. With `adds`, the box is added to what is in global memory."""
    box = "async.bulk.tensor.3d.global.shared::cta"
    copy = f"cp.reduce.{box}.add" if adds else f"cp.{box}"
    ptx.predicated(copy + ".bulk_group [$0, {$3, $2, $1}], [$4];", when, tensor_map, *coordinates, source)


def tma_store_commit() -> None:
    """Closes a group of this thread's TMA stores, which `tma_store_wait` counts as one. The group may be empty."""
    ptx.asm("cp.async.bulk.commit_group;", [])


def tma_store_wait(pending: int) -> None:
    """Waits until all but this thread's last `pending` groups of TMA stores have read their source."""
    ptx.asm(f"cp.async.bulk.wait_group.read {pending};", [])


def stmatrix(address: Uint32, words: list[Uint32], *, transposed: bool = False) -> None:
    """Stores four matrices of 8 x 8 16-bit entries. Lane l gives the address of row l % 8 of matrix l // 8."""
    opcode = f"stmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16"
    ptx.asm(f"{opcode} [$0], {ptx.registers(1, 4)};", [], address, *words)


def wgmma(
    accumulators: list[Float32],
    a: Uint64,
    b: Uint64,
    accumulate: Boolean,
    operand_dtypes: Sequence[str],
    k_major: Sequence[bool],
) -> list[Float32]:
    """Starts one wgmma of 64 rows, whose operands `a` and `b` are descriptors of matrices in shared memory.

    The accumulators must not be read before `wgmma_wait`.
    """
    count, bits = len(accumulators), dtypes.bits(operand_dtypes[0])
    types = ".".join(ptx.TYPES[dtype] for dtype in operand_dtypes)
    transposes = "".join(f", {int(not major)}" for major in k_major) if bits == 16 else ""
    rest = f"${2 * count}, ${2 * count + 1}, ${2 * count + 2}, 1, 1{transposes}"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{256 // bits}.f32.{types} {ptx.registers(0, count)}, {rest};"
    return ptx.asm(text, [Float32] * count, *accumulators, a, b, accumulate, tied=count)


def wgmma_from_registers(
    accumulators: list[Float32], a: list[Uint32], b: Uint64, accumulate: bool, dtype: str
) -> list[Float32]:
    """Starts one wgmma of 16-bit operands, of which `a` is in registers and `b` is a descriptor.

    Each of the four words of `a` holds two neighbours along K. The first two words are from the thread's two rows at
    K = 2 * (lane % 4), and the last two are from the same rows 8 further along K.
    """
    count, ptx_type = len(accumulators), ptx.TYPES[dtype]
    operands = f"{ptx.registers(0, count)}, {ptx.registers(2 * count, 4)}, ${2 * count + 4}, ${2 * count + 5}, 1, 1, 0"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{ptx_type}.{ptx_type} {operands};"
    return ptx.asm(text, [Float32] * count, *accumulators, *a, b, Boolean(accumulate), tied=count)


def wgmma_fence() -> None:
    ptx.asm("wgmma.fence.sync.aligned;", [])


def wgmma_commit() -> None:
    ptx.asm("wgmma.commit_group.sync.aligned;", [])


def wgmma_wait(pending: int) -> None:
    ptx.asm(f"wgmma.wait_group.sync.aligned {pending};", [])
