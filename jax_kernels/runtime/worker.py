"""The compile pool's own process. Reads a job from its input, and reports each kernel on a line of output."""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from jax_kernels.runtime import cache
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import Target


class _Running(NamedTuple):
    number: int
    process: BaseProcess
    deadline: float


def _compile(spec: Spec, target: Target, parent: Connection) -> None:
    try:
        cache.get(spec, target)
        parent.send_bytes(b"")
    except Exception as error:
        parent.send_bytes(str(error).encode(errors="replace") or repr(error).encode())


def _outcome(spec: Spec, pipe: Connection, process: BaseProcess, timeout: float) -> str | None:
    """Ends a worker that is done or out of time, and returns its error."""
    try:
        return pipe.recv_bytes().decode() or None if pipe.poll() else f"kernel {spec} did not compile in {timeout:g} s"
    except EOFError:
        process.join()
        return f"kernel {spec} crashed the compiler (exit status {process.exitcode})"
    finally:
        process.kill()
        process.join()
        pipe.close()


def main() -> None:
    job = json.loads(sys.stdin.readline())
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the compiler or a kernel prints must not reach the report.
    importlib.import_module("jax_kernels.runtime.compile")

    specs, target = [Spec.from_json(fields) for fields in job["specs"]], Target(**job["target"])
    queue = list(enumerate(specs))
    running: dict[Any, _Running] = {}
    context = multiprocessing.get_context("fork")
    while queue or running:
        while queue and len(running) < job["workers"]:
            number, spec = queue.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_compile, args=(spec, target, sender))
            process.start()
            sender.close()
            running[receiver] = _Running(number, process, time.monotonic() + job["timeout"])
        patience = min(worker.deadline for worker in running.values()) - time.monotonic()
        ready = wait([sys.stdin.fileno(), *running], max(0, patience))
        if sys.stdin.fileno() in ready:
            os.killpg(0, signal.SIGKILL)
        for pipe, worker in list(running.items()):
            if pipe in ready or worker.deadline <= time.monotonic():
                error = _outcome(specs[worker.number], pipe, running.pop(pipe).process, job["timeout"])
                print(json.dumps([worker.number, error]), file=report, flush=True)


if __name__ == "__main__":
    main()
