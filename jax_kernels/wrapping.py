"""A JAX function as a torch function.

Each of torch's rules for it is JAX's own transformation of the function, called in the same way again. So derivatives
of any order and vmap compose as they do in JAX.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from jax_kernels.bridge import refuse_capture, to_jax, to_torch
from jax_kernels.runtime.tunable import dtype_name

Flat = Callable[..., list[jax.Array]]  # from arrays to arrays


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _hand_over(tensor: Tensor) -> jax.Array:
    """As `to_jax`, but 64-bit tensors are narrowed as JAX would, since torch's indices are all int64."""
    return to_jax(tensor.to(getattr(torch, jax.dtypes.canonicalize_dtype(dtype_name(tensor.dtype)).name)))


def _of_some(flat: Flat, arrays: Sequence[jax.Array], moving: Sequence[int]) -> Flat:
    def partial(*some: jax.Array) -> list[jax.Array]:
        given = dict(zip(moving, some, strict=True))
        return flat(*(given.get(i, array) for i, array in enumerate(arrays)))

    return partial


def _gradients(pull_back: Callable[..., Any], *given: jax.Array) -> list[jax.Array]:
    """For complex numbers, torch's gradients are the conjugates of JAX's."""
    cotangents = [
        jnp.conj(x) if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, jax.dtypes.float0) for x in given
    ]
    return [jnp.conj(x) for x in pull_back(cotangents)]


@dataclasses.dataclass
class _Call:
    flat: Flat
    moving: Sequence[int] = ()  # the arguments whose gradients autograd will want, where that is known in advance
    pull_back: Callable[..., Any] | None = None  # for those, once the call is made


class _JaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        arrays = list(map(_hand_over, tensors))
        if not call.moving:
            return tuple(map(to_torch, call.flat(*arrays)))
        results, call.pull_back = jax.vjp(_of_some(call.flat, arrays, call.moving), *(arrays[i] for i in call.moving))
        return tuple(map(to_torch, results))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        ctx.call, *tensors = inputs
        # JAX's residuals may share the memory of any of these, so torch must notice if one is overwritten.
        ctx.save_for_backward(*tensors, *outputs)
        ctx.save_for_forward(*tensors, *outputs)
        ctx.mark_non_differentiable(*(x for x in outputs if not _is_inexact(x)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        call, count = ctx.call, len(ctx.needs_input_grad) - 1
        tensors, moving = ctx.saved_tensors[:count], [i for i in range(count) if ctx.needs_input_grad[1 + i]]

        def from_the_start(*arrays: jax.Array) -> list[jax.Array]:
            pull_back = jax.vjp(_of_some(call.flat, arrays[:count], moving), *(arrays[i] for i in moving))[1]
            return _gradients(pull_back, *arrays[count:])

        # The residuals do not say how they depend on the arguments, which a further derivative needs to know.
        is_last = not torch.is_grad_enabled() and all(forward_ad.unpack_dual(x).tangent is None for x in tensors)
        if is_last and call.moving == moving:
            found = _apply(functools.partial(_gradients, call.pull_back), gradients)
        else:
            found = _apply(from_the_start, (*tensors, *gradients))
        # Copies, because torch adds to gradients in place, and JAX may give one array for several.
        copies = {i: x.to(tensors[i].dtype, copy=True) for i, x in zip(moving, found, strict=True)}
        return None, *map(copies.get, range(count))

    @staticmethod
    def jvp(ctx: Any, _: None, *dots: Tensor | None) -> tuple[Tensor | None, ...]:
        count, tensors = len(dots), ctx.saved_tensors
        moving = [i for i, dot in enumerate(dots) if dot is not None and _is_inexact(tensors[i])]
        inexact = [i for i, x in enumerate(tensors[count:]) if _is_inexact(x)]

        def tangents(*arrays: jax.Array) -> list[jax.Array]:
            partial = _of_some(ctx.call.flat, arrays[:count], moving)
            found = jax.jvp(partial, tuple(arrays[i] for i in moving), arrays[count:])[1]
            return [found[i] for i in inexact]

        # torch turns forward mode off in here, which would drop the tangents of any outer jvp. This turns it on again.
        with torch.set_grad_enabled(is_recorded := torch.is_grad_enabled()), torch.inference_mode(False):
            torch.set_grad_enabled(is_recorded)
            given = [forward_ad.unpack_dual(x).primal for x in (*tensors[:count], *(dots[i] for i in moving))]
            found = dict(zip(inexact, (x.clone() for x in _apply(tangents, given)), strict=True))
        return tuple(map(found.get, range(len(tensors) - count)))

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], call: _Call, *tensors: Tensor) -> tuple[Any, tuple[int, ...]]:
        outputs = _apply(jax.vmap(call.flat, tuple(dims[1:]), axis_size=info.batch_size), tensors)
        return outputs, (0,) * len(outputs)


def _apply(flat: Flat, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    moving = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    return _JaxFunction.apply(_Call(flat, moving), *tensors)


def wrap(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function as a differentiable torch function. Pass it already jitted.

    Tensors anywhere in the arguments become arrays, and other values pass as they are. They share the tensors' memory,
    unless the function may donate them: then it gets copies. That is taken to be so of any function but a `jax.jit`
    that donates nothing.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> jkt.wrap(jax.jit(lambda x: (x * x).sum()))(x).backward()
    >>> x.grad
    tensor([2., 4.])
    """
    if not callable(jax_fn):
        raise TypeError(f"jax_fn must be callable, got {type(jax_fn).__name__}")
    donates: dict[Any, bool] = {}  # by the structure of the arguments

    def may_donate(tree: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if tree not in donates:
            donates[tree] = not isinstance(jax_fn, jax.stages.Wrapped) or bool(
                jax_fn.trace(*args, **kwargs).donate_argnums
            )
        return donates[tree]

    @functools.wraps(jax_fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        refuse_capture("A wrapped JAX function")
        leaves, tree = jax.tree.flatten((args, kwargs))
        places, result_trees = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)], []

        def arguments(arrays: Sequence[jax.Array]) -> tuple[Any, Any]:
            given = dict(zip(places, arrays, strict=True))
            return jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            positional, named = arguments(arrays)
            if may_donate(tree, positional, named):
                positional, named = arguments([x.copy() for x in arrays])
            results, result_tree = jax.tree.flatten(jax_fn(*positional, **named))
            result_trees.append(result_tree)
            return [jnp.asarray(result) for result in results]

        outputs = _apply(flat, [leaves[i] for i in places])
        return jax.tree.unflatten(result_trees[-1], outputs)

    return torch.compiler.disable(wrapped)
