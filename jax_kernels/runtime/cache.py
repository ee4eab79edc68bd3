"""A kernel's object file: from memory, else from disk, else from the compiler."""

import logging
from pathlib import Path

from jax_kernels.runtime import store, toolchain
from jax_kernels.runtime.entry import Entry
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.folder import cache_folder, locked, warn_once
from jax_kernels.runtime.key import kernel_key
from jax_kernels.runtime.launch import Spec
from jax_kernels.runtime.target import Target

logger = logging.getLogger("jax_kernels")

_memory: dict[tuple[Path | None, str], Entry] = {}


def _missing(spec: Spec, target: Target, root: Path | None) -> KernelError:
    place = f"is not in the cache at {root}" if root else "has no cache to come from"
    return KernelError(
        f"kernel {spec} for {target.arch} {place}, and this host has no compiler. On a host that has "
        f"nvidia-cutlass-dsl, run `jax-kernels precompile --target {target.name}` with your shapes, or "
        f"`jk.precompile(fn, *args, target={target.name!r})`, and copy its cache here."
    )


def _build(spec: Spec, arch: str, compiler: str, key: str) -> Entry:
    from jax_kernels.runtime.compile import compile_kernel

    logger.info("compiling %s for %s", spec, arch)
    return Entry(key, spec, arch, compiler, compile_kernel(spec, arch))


def _build_and_store(spec: Spec, arch: str, compiler: str, key: str, root: Path) -> Entry:
    with locked(root, store.lock_name(key)):
        if entry := store.read(root, key):  # built while we waited for the lock
            return entry
        entry = _build(spec, arch, compiler, key)
        try:
            toolchain.write_record(root)
            store.write(root, entry)
        except OSError as error:
            warn_once(root, f"cannot write to the cache at {root} ({error}); new kernels are not kept")
        return entry


def is_stored(spec: Spec, target: Target) -> bool:
    root = cache_folder()
    compiler = toolchain.compiler_version(root)
    return bool(root and compiler and target.arch and store.read(root, kernel_key(spec, target.arch, compiler)))


def get(spec: Spec, target: Target) -> Entry:
    """The compiled kernel. Raises KernelError if it can be neither found nor built."""
    if not target.arch:
        raise KernelError(f"kernel {spec} cannot be built: {target.refusal}")
    root = cache_folder()
    compiler = toolchain.compiler_version(root)
    if not compiler:
        raise _missing(spec, target, root)
    key = kernel_key(spec, target.arch, compiler)
    entry = _memory.get((root, key)) or (store.read(root, key) if root else None)
    if not entry:
        if not toolchain.installed_compiler():
            raise _missing(spec, target, root)
        job = (spec, target.arch, compiler, key)
        entry = _build_and_store(*job, root) if root else _build(*job)
    _memory[root, key] = entry
    return entry
