"""The extension, told where the runtime library is."""

from collections.abc import Sequence

from jax_kernels import _ffi as extension
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.compile import toolchain
from jax_kernels.runtime.launch import Launch, Pointer, Spec, resolve
from jax_kernels.runtime.target import Target

__all__ = ["Step", "extension", "load", "step_of"]

Step = tuple[extension.Kernel, list[int], list[tuple[int, int, int]]]  # as extension.Launches takes it

extension.set_runtime_path(str(toolchain.runtime_library() or ""))


def load(spec: Spec, target: Target, device: int) -> extension.Kernel:
    """The kernel, ready for a direct launch on a device."""
    entry = kernel_cache.get(spec, target)
    return extension.load(str(spec), entry.digest, entry.code, device)


def step_of(launch: Launch, target: Target, device: int, shapes: Sequence[Sequence[int]]) -> Step:
    """A direct launch on buffers of these shapes."""
    buffers = {slot: x.buffer for slot, x in enumerate(launch.arguments) if isinstance(x, Pointer)}
    pointers = [(slot, buffer, 0) for slot, buffer in buffers.items() if buffer is not None]
    return load(launch.spec, target, device), resolve(launch.arguments, shapes), pointers
