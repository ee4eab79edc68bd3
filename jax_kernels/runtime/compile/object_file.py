"""From a spec to an object file. It is the only module of the runtime that imports the compiler.

It runs in the workers of server.py. Raise `key.RECIPE` with any change here that alters an object file.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import cuda.bindings.driver as cuda
import cutlass
from cutlass import cute
from cutlass.cute.runtime import make_ptr

from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import THIS_MACHINE

# Left to itself, the compiler uses every instruction of the CPU that it runs on. These are the baselines.
_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}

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


def compile_kernel(spec: Spec, arch: str, options: Sequence[str] = (), machine: str = THIS_MACHINE) -> bytes:
    """Needs no GPU. `options` are further flags for the compiler, such as --keep-cubin."""
    module, _, name = spec.entry.partition(":")
    kernel = getattr(importlib.import_module(module), name)(**dict(spec.static))
    host = f"'llvm -mtriple={machine}-unknown-linux-gnu -mcpu={_CPUS[machine]}'"
    flags = " ".join(["--gpu-arch", arch, "--host-target", host, *options])
    compiled = cute.compile(kernel, cuda.CUstream(0), *map(_placeholder, spec.signature), options=flags)
    return bytes(compiled.dump_to_object("entry"))
