"""The installed compiler and its runtime library, found without importing the compiler."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from jax_kernels.runtime import driver
from jax_kernels.runtime.cache.folder import publish

RECORD_FORMAT = 1
RECORD = "compiler.json"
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
    """Of the build that CuTeDSL loads, which is the newest that the driver supports."""
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    folders = package.submodule_search_locations or () if package else ()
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
    with library.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return f"{size}-{hashlib.sha256(head + file.read()).hexdigest()}"


def read_record(root: Path) -> dict[str, Any] | None:
    """Which compiler last filled this cache, or None if the record is missing or damaged.

    It is only a hint, which spares a host without the compiler from reading the entries' own headers.
    """
    try:
        record = json.loads((root / RECORD).read_bytes())
        has_types = isinstance(record["version"], str) and isinstance(record["runtime_libraries"], list)
        return record if record["format"] == RECORD_FORMAT and record["version"] and has_types else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def recorded_compiler(root: Path) -> str | None:
    """The record's compiler, as entries name it."""
    record = read_record(root)
    return None if record is None else record["version"] + (f"+{record['build']}" if "build" in record else "")


def write_record(root: Path, compiler: Compiler) -> None:
    record = {"format": RECORD_FORMAT, "version": compiler.version, "build": compiler.build}
    record["runtime_libraries"] = [fingerprint(compiler.library)]
    if record != read_record(root):
        publish(root, RECORD, json.dumps(record, indent=1).encode())
