"""The compiler's version and its runtime library, found without importing the compiler."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.folder import publish

RECORD_FORMAT = 1
_RECORD = "compiler.json"
# A library's size and both its ends tell one build from another; hashing all 40 MB would slow every start.
_SAMPLE_BYTES = 1 << 16


@functools.cache
def installed_compiler() -> str | None:
    """The version of CuTeDSL on this host."""
    try:
        return importlib.metadata.version("nvidia-cutlass-dsl") if importlib.util.find_spec("cutlass") else None
    except importlib.metadata.PackageNotFoundError:
        return None


def _installed_libraries() -> list[Path]:
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    folders = package.submodule_search_locations or () if package else ()
    return sorted(file for folder in folders for file in Path(folder).glob("*/lib/libcute_dsl_runtime.so"))


def runtime_library() -> Path | None:
    if chosen := os.environ.get("JAX_KERNELS_RUNTIME_LIBRARY"):
        return Path(os.path.expanduser(chosen)).absolute()
    return next(iter(_installed_libraries()), None)


@functools.cache
def _fingerprint(library: Path) -> str:
    with library.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES))
        return f"{size}-{hashlib.sha256(head + file.read()).hexdigest()}"


def read_record(root: Path) -> dict[str, Any] | None:
    """Which compiler last filled this cache, and the fingerprints of its runtime libraries."""
    try:
        record = json.loads((root / _RECORD).read_bytes())
        whole = record["format"] == RECORD_FORMAT and record["version"] and "runtime_libraries" in record
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if whole else None


def write_record(root: Path) -> None:
    libraries = [_fingerprint(library) for library in _installed_libraries()]
    record = {"format": RECORD_FORMAT, "version": installed_compiler(), "runtime_libraries": libraries}
    if record != read_record(root):
        publish(root / _RECORD, json.dumps(record, indent=1).encode())


def compiler_version(root: Path | None) -> str | None:
    """The version that keys are made with: this host's compiler, or else the one that filled the cache."""
    if version := installed_compiler():
        return version
    record = read_record(root) if root else None
    if not record:
        return None
    library = runtime_library()
    if library and library.is_file() and _fingerprint(library) not in record["runtime_libraries"]:
        raise KernelError(
            f"the cache at {root} was filled by nvidia-cutlass-dsl {record['version']}, but {library} is not "
            "that compiler's runtime library; copy libcute_dsl_runtime.so from the host that filled the cache"
        )
    return str(record["version"])
