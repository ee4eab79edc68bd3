"""Gets a kernel's object file from memory, or else from the disk cache, or else from the compiler."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from jax_kernels.runtime.cache import folder, store
from jax_kernels.runtime.cache.entry import Entry
from jax_kernels.runtime.cache.folder import cache_folder
from jax_kernels.runtime.cache.key import kernel_key
from jax_kernels.runtime.compile import client, toolchain
from jax_kernels.runtime.compile.client import TIMEOUT_SECONDS
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import THIS_MACHINE, Target

logger = logging.getLogger("jax_kernels")

# The kernels that this process has used, by the cache's folder and their key.
_memory: dict[tuple[Path | None, str], Entry] = {}


def compilers(root: Path | None) -> Iterator[str]:
    """The compiler versions whose kernels this host can use: the installed one, or else all that filled the cache."""
    if installed := toolchain.installed_compiler():
        yield str(installed)
    elif root:
        yield from store.compilers(root)


def runtime_mismatch(entry: Entry) -> str | None:
    """Why this host's runtime library must not load an entry, if it must not."""
    if toolchain.installed_compiler() or not (entry.runtime and entry.machine == THIS_MACHINE):
        return None
    library = toolchain.runtime_library()
    if not library or not library.is_file() or toolchain.fingerprint(library) == entry.runtime:
        return None
    return (
        f"kernel {entry.spec} was compiled by nvidia-cutlass-dsl {entry.compiler}, but {library} is not "
        "that compiler's runtime library; copy libcute_dsl_runtime.so from the host that filled the cache"
    )


def _matching_entries(spec: Spec, target: Target, root: Path | None, *, disk_only: bool = False) -> Iterator[Entry]:
    """Yields the kernel as each usable compiler built it, whether or not this host's runtime library can load it."""
    for compiler in compilers(root):
        key = kernel_key(spec, target.kernel_arch, compiler, target.machine)
        if not disk_only and (entry := _memory.get((root, key))):
            yield entry
        elif root and (entry := store.read(root, key)):
            yield entry


def _find(spec: Spec, target: Target, root: Path | None, *, disk_only: bool = False) -> Entry | None:
    for entry in _matching_entries(spec, target, root, disk_only=disk_only):
        if not runtime_mismatch(entry):
            return entry
    return None


def is_stored(spec: Spec, target: Target) -> bool:
    """Whether the disk cache holds the kernel."""
    return bool(_find(spec, target, cache_folder(), disk_only=True))


def is_ready(spec: Spec, target: Target) -> bool:
    """Whether the kernel is in memory or on disk, so that `get` would compile nothing."""
    return bool(_find(spec, target, cache_folder()))


def _not_found_error(spec: Spec, target: Target, root: Path | None) -> KernelError:
    """The error for a kernel that a host without a compiler cannot get from its cache."""
    if entry := next(_matching_entries(spec, target, root), None):
        return KernelError(runtime_mismatch(entry))
    if root and (denied := store.why_unreadable(root)):
        return KernelError(f"kernel {spec} cannot be read, and this host has no compiler: {denied}")
    where = f"is not in the cache at {root}" if root else "has no cache to come from"
    return KernelError(
        f"kernel {spec} for {target.kernel_arch} on {target.machine} {where}, and this host has no compiler. "
        f"On a host that has nvidia-cutlass-dsl and this version of jax-kernels, run `jax-kernels precompile "
        f"--target {target.spelling}` with your shapes, or `jk.precompile(fn, *args, target={target.spelling!r})`, and "
        "copy its cache here."
    )


def _build(spec: Spec, target: Target, root: Path | None, timeout: float) -> Entry:
    if not target.arch:
        raise KernelError(f"kernel {spec} cannot be built: {target.refusal}")
    if not (compiler := toolchain.installed_compiler()):
        raise _not_found_error(spec, target, root)
    logger.info("compiling %s for %s", spec, target.kernel_arch)
    code = client.compile_kernel(spec, target, timeout)
    runtime = toolchain.fingerprint(compiler.library) if target.machine == THIS_MACHINE else ""
    key = kernel_key(spec, target.kernel_arch, str(compiler), target.machine)
    return Entry(key, spec, target.kernel_arch, str(compiler), code, runtime)


def _write(root: Path, entry: Entry) -> str | None:
    """Stores an entry, or returns why it could not."""
    try:
        store.write(root, entry)
    except OSError as error:
        return folder.describe_error(root, "write to", error)
    return None


def _build_and_store(spec: Spec, target: Target, root: Path | None, timeout: float) -> tuple[Entry, str | None]:
    """Builds and stores a kernel that was not found on disk. Returns it, and why storing failed if it did."""
    if not root or not toolchain.installed_compiler():
        return _build(spec, target, root, timeout), None
    store.max_bytes()  # A wrong setting is reported before the compiler's time is spent.
    key = kernel_key(spec, target.kernel_arch, str(toolchain.installed_compiler()), target.machine)
    with folder.locked(root, store.lock_name(key)):
        if entry := store.read(root, key):  # It was built while we waited for the lock.
            return entry, None
        entry = _memory.get((root, key)) or _build(spec, target, root, timeout)
        return entry, _write(root, entry)


def get(spec: Spec, target: Target, timeout: float = TIMEOUT_SECONDS) -> Entry:
    """The compiled kernel. Raises KernelError if it can be neither found nor built."""
    root = cache_folder()
    if not (entry := _find(spec, target, root)):
        entry, problem = _build_and_store(spec, target, root, timeout)
        if problem:
            folder.warn_once(root, f"{problem}; new kernels are not kept")
    _memory[root, entry.key] = entry
    return entry


def restore_to_disk(spec: Spec, target: Target) -> None:
    """Stores a kernel again, if this process still holds it and the disk has lost it."""
    root = cache_folder()
    if root and not is_stored(spec, target) and (entry := _find(spec, target, root)):
        _write(root, entry)


def prepare_to_fill() -> None:
    """Readies the cache for `put_on_disk`. Raises KernelError if there is no cache."""
    if not (root := cache_folder()):
        raise KernelError(f"there is no cache to fill: {folder.why_unused()}")
    store.max_bytes()  # This raises if the setting is wrong.
    with contextlib.suppress(OSError):  # A read-only cache that already has every kernel is no failure.
        store.propagate_permissions(root)


def put_on_disk(spec: Spec, target: Target, timeout: float = TIMEOUT_SECONDS) -> None:
    """Puts a kernel on disk. Raises KernelError if it cannot be built or stored."""
    _, problem = _build_and_store(spec, target, cache_folder(), timeout)
    if problem:
        raise KernelError(f"kernel {spec} was compiled, but not stored: {problem}")


def eviction_message(spec: Spec) -> str:
    return (
        f"kernel {spec} was evicted to make room for others, because the cache's limit is {store.max_bytes():,} "
        "bytes; raise JAX_KERNELS_CACHE_MAX_BYTES"
    )
