"""The instructions that came with Ampere or just before it: mbarriers, cp.async, ldmatrix and mma.sync."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.runtime import dtypes

# A thread that polls an mbarrier sleeps this many nanoseconds in between, to leave shared memory to the others.
_POLLING_INTERVAL = 20


def mbarrier_init(barrier: Uint32, arrivals: int) -> None:
    ptx.asm(f"mbarrier.init.shared.b64 [$0], {arrivals};", [], barrier)


def mbarrier_arrive(barrier: Uint32, when: Boolean | None = None) -> None:
    ptx.predicated("mbarrier.arrive.shared.b64 _, [$0];", when, barrier)


def mbarrier_wait(barrier: Uint32, phase: Uint32) -> None:
    """Waits until the phase with this parity is over. A new barrier counts as having finished phase 1."""
    attempt = "mbarrier.test_wait.parity.shared.b64 done, [$0], $1;"
    retry = f"@done bra DONE; nanosleep.u32 {_POLLING_INTERVAL}; bra AGAIN; DONE:"
    ptx.asm(f"{{ .reg .pred done; AGAIN: {attempt} {retry} }}", [], barrier, phase)


def cp_async(destination: Uint32, source: Int64, size: Uint32, when: Boolean) -> None:
    """Starts to copy 16 bytes to shared memory. The bytes past the first `size` become zeros, and are not read."""
    ptx.predicated("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", when, destination, source, size)


def cp_async_or_zeros(
    destination: Uint32, source: Int64, *, is_outside: Boolean, size: int = 16, when: Boolean | None = None
) -> None:
    """Starts to copy 4, 8 or 16 bytes to shared memory. If `is_outside` is true, it reads nothing, and writes zeros."""
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B"
    ptx.predicated(f"{opcode} [$0], [$1], {size}, $2;", when, destination, source, is_outside)


def cp_async_arrive(barrier: Uint32, when: Boolean | None = None) -> None:
    """Makes this thread arrive at an mbarrier once all the copies that it has started are complete."""
    ptx.predicated("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", when, barrier)


def cp_async_commit() -> None:
    """Closes a group of this thread's copies, which `cp_async_wait` counts as one."""
    ptx.asm("cp.async.commit_group;", [])


def cp_async_wait(pending: int | None = None) -> None:
    """Waits for all of this thread's copies except those in its last `pending` groups, or for all if that is None."""
    ptx.asm("cp.async.wait_all;" if pending is None else f"cp.async.wait_group {pending};", [])


def ldmatrix(address: Uint32, count: int, *, transposed: bool = False) -> list[Uint32]:
    """Loads `count` matrices of 8 x 8 16-bit entries. Lane l gives the address of row l % 8 of matrix l // 8."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"
    return ptx.asm(f"{opcode} {ptx.registers(0, count)}, [${count}];", [Uint32] * count, address)


def movmatrix(word: Uint32) -> Uint32:
    """Transposes a matrix of 8 x 8 16-bit entries, of which lane l holds two neighbours in row l // 4."""
    return ptx.asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [Uint32], word)[0]


def mma(sums: list[Float32], a: list[Uint32], b: list[Uint32], operand_dtypes: Sequence[str]) -> list[Float32]:
    """Adds the product of 16 rows and 8 columns, over 32 bytes along K, to a warp's sums. fp8 needs sm_89."""
    types, k = ".".join(ptx.TYPES[dtype] for dtype in operand_dtypes), 256 // dtypes.bits(operand_dtypes[0])
    operands = ", ".join(ptx.registers(*run) for run in ((0, 4), (4, 4), (8, 2), (10, 4)))
    return ptx.asm(f"mma.sync.aligned.m16n8k{k}.row.col.f32.{types}.f32 {operands};", [Float32] * 4, *a, *b, *sums)
