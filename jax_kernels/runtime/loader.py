"""Loads compiled kernels through the C++ extension. Importing this tells the extension where CuTeDSL's runtime is."""

from collections.abc import Sequence

from jax_kernels import _ffi as extension
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.compile import toolchain
from jax_kernels.runtime.launch import Launch, Pointer, Spec, resolve
from jax_kernels.runtime.target import Target

__all__ = ["Step", "extension", "load", "prepare_launch"]

# One launch as extension.Launches takes it: the kernel, its arguments' values, and for each pointer among them its
# position, its buffer's number and an offset into that buffer.
Step = tuple[extension.Kernel, list[int], list[tuple[int, int, int]]]

extension.set_runtime_path(str(toolchain.runtime_library() or ""))


def load(spec: Spec, target: Target, device: int) -> extension.Kernel:
    """Gets a kernel from the cache or the compiler, and loads it on a device, to be launched without XLA."""
    entry = kernel_cache.get(spec, target)
    return extension.load(str(spec), entry.digest, entry.code, device)


def prepare_launch(launch: Launch, target: Target, device: int, shapes: Sequence[Sequence[int]]) -> Step:
    """Prepares a launch on buffers of these shapes, so that only the buffers' addresses are missing."""
    buffers = {position: x.buffer for position, x in enumerate(launch.arguments) if isinstance(x, Pointer)}
    pointers = [(position, buffer, 0) for position, buffer in buffers.items() if buffer is not None]
    return load(launch.spec, target, device), resolve(launch.arguments, shapes), pointers
