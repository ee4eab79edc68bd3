"""The installed compiler and its runtime library, found without importing the compiler."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
from pathlib import Path

from jax_kernels.runtime import driver

# A library's size and both its ends tell one build from another; hashing all 40 MB would slow every start.
_SAMPLE_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Compiler:
    """One build of CuTeDSL. Its builds for CUDA 12 and 13 make different cubins, and each has its own runtime."""

    version: str
    build: str  # such as "cu12"
    library: Path

    def __str__(self) -> str:
        return f"{self.version}+{self.build}"


def _installed_library() -> Path | None:
    """The runtime library of the build that CuTeDSL loads, which is the newest that the driver supports."""
    if not (package := importlib.util.find_spec("nvidia_cutlass_dsl")):
        return None
    folders = package.submodule_search_locations or ()
    libraries = sorted(file for folder in folders for file in Path(folder).glob("cu*/lib/libcute_dsl_runtime.so"))
    version = driver.cuda_version() if len(libraries) > 1 else None
    supported = [file for file in libraries if not version or file.parts[-3] <= f"cu{version[0]}"]
    return supported[-1] if supported else next(iter(libraries), None)


@functools.cache
def installed_compiler() -> Compiler | None:
    if not importlib.util.find_spec("cutlass") or not (library := _installed_library()):
        return None
    return Compiler(importlib.metadata.version("nvidia-cutlass-dsl"), library.parts[-3], library)


def runtime_library() -> Path | None:
    if chosen := os.environ.get("JAX_KERNELS_RUNTIME_LIBRARY"):
        return Path(os.path.expanduser(chosen)).absolute()
    return _installed_library()


@functools.cache
def fingerprint(library: Path) -> str:
    """Identifies a build of the runtime library, by its size and a hash of its first and last bytes."""
    with library.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return f"{size}-{hashlib.sha256(head + file.read()).hexdigest()}"
