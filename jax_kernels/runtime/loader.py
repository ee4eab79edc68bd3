"""The extension, told where the runtime library is."""

from jax_kernels import _ffi as extension
from jax_kernels.runtime import cache, toolchain
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import Target

__all__ = ["extension", "load"]

extension.set_runtime_path(str(toolchain.runtime_library() or ""))


def load(spec: Spec, target: Target, device: int) -> extension.Kernel:
    """The kernel, ready for a direct launch on a device."""
    entry = cache.get(spec, target)
    return extension.load(str(spec), entry.digest, entry.code, device)
