"""Runs the GPU's own lowering, handler and launcher on the CPU, with NumPy in place of each kernel."""

import ctypes
import dataclasses
import functools
import json
import subprocess
import tempfile
import traceback
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_kernels.jax import custom, custom_call, lowering  # noqa: F401  (`custom` defines a primitive.)
from jax_kernels.runtime import loader
from jax_kernels.runtime.cache import kernel_cache
from jax_kernels.runtime.cache.entry import Entry
from jax_kernels.runtime.target import Target, environment_target
from tests.support import loss_models, models, moe_models, quantized, search_models

# Calls traced for this target take the double. All others are untouched.
TARGET = Target("double", "sm_90a", 132, emulates=(environment_target() or Target("", None)).emulates)

KERNELS = models.KERNELS | search_models.KERNELS | moe_models.KERNELS | quantized.KERNELS | loss_models.KERNELS

specs = set()  # every kernel that was asked for
launches = []  # the name, device and stream of each launch


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_int)
def _run(code, addresses, count, device):
    try:
        spec = json.loads(code)
        stream, *slots = (ctypes.c_int64.from_address(addresses[i]).value for i in range(count - 1))
        launches.append((spec["name"], device, stream))
        return KERNELS[spec["name"]](dict(spec["static"]), slots) or 0
    except Exception:
        traceback.print_exc()
        return 999


def _get(real, spec, target, *timeout):
    if target.name != TARGET.name:
        return real(spec, target, *timeout)
    specs.add(spec)
    return Entry("", spec, target.arch, "", json.dumps(dataclasses.asdict(spec)).encode())


def _lower(cuda, ctx, *operands, scope, **parameters):
    rule = cuda if scope.target == TARGET else functools.partial(cuda.func, False)
    return rule(ctx, *operands, scope=scope, **parameters)


@functools.cache
def install():
    """Returns the library. Under its soname, it is also the driver that the extension opens."""
    with tempfile.TemporaryDirectory() as folder:
        path, source = f"{folder}/double.so", Path(__file__).with_suffix(".cc")
        flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["c++", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.double_set_callback(_run)
    loader.extension.set_runtime_path(path)
    kernel_cache.get = functools.partial(_get, kernel_cache.get)
    kernel_cache.is_ready = lambda spec, target, real=kernel_cache.is_ready: (
        target.name == TARGET.name or real(spec, target)
    )
    for name in (custom_call.FFI_TARGET, custom_call.ROW_FFI_TARGET):
        jax.ffi.register_ffi_target(name, loader.extension.execute_streamless, platform="cpu")
    for operation, cuda in lowering.cuda_lowerings.items():
        mlir.register_lowering(operation, functools.partial(_lower, cuda), platform="cpu")
    return library
