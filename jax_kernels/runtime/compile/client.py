"""Asks the compile server (server.py) for a kernel. Any thread may, and several at once."""

import atexit
import base64
import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_kernels.runtime.cache import key
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import Target

# The largest kernel takes seconds, so one that takes this long hangs.
TIMEOUT_SECONDS = 300.0
# How long the server gets to kill a worker that is out of time.
_KILL_SECONDS = 5


class _Server(NamedTuple):
    process: subprocess.Popen[bytes]
    control: socket.socket


_server: _Server | None = None
_lock = threading.RLock()


def _path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]


def _start() -> _Server:
    """It is a fresh interpreter, because a process that owns CUDA cannot fork safely."""
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "jax_kernels.runtime.compile.server", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What the compiler or a kernel prints must not mix with the program's own output.
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(_path())},
            start_new_session=True,
        )
    return _Server(process, control)


@atexit.register
def stop() -> None:
    """Ends the server and its workers. The next kernel starts another."""
    global _server
    with _lock:
        if _server:
            _server.process.kill()
            _server.process.wait()
            _server.control.close()
        _server = None


def _forget() -> None:
    """A forked child leaves the parent's server to the parent, and the lock to the thread that held it there."""
    global _server, _lock
    if _server:
        _server.control.close()
    _server, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget)


def _connect() -> socket.socket:
    """A socket with a new worker at its other end."""
    global _server
    ours, theirs = socket.socketpair()
    with _lock, theirs:
        if _server:
            with contextlib.suppress(ConnectionError):  # It was idle for too long, or was killed.
                socket.send_fds(_server.control, [b"k"], [theirs.fileno()])
                return ours
            stop()
        _server = _start()
        socket.send_fds(_server.control, [b"k"], [theirs.fileno()])
    return ours


def _ask(job: dict[str, Any], timeout: float) -> dict[str, Any]:
    """All that the worker and the server answer. The timeout leaves out the time that a server takes to start."""
    answers: dict[str, Any] = {}
    with _connect() as worker, worker.makefile("rb") as lines, contextlib.suppress(ConnectionError):
        try:
            worker.settimeout(max(timeout, TIMEOUT_SECONDS))
            worker.sendall(json.dumps(job).encode() + b"\n")
            while (line := lines.readline()).endswith(b"\n"):
                with contextlib.suppress(ValueError):  # The worker was killed in the middle of a line.
                    answers |= json.loads(line)
                worker.settimeout(timeout)
        except TimeoutError:
            answers["timed out"] = True
            worker.shutdown(socket.SHUT_WR)
            worker.settimeout(_KILL_SECONDS)
            with contextlib.suppress(TimeoutError):
                worker.recv(1)
    return answers


def compile_kernel(spec: Spec, target: Target, timeout: float = TIMEOUT_SECONDS, options: Sequence[str] = ()) -> bytes:
    """The object file. Raises KernelError if the kernel fails, crashes the compiler or takes too long."""
    module = spec.entry.partition(":")[0]
    if key.read_source_digest(module) != key.source_digest(module):
        raise KernelError(f"the source of kernel {spec} changed while this process ran; restart it")
    job: dict[str, Any] = {"spec": dataclasses.asdict(spec), "file": str(key.locate(module)), "options": list(options)}
    job |= {"arch": target.arch, "machine": target.machine, "path": _path(), "environment": dict(os.environ)}
    answers = _ask(job, timeout)
    if "code" in answers:
        return base64.b64decode(answers["code"])
    if "error" in answers:
        raise KernelError(f"kernel {spec} failed to compile for {target.arch}: {answers['error']}")
    if "timed out" in answers:
        raise KernelError(f"kernel {spec} did not compile in {timeout:g} s")
    if "status" in answers:
        raise KernelError(f"kernel {spec} crashed the compiler (exit status {answers['status']})")
    raise KernelError(f"kernel {spec} was not compiled: the compile server was killed, or failed to start")
