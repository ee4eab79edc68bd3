"""Launches a kernel on NumPy inputs, with no framework: buffers of the exact size, and results poisoned first."""

import ctypes
import functools

import numpy as np

from jax_kernels.jax.backend import ArrayBackend
from jax_kernels.operations.search import pipeline
from jax_kernels.runtime import loader
from jax_kernels.runtime.choice import Choice
from jax_kernels.runtime.tunable import Array, call_of
from tests.support import double
from tests.support.tilings import ported


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _cuda(name, *arguments):
    error = getattr(_driver(), name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments))
    assert not error, f"{name} gave CUDA error {error}"


def _on_gpu(run, buffers, written, offset):
    context = ctypes.c_void_p()
    _cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _cuda("cuCtxSetCurrent", context)
    bases = [ctypes.c_uint64() for _ in buffers]
    for i, (base, x) in enumerate(zip(bases, buffers, strict=True)):
        _cuda("cuMemAlloc_v2", ctypes.byref(base), x.nbytes + offset * (i == 0))
    addresses = [base.value + offset * (i == 0) for i, base in enumerate(bases)]
    for address, x in zip(addresses, buffers, strict=True):
        _cuda("cuMemcpyHtoD_v2", address, x.ctypes.data, x.nbytes)
    run(addresses)
    _cuda("cuCtxSynchronize")
    for i in written:
        _cuda("cuMemcpyDtoH_v2", buffers[i].ctypes.data, addresses[i], buffers[i].nbytes)
    for base in bases:
        _cuda("cuMemFree_v2", base)


def launch(target, tunable, config, inputs, options, offset=0):
    """The results. The first input starts `offset` bytes into its allocation."""
    call = call_of(inputs, options)
    config = ported(config, tunable, call, target) or tunable.default(call, target)
    plan = Choice(tunable, call, target, config).launch
    count = len(tunable.results(call))
    scratch = tunable.scratch(call, config)
    outputs = [np.empty(x.shape, x.dtype) for x in (*tunable.results(call), *scratch)]
    for x in outputs:
        x.view(np.uint8)[:] = 0xFF
    if tunable.updates is not None:
        outputs[0][:] = inputs[tunable.updates]
    buffers = [*map(np.ascontiguousarray, inputs), *outputs]

    def run(addresses):
        loader.extension.Launches([loader.prepare_launch(plan, target, 0, [x.shape for x in buffers])]).run(
            0, addresses
        )

    if target == double.TARGET:
        run([x.ctypes.data for x in buffers])
    else:
        _on_gpu(run, buffers, range(len(inputs), len(inputs) + count), offset)
    return outputs[:count]


def _pitch(x):
    return x.strides[-2] // x.itemsize


class NumPy:
    """Enough of a backend for a plan that needs no blocks."""

    broadcast, dense = staticmethod(np.broadcast_to), staticmethod(np.ascontiguousarray)
    where, conventions = staticmethod(np.where), ArrayBackend.conventions

    def __init__(self, target, offset=0):
        self.target, self.offset = target, offset

    def cast(self, x, dtype):
        return x.astype(dtype)

    def pad(self, x, rows, columns):
        return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, rows), (0, columns)])

    def span(self, x):
        return np.lib.stride_tricks.as_strided(x, [(len(x) - 1) * _pitch(x) + x.shape[1]], [x.itemsize])

    def launch(self, tunable, inputs, options):
        return launch(self.target, tunable, None, inputs, options, self.offset - self.offset % inputs[0].itemsize)


def search(target, k, metric, **operands):
    """All results of a search's kernels."""
    types = {name: Array(x.shape, x.dtype.name) for name, x in operands.items()}
    strided = [] if operands["database"].flags.c_contiguous else ["database"]
    planned = pipeline.search_for(types, strided, k, metric, "int32", _pitch(operands["database"]) if strided else 0)
    return planned.run(NumPy(target), operands)
