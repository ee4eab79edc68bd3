"""Compiles many kernels in parallel. Each has a thread here, which waits for a worker of the compile server."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence

from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.compile import client
from jax_kernels.runtime.compile.client import TIMEOUT_SECONDS
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.progress import track
from jax_kernels.runtime.target import Target

# A worker needs about half a gigabyte.
MAX_WORKERS = 16

SpecAndTarget = tuple[Spec, Target]


@dataclasses.dataclass(frozen=True)
class Compiled:
    """The outcome of filling the cache: the kernels that were there already, those built, and each failure's error."""

    cached: tuple[Spec, ...]
    built: tuple[Spec, ...]
    failed: dict[Spec, str]

    def __str__(self) -> str:
        return f"{len(self.built)} compiled, {len(self.cached)} already cached, {len(self.failed)} failed"

    def __add__(self, other: "Compiled") -> "Compiled":
        return Compiled(self.cached + other.cached, self.built + other.built, self.failed | other.failed)

    def checked(self) -> "Compiled":
        """Returns this outcome, or raises KernelError if any kernel failed."""
        if self.failed:
            raise KernelError("\n".join(self.failed.values()))
        return self


def _run_in_parallel(
    action: Callable[[Spec, Target, float], object],
    kernels: Sequence[SpecAndTarget],
    workers: int | None,
    timeout: float,
) -> dict[SpecAndTarget, str]:
    """Runs `action` on each kernel, and returns the errors. One that fails, crashes or hangs does not stop the rest."""
    errors = {}
    threads = concurrent.futures.ThreadPoolExecutor(workers or min(MAX_WORKERS, len(os.sched_getaffinity(0))))
    try:
        futures = {threads.submit(action, *kernel, timeout): kernel for kernel in kernels}
        for future in track(concurrent.futures.as_completed(futures), len(futures), "compiling kernels"):
            try:
                future.result()
            except KernelError as error:
                errors[futures[future]] = str(error)
    except KeyboardInterrupt:
        threads.shutdown(wait=False, cancel_futures=True)
        client.stop()
        raise
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return errors


def warm(kernels: Iterable[SpecAndTarget]) -> dict[Spec, str]:
    """Makes kernels ready for this process, whether or not the cache can keep them. Returns the errors."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if not kernel_cache.is_ready(*kernel)]
    errors = _run_in_parallel(kernel_cache.get, missing, None, TIMEOUT_SECONDS)
    return {spec: error for (spec, _), error in errors.items()}


def fill(kernels: Iterable[SpecAndTarget], *, workers: int | None = None, timeout: float = TIMEOUT_SECONDS) -> Compiled:
    """Puts kernels in the disk cache. One that is not there at the end has failed.

    Args:
      workers: how many to compile at a time; by default, one for each core.
      timeout: seconds for each kernel.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, got {workers}")
    if not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above zero, got {timeout}")
    kernel_cache.prepare_to_fill()
    was_stored = {kernel: kernel_cache.is_stored(*kernel) for kernel in dict.fromkeys(kernels)}
    missing = [kernel for kernel, is_stored in was_stored.items() if not is_stored]
    errors = _run_in_parallel(kernel_cache.put_on_disk, missing, workers, timeout)
    if missing:  # Storing those may have evicted any of the others.
        evicted = [kernel for kernel in was_stored if kernel not in errors and not kernel_cache.is_stored(*kernel)]
        errors |= {(spec, target): kernel_cache.eviction_message(spec) for spec, target in evicted}
    return Compiled(
        cached=tuple(kernel[0] for kernel, is_stored in was_stored.items() if is_stored and kernel not in errors),
        built=tuple(kernel[0] for kernel in missing if kernel not in errors),
        failed={spec: error for (spec, _), error in errors.items()},
    )


def compile_many(
    specs: Iterable[Spec], target: Target, *, workers: int | None = None, timeout: float = TIMEOUT_SECONDS
) -> Compiled:
    """Puts kernels for one target in the disk cache. `fill` describes the options."""
    return fill(((spec, target) for spec in specs), workers=workers, timeout=timeout)
