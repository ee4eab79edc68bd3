"""jax-kernels doctor."""

import ctypes
import os
from typing import NamedTuple

import jax
import typer

from jax_kernels.cli.output import Json, print_json, print_table
from jax_kernels.ops.scope import local_gpu, local_target
from jax_kernels.runtime import store, toolchain
from jax_kernels.runtime.errors import KernelError
from jax_kernels.runtime.folder import cache_folder, configured_folder


class Finding(NamedTuple):
    check: str
    status: str  # "ok"; "missing", if something is absent but calls still work; or "fault"
    found: str
    remedy: str = ""


def _driver_version() -> int | None:
    version = ctypes.c_int()
    try:
        return None if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) else version.value
    except OSError:
        return None


def _driver() -> Finding:
    if version := _driver_version():
        return Finding("driver", "ok", f"for CUDA {version // 1000}.{version % 1000 // 10}")
    return Finding("driver", "missing", "libcuda.so.1 was not found", "to run kernels, install NVIDIA's driver")


def _gpu() -> Finding:
    if not (target := local_target()):
        version = _driver_version()
        extra = f"install the cuda{min(13, version // 1000)} extra, and check CUDA_VISIBLE_DEVICES" if version else ""
        remedy = extra or "XLA serves every call here; `precompile --target h100` builds kernels for another host"
        return Finding("GPU", "missing", f"jax {jax.__version__} finds none", remedy)
    if target.refusal:
        return Finding("GPU", "missing", target.refusal, "XLA serves every call on it")
    return Finding(
        "GPU", "ok", f"{local_gpu().device_kind}, {target.arch}, {target.sms} SMs, with jax {jax.__version__}"
    )


def _compiler() -> Finding:
    if version := toolchain.installed_compiler():
        return Finding("compiler", "ok", f"nvidia-cutlass-dsl {version}")
    root = cache_folder()
    if record := root and toolchain.read_record(root):
        found = f"none; the cache was filled by {record['version']}"
        return Finding("compiler", "missing", found, "only kernels in the cache can run")
    remedy = "install nvidia-cutlass-dsl, or copy a precompiled cache here"
    return Finding("compiler", "fault" if local_gpu() else "missing", "none, and no precompiled cache", remedy)


def _runtime_library() -> Finding:
    remedy = "install nvidia-cutlass-dsl, or set JAX_KERNELS_RUNTIME_LIBRARY to its libcute_dsl_runtime.so"
    if not (library := toolchain.runtime_library()):
        return Finding("runtime library", "fault" if local_gpu() else "missing", "not found", remedy)
    try:
        ctypes.CDLL(str(library)).CuteDSLRT_Function_Run  # noqa: B018
        toolchain.compiler_version(cache_folder())
    except (OSError, AttributeError, KernelError) as error:
        return Finding("runtime library", "fault", str(error), remedy)
    return Finding("runtime library", "ok", str(library))


def _cache() -> Finding:
    if not (root := configured_folder()):
        return Finding("cache", "missing", "off", "unset JAX_KERNELS_CACHE, or set JAX_KERNELS_CACHE_DIR")
    if not cache_folder():
        return Finding("cache", "fault", f"any user may write to {root}, so it is not used", "run chmod -R o-w on it")
    files = store.stored(root)
    megabytes = f"{sum(file.size for file in files) / 1e6:.1f} of {store.max_bytes() / 1e6:.0f} MB"
    found = f"{root}: {len(files)} kernels, {megabytes}"
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding("cache", "missing", f"{found}, read-only", "to keep new kernels, set JAX_KERNELS_CACHE_DIR")
    return Finding("cache", "ok", found)


def doctor(as_json: Json = False) -> None:
    """Report the GPU, driver, compiler, runtime library and cache, and what to do about what is missing.

    It exits with 1 if something would make a call fail.
    """
    findings = [check() for check in (_gpu, _driver, _compiler, _runtime_library, _cache)]
    (print_json if as_json else print_table)([finding._asdict() for finding in findings])
    if any(finding.status == "fault" for finding in findings):
        raise typer.Exit(1)
