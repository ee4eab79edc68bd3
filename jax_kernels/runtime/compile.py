"""From a spec to an object file. The only module of the runtime that imports the compiler."""

import importlib
import threading
from collections.abc import Sequence
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
from cutlass import cute
from cutlass.cute.runtime import make_ptr

from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.key import read_source_digest, source_digest
from jax_kernels.runtime.launch import Spec

# The compiler keeps its options, the architecture among them, in one object for the process.
_lock = threading.Lock()

_ELEMENTS = {
    "bfloat16": cutlass.BFloat16,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
}


def _placeholder(kind: str) -> Any:
    """A value of the type that a signature's entry names."""
    if not kind.startswith("pointer:"):
        return getattr(cutlass, kind.capitalize())(0)
    _, dtype, align = kind.split(":")
    element = _ELEMENTS.get(dtype) or getattr(cutlass, dtype.capitalize())
    return make_ptr(element, 0, cutlass.AddressSpace.gmem, assumed_align=int(align))


def compile_kernel(spec: Spec, arch: str, options: Sequence[str] = ()) -> bytes:
    """Needs no GPU. `options` are further flags for the compiler, such as --keep-cubin."""
    module, _, name = spec.entry.partition(":")
    if read_source_digest(module) != source_digest(module):
        raise KernelError(f"the source of kernel {spec} changed while this process ran; restart it")
    with _lock:
        try:
            kernel = getattr(importlib.import_module(module), name)(**dict(spec.static))
            flags = " ".join(["--gpu-arch", arch, *options])
            compiled = cute.compile(kernel, cuda.CUstream(0), *map(_placeholder, spec.signature), options=flags)
            return bytes(compiled.dump_to_object("entry"))
        except Exception as error:
            raise KernelError(f"kernel {spec} failed to compile for {arch}: {error}") from error
