"""Compiles many kernels at once, into the disk cache.

A process that owns CUDA cannot fork safely. So this starts one fresh interpreter (worker.py), which gets
the specs and the target as JSON, imports the compiler once, and forks.
"""

import contextlib
import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterable

from jax_kernels.runtime import cache, toolchain
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.folder import cache_folder
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.progress import track
from jax_kernels.runtime.target import Target

logger = logging.getLogger("jax_kernels")

# The largest kernel takes seconds, so one that takes this long hangs.
TIMEOUT_SECONDS = 300.0
# A worker needs about half a gigabyte.
MAX_WORKERS = 16

Outcomes = Generator[tuple[Spec, str | None], None, None]  # each kernel, with its error if it has one


@dataclasses.dataclass(frozen=True)
class Compiled:
    """How each kernel fared."""

    cached: tuple[Spec, ...]
    built: tuple[Spec, ...]
    failed: dict[Spec, str]

    def __str__(self) -> str:
        return f"{len(self.built)} compiled, {len(self.cached)} already cached, {len(self.failed)} failed"

    def __add__(self, other: "Compiled") -> "Compiled":
        return Compiled(self.cached + other.cached, self.built + other.built, self.failed | other.failed)

    def checked(self) -> "Compiled":
        if self.failed:
            raise KernelError("\n".join(self.failed.values()))
        return self


def _run_pool(specs: list[Spec], target: Target, workers: int, timeout: float) -> Outcomes:
    job = {
        "specs": [dataclasses.asdict(spec) for spec in specs],
        "target": dataclasses.asdict(target),
        "workers": workers,
        "timeout": timeout,
    }
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    pending = dict(enumerate(specs))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "jax_kernels.runtime.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        start_new_session=True,
    ) as pool:
        assert pool.stdin and pool.stdout
        try:
            # Its input stays open: the end of it tells the pool that we have died.
            print(json.dumps(job), file=pool.stdin, flush=True)
            while pending and (line := pool.stdout.readline()):
                index, error = json.loads(line)
                yield pending.pop(index), error
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pool.pid, signal.SIGKILL)
    for spec in pending.values():
        yield spec, f"kernel {spec} was not compiled: the compile pool ended with status {pool.returncode}"


def _run_here(specs: list[Spec], target: Target) -> Outcomes:
    for spec in specs:
        try:
            cache.get(spec, target)
            yield spec, None
        except KernelError as error:
            yield spec, str(error)


def compile_many(
    specs: Iterable[Spec], target: Target, *, workers: int | None = None, timeout: float = TIMEOUT_SECONDS
) -> Compiled:
    """Compiles the kernels that the cache lacks. One that fails, crashes or hangs does not stop the others.

    Args:
      workers: how many to compile at a time; by default, one for each core.
      timeout: seconds for each kernel.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, got {workers}")
    stored = {spec: cache.is_stored(spec, target) for spec in dict.fromkeys(specs)}
    missing = [spec for spec, found in stored.items() if not found]
    if missing and cache_folder() and toolchain.installed_compiler():
        logger.info("compiling %d kernels for %s in a pool", len(missing), target.arch)
        outcomes = _run_pool(missing, target, workers or min(MAX_WORKERS, len(os.sched_getaffinity(0))), timeout)
    else:
        outcomes = _run_here(missing, target)
    with contextlib.closing(outcomes):
        errors = dict(track(outcomes, len(missing), f"compiling for {target.name}"))
    return Compiled(
        cached=tuple(spec for spec, found in stored.items() if found),
        built=tuple(spec for spec in missing if not errors[spec]),
        failed={spec: error for spec, error in errors.items() if error},
    )
