"""Hand-offs between torch and JAX over DLPack. They share memory, keep the source alive, and order the streams."""

import collections
import weakref
from typing import Any

import jax
import numpy as np
import torch

from jax_kernels.runtime.tunable import dtype_name

# The alignment, in bytes, that XLA assumes of a buffer that it is given.
_ALIGNMENT = {"cuda": 16, "cpu": 64}

# The JAX arrays whose torch tensors have been freed, each with the stream or event that tells when torch is done.
_awaiting_release: collections.deque[tuple[jax.Array, Any]] = collections.deque()


def refuse_capture(what: str) -> None:
    """Raises RuntimeError during a CUDA graph capture. `what` names the caller in the message."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, because JAX runs on streams of its own. "
            "Call it outside the capture; the kernels of jax_kernels.torch can be captured."
        )


def _release_when_finished(array: jax.Array, stream: Any) -> None:
    """Holds an array until torch's pending work on a stream ends, since JAX would reuse its memory regardless."""
    _awaiting_release.append((array, stream))
    _release_finished()


def _release_finished() -> None:
    """Lets go of each held array that torch's work no longer uses."""
    if not _awaiting_release or torch.cuda.is_current_stream_capturing():  # A query would spoil the capture.
        return
    for _ in range(len(_awaiting_release)):
        try:
            array, stream_or_event = _awaiting_release.popleft()
        except IndexError:  # A tensor's finalizer, perhaps in another thread, has released the rest meanwhile.
            return
        if not stream_or_event.query():
            if isinstance(stream_or_event, torch.cuda.Stream):  # Work that is queued later need not be waited for.
                stream_or_event = stream_or_event.record_event()
            _awaiting_release.append((array, stream_or_event))


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """The same memory as a JAX array, ready once torch's current stream has written it.

    It copies only a tensor that is not contiguous or not aligned. JAX takes arrays to be constant, so do not
    write to the tensor while JAX may still read it. Once JAX runs on the GPU, give `torch.cuda.graph` the argument
    `capture_error_mode="thread_local"`, or one of XLA's threads will spoil a capture now and then.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch tensor, got {type(tensor).__name__}")
    refuse_capture("to_jax")
    name = dtype_name(tensor.dtype)
    if name in np.sctypeDict and jax.dtypes.canonicalize_dtype(name).name != name:
        raise TypeError(f"tensor has dtype {name}, which JAX would narrow; cast it, or set jax_enable_x64")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT.get(tensor.device.type, 1):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(tensor):
        return jax.dlpack.from_dlpack(tensor.view(-1).view(tensor.shape))  # The views normalise strides of size-1 axes.


def to_torch(array: jax.Array) -> torch.Tensor:
    """The same memory as a torch tensor, ready for torch's current stream. Writing to it changes the array."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"array must be a concrete JAX array, got {type(array).__name__}")
    if len(array.devices()) != 1:
        raise ValueError(f"array must be on one device, got one on {len(array.devices())}")
    refuse_capture("to_torch")
    tensor = torch.from_dlpack(array)
    _release_finished()
    if tensor.is_cuda:
        weakref.finalize(
            tensor.untyped_storage(), _release_when_finished, array, torch.cuda.current_stream(tensor.device)
        ).atexit = False
    return tensor
