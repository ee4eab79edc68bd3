"""The command `jax-kernels doctor`."""

import contextlib
import ctypes
import os
from typing import Annotated, NamedTuple

import jax
import typer

from jax_kernels.cli.output import Json, print_json, print_table
from jax_kernels.cli.verify import verify_kernels
from jax_kernels.jax.scope import local_gpu, local_target
from jax_kernels.runtime import driver
from jax_kernels.runtime.cache import kernel_cache, store
from jax_kernels.runtime.cache.folder import cache_folder, configured_folder
from jax_kernels.runtime.compile import toolchain

_NEWEST_CUDA_EXTRA = 13  # The package's extras are cuda12 and cuda13, and a newer driver runs the latter.


class Finding(NamedTuple):
    check: str
    status: str  # "ok"; "missing", if something is absent but calls still work; or "fault"
    found: str
    remedy: str = ""


def _driver() -> Finding:
    if not (version := driver.cuda_version()):
        return Finding("driver", "missing", "libcuda.so.1 was not found", "to run kernels, install NVIDIA's driver")
    if too_old := driver.refusal():
        return Finding(
            "driver", "missing", too_old, "XLA or torch serves every call; to run kernels, update the driver"
        )
    return Finding("driver", "ok", f"for CUDA {version[0]}.{version[1]}")


def _gpu() -> Finding:
    if not (target := local_target()):
        if version := driver.cuda_version():
            remedy = f"install the cuda{min(_NEWEST_CUDA_EXTRA, version[0])} extra, and check CUDA_VISIBLE_DEVICES"
        else:
            remedy = "XLA serves every call here; `precompile --target h100` builds kernels for another host"
        return Finding("GPU", "missing", f"jax {jax.__version__} finds none", remedy)
    if not target.arch:
        return Finding("GPU", "missing", str(target.refusal), "XLA serves every call on it")
    card = f"{local_gpu().device_kind}, {target.arch}, {target.sms} SMs"
    return Finding("GPU", "ok", f"{card} (--target {target.spelling}), with jax {jax.__version__}")


def _fault_if_kernels_can_run() -> str:
    """The status for a missing part that only kernels need: "fault" if this GPU can run them, otherwise "missing"."""
    return "fault" if (target := local_target()) and not target.refusal else "missing"


def _compiler() -> Finding:
    if compiler := toolchain.installed_compiler():
        return Finding("compiler", "ok", f"nvidia-cutlass-dsl {compiler}")
    if cached_compilers := ", ".join(kernel_cache.compilers(cache_folder())):
        found = f"none; the cache was filled by {cached_compilers}"
        return Finding("compiler", "missing", found, "only kernels in the cache can run")
    remedy = "install nvidia-cutlass-dsl, or copy a precompiled cache here"
    return Finding("compiler", _fault_if_kernels_can_run(), "none, and no precompiled cache that can be read", remedy)


def _runtime_mismatch() -> str | None:
    """Why the runtime library can load none of the cache's kernels, if it cannot."""
    root, reason = cache_folder(), None
    if not root or store.why_unreadable(root):
        return None
    for file in store.entry_files(root):
        with contextlib.suppress(OSError, ValueError):
            if not (reason := kernel_cache.runtime_mismatch(store.load(file.path))):
                break
    return reason


def _runtime_library() -> Finding:
    remedy = "install nvidia-cutlass-dsl, or set JAX_KERNELS_RUNTIME_LIBRARY to its libcute_dsl_runtime.so"
    if not (library := toolchain.runtime_library()):
        return Finding("runtime library", _fault_if_kernels_can_run(), "not found", remedy)
    try:
        ctypes.CDLL(str(library)).CuteDSLRT_Function_Run  # noqa: B018
    except (OSError, AttributeError) as error:
        return Finding("runtime library", "fault", str(error), remedy)
    if mismatch := _runtime_mismatch():
        return Finding("runtime library", "fault", mismatch, remedy)
    return Finding("runtime library", "ok", str(library))


def _cache() -> Finding:
    if not (root := configured_folder()):
        return Finding("cache", "missing", "off", "unset JAX_KERNELS_CACHE, or set JAX_KERNELS_CACHE_DIR")
    if not cache_folder():
        return Finding("cache", "fault", f"any user may write to {root}, so it is not used", "run chmod -R o-w on it")
    if denied := store.why_unreadable(root):
        found, _, remedy = denied.rpartition(". ")
        return Finding("cache", "fault", found, remedy)
    try:
        limit = store.max_bytes()
    except ValueError as error:
        return Finding("cache", "fault", str(error), "correct the variable, or unset it")
    files = store.entry_files(root)
    found = f"{root}: {len(files)} kernels, {sum(file.size for file in files) / 1e6:.1f} of {limit / 1e6:.0f} MB"
    nearest = next(folder for folder in (root / "kernels", root, *root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding("cache", "missing", f"{found}, read-only", "to keep new kernels, set JAX_KERNELS_CACHE_DIR")
    return Finding("cache", "ok", found)


def doctor(
    verify: Annotated[
        bool, typer.Option("--verify", help="Run every kernel family on this GPU, against its plain version.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Report the GPU, driver, compiler, runtime library and cache, and what to do about what is missing.

    It exits with 1 if something would make a call fail. With --verify it checks the kernels instead, prints a table for
    a bug report, and exits with 1 if a result is wrong or a kernel fails.
    """
    if verify:
        raise typer.Exit(0 if verify_kernels(as_json) else 1)
    findings = [check() for check in (_gpu, _driver, _compiler, _runtime_library, _cache)]
    (print_json if as_json else print_table)([finding._asdict() for finding in findings])
    if any(finding.status == "fault" for finding in findings):
        raise typer.Exit(1)
