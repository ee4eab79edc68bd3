"""Hand-offs between torch and JAX over DLPack. They share memory, keep the source alive, and order the streams."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_kernels.runtime.tunable import dtype_name

# What XLA assumes of a buffer that it is given.
_ALIGNMENT = {"cuda": 16, "cpu": 64}

# Arrays whose tensors are gone, each with the stream or event that tells when torch has finished with it.
_retired: collections.deque[tuple[jax.Array, Any]] = collections.deque()


def _refuse_capture(what: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, because JAX runs on streams of its own. "
            "Call it outside the capture; the operations in jax_kernels.torch can be captured."
        )


def _retire(array: jax.Array, stream: Any) -> None:
    """JAX would reuse an array's memory without regard to torch's pending reads, so it is held until they end."""
    _retired.append((array, stream))
    _release_finished()


def _release_finished() -> None:
    if not _retired or torch.cuda.is_current_stream_capturing():  # A query would spoil the capture.
        return
    for _ in range(len(_retired)):
        array, progress = _retired.popleft()
        if not progress.query():
            _retired.append((array, progress.record_event() if isinstance(progress, torch.cuda.Stream) else progress))


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """The same memory as a JAX array, ready once torch's current stream has written it.

    It copies only a tensor that is not contiguous or not aligned. JAX takes arrays to be constant, so do not
    write to the tensor while JAX may still read it. Once JAX runs on the GPU, give `torch.cuda.graph` the argument
    `capture_error_mode="thread_local"`, or one of XLA's threads will spoil a capture now and then.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch tensor, got {type(tensor).__name__}")
    _refuse_capture("to_jax")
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
    _refuse_capture("to_torch")
    tensor = torch.from_dlpack(array)
    _release_finished()
    if tensor.is_cuda:
        weakref.finalize(
            tensor.untyped_storage(), _retire, array, torch.cuda.current_stream(tensor.device)
        ).atexit = False
    return tensor


def _hand_over(tensor: torch.Tensor) -> jax.Array:
    """As `to_jax`, but 64-bit tensors are narrowed as JAX would, since torch's indices are all int64."""
    return to_jax(tensor.to(getattr(torch, jax.dtypes.canonicalize_dtype(dtype_name(tensor.dtype)).name)))


class _JaxFunction(torch.autograd.Function):
    """`flat` maps a list of arrays to a list of arrays."""

    @staticmethod
    def forward(ctx: Any, flat: Callable[..., Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arrays = [_hand_over(tensor) for tensor in tensors]
        ctx.moving = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]

        def of_moving(*moving: jax.Array) -> Any:
            given = dict(zip(ctx.moving, moving, strict=True))
            return flat(*(given.get(i, array) for i, array in enumerate(arrays)))

        results, ctx.pull_back = jax.vjp(of_moving, *(arrays[i] for i in ctx.moving))
        outputs = [to_torch(result) for result in results]
        # JAX's residuals may share the memory of any of these, so torch must notice if one is overwritten.
        ctx.save_for_backward(*tensors, *outputs)
        ctx.mark_non_differentiable(*(x for x in outputs if not (x.is_floating_point() or x.is_complex())))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        # For complex numbers, torch's gradient is the conjugate of JAX's.
        cotangents = [
            _hand_over(x.conj()) if x.is_floating_point() or x.is_complex() else np.zeros(x.shape, jax.dtypes.float0)
            for x in gradients
        ]
        found: list[Any] = [None] * len(ctx.needs_input_grad)
        for i, array in zip(ctx.moving, ctx.pull_back(cotangents), strict=True):
            # A copy, because torch adds to gradients in place, and JAX may give one array for several.
            found[1 + i] = to_torch(jnp.conj(array)).to(ctx.saved_tensors[i].dtype, copy=True)
        return tuple(found)


def wrap(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function as a differentiable torch function. Pass it already jitted.

    Tensors anywhere in the arguments become arrays, and other values pass as they are.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> jkt.wrap(jax.jit(lambda x: (x * x).sum()))(x).backward()
    >>> x.grad
    tensor([2., 4.])
    """
    if not callable(jax_fn):
        raise TypeError(f"jax_fn must be callable, got {type(jax_fn).__name__}")

    @functools.wraps(jax_fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        _refuse_capture("A wrapped JAX function")
        leaves, tree = jax.tree.flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        tensors, result_trees = [leaves[i] for i in places], []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(places, arrays, strict=True))
            positional, named = jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
            results, result_tree = jax.tree.flatten(jax_fn(*positional, **named))
            result_trees.append(result_tree)
            return [jnp.asarray(result) for result in results]

        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            outputs = _JaxFunction.apply(flat, *tensors)
        else:
            outputs = [to_torch(result) for result in flat(*map(_hand_over, tensors))]
        return jax.tree.unflatten(result_trees[-1], outputs)

    return torch.compiler.disable(wrapped)
