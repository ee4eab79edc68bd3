"""The instructions that came with Ampere or just before it: mbarriers, cp.async and ldmatrix."""

from cutlass import Boolean, Int64, Uint32

from jax_kernels.kernels import ptx


def mbarrier_init(barrier: Uint32, arrivals: int) -> None:
    ptx.asm(f"mbarrier.init.shared.b64 [$0], {arrivals};", [], barrier)


def mbarrier_arrive(barrier: Uint32, when: Boolean | None = None) -> None:
    ptx.predicated("mbarrier.arrive.shared.b64 _, [$0];", when, barrier)


def cp_async(destination: Uint32, source: Int64, size: Uint32, when: Boolean) -> None:
    """Starts to copy 16 bytes to shared memory. The bytes past the first `size` become zeros, and are not read."""
    ptx.predicated("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", when, destination, source, size)


def cp_async_arrive(barrier: Uint32) -> None:
    """Makes this thread arrive at an mbarrier once all the copies that it has started are complete."""
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [], barrier)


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
