"""The version of NVIDIA's driver. Asking for it does not initialise CUDA."""

import ctypes
import functools

Version = tuple[int, int]

_OLDEST_CUDA = (12, 8)  # the oldest that CuTeDSL's runtime library runs on


@functools.cache
def cuda_version() -> Version | None:
    """The newest CUDA that this host's driver supports, or None if there is no driver."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def refusal() -> str | None:
    """Why CuTeDSL's runtime library cannot run on this host's driver, if it cannot."""
    version = cuda_version()
    if not version or version >= _OLDEST_CUDA:
        return None
    return (
        f"the driver is for CUDA {version[0]}.{version[1]}, and the kernels need one for CUDA 12.8 or later "
        "(version 570)"
    )
