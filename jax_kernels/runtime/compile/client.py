"""Asks the compile server (server.py) to compile a kernel. Several threads may do so at once."""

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

# The largest kernel takes seconds, so a compile that takes this long has hung.
TIMEOUT_SECONDS = 300.0
# How long the server gets to kill a worker that is out of time.
_KILL_SECONDS = 5


class _Server(NamedTuple):
    process: subprocess.Popen[bytes]
    control: socket.socket


_server: _Server | None = None
_lock = threading.RLock()


def _absolute_sys_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]


def _start_server() -> _Server:
    """Starts the server as a fresh interpreter, because a process that has initialised CUDA cannot fork safely."""
    control, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "jax_kernels.runtime.compile.server", str(server_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What the compiler or a kernel prints must not mix with the program's own output.
            pass_fds=[server_end.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(_absolute_sys_path())},
            start_new_session=True,
        )
    return _Server(process, control)


@atexit.register
def stop() -> None:
    """Ends the server and its workers. The next request starts another server."""
    global _server
    with _lock:
        if _server:
            _server.process.kill()
            _server.process.wait()
            _server.control.close()
        _server = None


def _forget_server_after_fork() -> None:
    """Drops a forked child's hold on its parent's server, and replaces the lock, which a parent's thread may hold."""
    global _server, _lock
    if _server:
        _server.control.close()
    _server, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_server_after_fork)


def _connect() -> socket.socket:
    """Returns a socket with a new worker at its other end. It starts the server if none is running."""
    global _server
    client_end, worker_end = socket.socketpair()
    with _lock, worker_end:
        if _server:
            with contextlib.suppress(ConnectionError):  # The server ended after idling, or was killed.
                socket.send_fds(_server.control, [b"k"], [worker_end.fileno()])
                return client_end
            stop()
        _server = _start_server()
        socket.send_fds(_server.control, [b"k"], [worker_end.fileno()])
    return client_end


def _send_request(request: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Sends a request to a new worker, and returns the replies of the worker and the server, merged into one.

    The timeout leaves out the time that a server takes to start.
    """
    replies: dict[str, Any] = {}
    with _connect() as worker, worker.makefile("rb") as lines, contextlib.suppress(ConnectionError):
        try:
            worker.settimeout(max(timeout, TIMEOUT_SECONDS))
            worker.sendall(json.dumps(request).encode() + b"\n")
            while (line := lines.readline()).endswith(b"\n"):
                with contextlib.suppress(ValueError):  # The worker was killed in the middle of a line.
                    replies |= json.loads(line)
                worker.settimeout(timeout)
        except TimeoutError:
            replies["timed out"] = True
            worker.shutdown(socket.SHUT_WR)
            worker.settimeout(_KILL_SECONDS)
            with contextlib.suppress(TimeoutError):
                worker.recv(1)
    return replies


def compile_kernel(spec: Spec, target: Target, timeout: float = TIMEOUT_SECONDS, options: Sequence[str] = ()) -> bytes:
    """Returns a kernel's object file. Raises KernelError if compiling fails, crashes or takes too long."""
    if key.read_source_digest(spec.module) != key.source_digest(spec.module):
        raise KernelError(f"the source of kernel {spec} changed while this process ran; restart it")
    request = {
        "spec": dataclasses.asdict(spec),
        "file": str(key.locate(spec.module)),
        "options": list(options),
        "arch": target.arch,
        "kernel_arch": target.kernel_arch,
        "machine": target.machine,
        "path": _absolute_sys_path(),
        "environment": dict(os.environ),
    }
    replies = _send_request(request, timeout)
    if "code" in replies:
        return base64.b64decode(replies["code"])
    if "error" in replies:
        raise KernelError(f"kernel {spec} failed to compile for {target.arch}: {replies['error']}")
    if "timed out" in replies:
        raise KernelError(f"kernel {spec} did not compile in {timeout:g} s")
    if "status" in replies:
        raise KernelError(f"kernel {spec} crashed the compiler (exit status {replies['status']})")
    raise KernelError(f"kernel {spec} was not compiled: the compile server was killed, or failed to start")
