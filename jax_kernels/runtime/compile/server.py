"""The process that compiles: it imports the compiler once, and forks a worker for each kernel.

Compiling in a process of its own keeps the caller's `CUTE_DSL_*` variables, DSL settings and GPUs out of the
object file, and a crash or a hang out of the caller. client.py starts it, and sends it a socket for each
kernel. On that socket, the caller's request and the replies are lines of JSON: the worker says that it has
started, and then gives `code` or `error`; the server adds the worker's exit `status`. If the caller hangs up, the
worker is killed.
"""

import base64
import contextlib
import ctypes
import importlib
import importlib.util
import json
import multiprocessing
import os
import re
import select
import signal
import socket
import sys
import traceback
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from jax_kernels import runtime
from jax_kernels.runtime.cache import key
from jax_kernels.runtime.launch import Spec

# The server holds half a gigabyte, so it ends when no kernel has been asked for in this long.
_IDLE_SECONDS = 60
_PR_SET_PDEATHSIG = 1


def _replace_environment(variables: dict[str, str], arch: str) -> None:
    """Makes these variables the whole environment, without the `CUTE_*` ones and with no GPU visible.

    It also names the architecture. Without a GPU, CuTeDSL would otherwise take five seconds to give up searching for
    one.
    """
    os.environ.clear()
    os.environ.update({name: value for name, value in variables.items() if not name.startswith("CUTE_")})
    os.environ.update(CUDA_VISIBLE_DEVICES="", CUTE_DSL_ARCH=arch)


def _import_entry(name: str, file: str) -> None:
    """Imports a kernel's module from `file`, if an import by name would not find that file.

    The caller may have loaded the module from a file that is not on its path.
    """
    if str(key.locate(name)) != file and (spec := importlib.util.spec_from_file_location(f"{name}_", file)):
        sys.modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        assert spec.loader
        spec.loader.exec_module(sys.modules[name])


def _compile(request: dict[str, Any]) -> bytes:
    from cutlass.cutlass_dsl import CuTeDSL

    from jax_kernels.runtime.compile.object_file import compile_kernel

    _replace_environment(request["environment"], request["arch"])
    CuTeDSL._get_dsl().envar.arch = request["arch"]
    sys.path[:] = request["path"]
    importlib.invalidate_caches()
    spec = Spec.from_json(request["spec"])
    _import_entry(spec.module, request["file"])
    return compile_kernel(spec, request["kernel_arch"], request["options"], request["machine"])


def _reply(caller: socket.socket, **message: Any) -> None:
    with contextlib.suppress(OSError):  # The caller has gone.
        caller.sendall(json.dumps(message).encode() + b"\n")


def _kernel_frames(error: BaseException | None) -> list[traceback.FrameSummary]:
    """The traceback frames of an error and its causes that lie outside Python, the compiler and our runtime."""
    if error is None:
        return []
    modules = runtime, sys.modules["cutlass"], multiprocessing, importlib
    skipped_folders = {Path(module.__file__ or "").parent for module in modules}
    standard_library = Path(os.__file__).parent
    frames = []
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename)
        if frame.line and file.parent != standard_library and skipped_folders.isdisjoint(file.parents):
            frames.append(frame)
    return frames + _kernel_frames(error.__cause__)


def _describe_error(error: Exception) -> str:
    """The compiler's message without its colours, and the line of the kernel where it arose."""
    message = re.sub(r"\x1b\[[\d;]*m", "", str(error).rstrip() or repr(error))
    if not (frames := _kernel_frames(error)):
        return message
    innermost = frames[-1]
    return f"{message}\n  at {innermost.filename}:{innermost.lineno}, in {innermost.name}: {innermost.line}"


def _worker_main(caller: socket.socket) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The worker dies with the server.
    request = json.loads(caller.makefile("rb").readline())
    _reply(caller, started=True)
    try:
        _reply(caller, code=base64.b64encode(_compile(request)).decode())
    except Exception as error:
        _reply(caller, error=_describe_error(error))


def _finish_request(caller: socket.socket, worker: BaseProcess) -> None:
    _reply(caller, status=worker.exitcode)
    with contextlib.suppress(OSError):
        caller.shutdown(socket.SHUT_RDWR)  # Closing would not do, because later workers hold copies of it.
    caller.close()
    worker.close()


def serve(control: socket.socket) -> None:
    """Forks a worker for each socket that arrives on `control`, until `control` closes or the server is idle."""
    running: dict[socket.socket, BaseProcess] = {}
    is_open = True
    while is_open or running:
        events = select.poll()
        if is_open:
            events.register(control, select.POLLIN)
        for caller, worker in running.items():
            events.register(caller, select.POLLRDHUP)
            events.register(worker.sentinel, select.POLLIN)
        ready = dict(events.poll(None if running else 1000 * _IDLE_SECONDS))
        if not ready:
            control.shutdown(socket.SHUT_RD)  # What was already sent is still read; later sends fail.
        for caller, worker in list(running.items()):
            if worker.sentinel in ready or caller.fileno() in ready:
                worker.kill()
                worker.join()
                _finish_request(caller, running.pop(caller))
        if control.fileno() in ready:
            _, descriptors, *_ = socket.recv_fds(control, 1, 1)
            is_open = bool(descriptors)
            for descriptor in descriptors:
                caller = socket.socket(fileno=descriptor)
                running[caller] = multiprocessing.get_context("fork").Process(target=_worker_main, args=(caller,))
                running[caller].start()


if __name__ == "__main__":
    _replace_environment(dict(os.environ), "sm_90a")
    importlib.import_module("jax_kernels.runtime.compile.object_file")
    serve(socket.socket(fileno=int(sys.argv.pop())))
