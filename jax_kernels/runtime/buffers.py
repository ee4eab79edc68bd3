"""jk.probe, which finds a buffer's address and layout without copying it, waiting for it or touching a stream."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (It gives NumPy the names of bfloat16 and fp8.)
import numpy as np

from jax_kernels.runtime.loader import extension

# By DLPack's DLDeviceType, in which 3 is pinned host memory and 13 is managed memory.
_DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 13: "cuda"}
# By DLPack's DLDataTypeCode: the prefixes that a number of bits completes, and then the names that are complete.
_DTYPE_PREFIXES = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_DTYPE_NAMES = {
    4: "bfloat16",
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class Device(NamedTuple):
    type: str  # "cpu" or "cuda"
    id: int


@dataclasses.dataclass(frozen=True)
class Buffer:
    """The address and layout of an array. This is only a description: it does not keep the memory alive."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype[Any]
    device: Device


def _dense_strides(shape: Sequence[int], major_to_minor: Sequence[int] | None = None) -> tuple[int, ...]:
    order = list(major_to_minor or range(len(shape)))
    return tuple(math.prod(shape[minor] for minor in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def _from_array_interface(interface: dict[str, Any], dtype: np.dtype[Any], device: Device) -> Buffer:
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    if strides and any(stride % dtype.itemsize for stride in strides):
        raise ValueError(f"buffer has strides of {strides} bytes, which are not whole elements of {dtype}")
    strides = tuple(stride // dtype.itemsize for stride in strides) if strides else _dense_strides(shape)
    return Buffer(interface["data"][0], shape, strides, dtype, device)


def _from_jax(array: Any) -> Buffer:
    devices = array.devices()
    if len(devices) != 1:
        raise ValueError(f"buffer must be on one device, got a JAX array on {len(devices)}; probe one of its shards")
    (device,) = devices
    location = Device("cuda", device.local_hardware_id) if device.platform == "gpu" else Device(device.platform, 0)
    strides = _dense_strides(array.shape, array.format.layout.major_to_minor)
    return Buffer(array.unsafe_buffer_pointer(), array.shape, strides, array.dtype, location)


def _from_cuda_interface(buffer: Any) -> Buffer | None:
    try:
        interface = buffer.__cuda_array_interface__
    except (AttributeError, KeyError, TypeError):  # It is on the CPU, or the interface cannot name its dtype.
        return None
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        return None
    if hasattr(buffer, "__dlpack_device__"):
        device_id = buffer.__dlpack_device__()[1]
    else:
        device_id = extension.device_of(interface["data"][0]) if interface["data"][0] else 0
    return _from_array_interface(interface, dtype, Device("cuda", device_id))


def _rejects_keywords(export: Callable[..., Any], keywords: dict[str, Any], error: TypeError) -> bool:
    """Whether `export` raised the error because it does not take these keywords, and not from inside its body."""
    if error.__traceback__ and error.__traceback__.tb_next:
        return False
    try:
        inspect.signature(export).bind(**keywords)
    except TypeError:
        return True
    except ValueError:  # A built-in with no signature, so its message is all there is.
        return "keyword" in str(error)
    return False


def _dlpack_capsule(buffer: Any) -> Any:
    """Exports a buffer through `__dlpack__`.

    Only DLPack 1.x can describe read-only memory, so that is asked for first. Older producers lack the keywords.
    """
    export, version = buffer.__dlpack__, {"max_version": (1, 0)}
    is_on_cpu = hasattr(buffer, "__dlpack_device__") and _DEVICE_TYPES.get(buffer.__dlpack_device__()[0]) == "cpu"
    # Given any stream but -1, the producer records an event on it, which destroys a graph capture.
    attempts: list[dict[str, Any]] = [version] if is_on_cpu else [{"stream": -1, **version}, {"stream": -1}, version]
    for keywords in attempts:
        try:
            return export(**keywords)
        except TypeError as error:
            if not _rejects_keywords(export, keywords, error):
                raise
    return export()


def _from_dlpack(buffer: Any) -> Buffer:
    pointer, shape, strides, code, bits, lanes, device_type, device_id = extension.read_dlpack(_dlpack_capsule(buffer))
    name = f"{_DTYPE_PREFIXES[code]}{bits}" if code in _DTYPE_PREFIXES else _DTYPE_NAMES.get(code)
    if name not in np.sctypeDict or lanes != 1:
        raise TypeError(
            f"buffer has a dtype that NumPy has no name for: DLPack code {code}, {bits} bits, {lanes} lanes"
        )
    device = Device(_DEVICE_TYPES.get(device_type, f"dlpack:{device_type}"), device_id)
    return Buffer(pointer, shape, strides or _dense_strides(shape), np.dtype(name), device)


def _is_instance(buffer: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may not have been imported. It imports nothing."""
    return isinstance(buffer, getattr(sys.modules.get(module), name, ()))


def _from_torch(tensor: Any) -> Buffer:
    """Describes a torch tensor.

    torch refuses to export a tensor that requires a gradient, and over DLPack one that is not on the current device.
    """
    tensor, cuda = tensor.detach(), sys.modules["torch"].cuda
    if description := _from_cuda_interface(tensor):
        return description
    with cuda.device_of(tensor):
        return _from_dlpack(tensor)


def probe(buffer: Any) -> Buffer:
    """The pointer, shape, strides (in elements), NumPy dtype and device of a torch, JAX, CuPy or NumPy array.

    It is safe during a CUDA graph capture.

    >>> found = jk.probe(np.zeros((2, 3), np.float16).T)
    >>> found.shape, found.strides, found.dtype.name, found.device.type
    ((3, 2), (1, 3), 'float16', 'cpu')
    """
    if _is_instance(buffer, "jax", "Array"):
        return _from_jax(buffer)
    if _is_instance(buffer, "torch", "Tensor"):
        return _from_torch(buffer)
    if isinstance(buffer, np.ndarray):  # DLPack would refuse a read-only array, and ml_dtypes' types.
        return _from_array_interface(buffer.__array_interface__, buffer.dtype, Device("cpu", 0))
    if description := _from_cuda_interface(buffer):
        return description
    if not hasattr(buffer, "__dlpack__"):
        raise TypeError(f"buffer must have __cuda_array_interface__ or __dlpack__, got {type(buffer).__name__}")
    return _from_dlpack(buffer)
