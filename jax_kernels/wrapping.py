"""Wraps a JAX function as a torch function.

Each of torch's rules for it (backward, jvp and vmap) applies JAX's own transformation to the function, and calls the
result through the same autograd.Function. So derivatives of any order and vmap compose as they do in JAX.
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

FlatFunction = Callable[..., list[jax.Array]]  # It takes arrays by position, and returns a list of arrays.


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _to_jax_narrowed(tensor: Tensor) -> jax.Array:
    """Converts a tensor to a JAX array, and narrows 64-bit dtypes as JAX would, since torch's indices are int64."""
    return to_jax(tensor.to(getattr(torch, jax.dtypes.canonicalize_dtype(dtype_name(tensor.dtype)).name)))


def _partial_at(function: FlatFunction, arrays: Sequence[jax.Array], argnums: Sequence[int]) -> FlatFunction:
    """The function of only the arguments at `argnums`, with the others fixed at their values in `arrays`."""

    def partial(*varying: jax.Array) -> list[jax.Array]:
        by_position = dict(zip(argnums, varying, strict=True))
        return function(*(by_position.get(i, array) for i, array in enumerate(arrays)))

    return partial


def _gradients(vjp_function: Callable[..., Any], *output_gradients: jax.Array) -> list[jax.Array]:
    """Applies a JAX vjp to torch's gradients of the outputs. For complex numbers those are the conjugates of JAX's."""
    cotangents = [
        jnp.conj(x) if jnp.issubdtype(x.dtype, jnp.inexact) else np.zeros(x.shape, jax.dtypes.float0)
        for x in output_gradients
    ]
    return [jnp.conj(x) for x in vjp_function(cotangents)]


@dataclasses.dataclass
class _Call:
    """One call of a JAX function under torch's autograd.

    Attributes:
      function: the JAX function.
      argnums: the positions of the arguments whose gradients autograd will want, where that is known in advance.
      vjp_function: what `jax.vjp` gave for those arguments, once the forward pass has run.
    """

    function: FlatFunction
    argnums: Sequence[int] = ()
    vjp_function: Callable[..., Any] | None = None


class _JaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        arrays = list(map(_to_jax_narrowed, tensors))
        if not call.argnums:
            return tuple(map(to_torch, call.function(*arrays)))
        partial = _partial_at(call.function, arrays, call.argnums)
        results, call.vjp_function = jax.vjp(partial, *(arrays[i] for i in call.argnums))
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
        call, input_count = ctx.call, len(ctx.needs_input_grad) - 1
        tensors = ctx.saved_tensors[:input_count]
        argnums = [i for i in range(input_count) if ctx.needs_input_grad[1 + i]]

        def recomputed_gradients(*arrays: jax.Array) -> list[jax.Array]:
            partial = _partial_at(call.function, arrays[:input_count], argnums)
            _, vjp_function = jax.vjp(partial, *(arrays[i] for i in argnums))
            return _gradients(vjp_function, *arrays[input_count:])

        # The residuals do not say how they depend on the arguments, which a further derivative needs to know.
        is_final_derivative = not torch.is_grad_enabled() and all(
            forward_ad.unpack_dual(x).tangent is None for x in tensors
        )
        if is_final_derivative and call.argnums == argnums:
            input_gradients = _apply(functools.partial(_gradients, call.vjp_function), gradients)
        else:
            input_gradients = _apply(recomputed_gradients, (*tensors, *gradients))
        # They are copied, because torch adds to gradients in place, and JAX may give one array for several.
        copies = {i: x.to(tensors[i].dtype, copy=True) for i, x in zip(argnums, input_gradients, strict=True)}
        return None, *map(copies.get, range(input_count))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        input_count, tensors = len(tangents), ctx.saved_tensors
        argnums = [i for i, tangent in enumerate(tangents) if tangent is not None and _is_inexact(tensors[i])]
        inexact_outputs = [i for i, x in enumerate(tensors[input_count:]) if _is_inexact(x)]

        def jvp_function(*arrays: jax.Array) -> list[jax.Array]:
            partial = _partial_at(ctx.call.function, arrays[:input_count], argnums)
            all_tangents = jax.jvp(partial, tuple(arrays[i] for i in argnums), arrays[input_count:])[1]
            return [all_tangents[i] for i in inexact_outputs]

        # torch turns forward mode off in here, which would drop the tangents of any outer jvp.
        # `inference_mode(False)` turns it on again, but enables gradients too, so that setting is put back.
        with torch.set_grad_enabled(is_grad_enabled := torch.is_grad_enabled()), torch.inference_mode(False):
            torch.set_grad_enabled(is_grad_enabled)
            duals = (*tensors[:input_count], *(tangents[i] for i in argnums))
            results = _apply(jvp_function, [forward_ad.unpack_dual(x).primal for x in duals])
            output_tangents = {i: x.clone() for i, x in zip(inexact_outputs, results, strict=True)}
        return tuple(map(output_tangents.get, range(len(tensors) - input_count)))

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], call: _Call, *tensors: Tensor) -> tuple[Any, tuple[int, ...]]:
        outputs = _apply(jax.vmap(call.function, tuple(dims[1:]), axis_size=info.batch_size), tensors)
        return outputs, (0,) * len(outputs)


def _apply(function: FlatFunction, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Calls a JAX function on tensors, as a step that torch can differentiate and vmap."""
    argnums = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    return _JaxFunction.apply(_Call(function, argnums), *tensors)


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
    donates: dict[Any, bool] = {}  # whether `jax_fn` may donate, by the pytree structure of its arguments

    def may_donate(tree: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if not isinstance(jax_fn, jax.stages.Wrapped):
            return True
        if tree not in donates:
            donates[tree] = bool(jax_fn.trace(*args, **kwargs).donate_argnums)
        return donates[tree]

    @functools.wraps(jax_fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        refuse_capture("A wrapped JAX function")
        leaves, tree = jax.tree.flatten((args, kwargs))
        tensor_positions, result_trees = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)], []

        def unflatten_arguments(arrays: Sequence[jax.Array]) -> tuple[Any, Any]:
            by_position = dict(zip(tensor_positions, arrays, strict=True))
            return jax.tree.unflatten(tree, [by_position.get(i, leaf) for i, leaf in enumerate(leaves)])

        def flat_function(*arrays: jax.Array) -> list[jax.Array]:
            positional, named = unflatten_arguments(arrays)
            if may_donate(tree, positional, named):
                positional, named = unflatten_arguments([x.copy() for x in arrays])
            results, result_tree = jax.tree.flatten(jax_fn(*positional, **named))
            result_trees.append(result_tree)
            return [jnp.asarray(result) for result in results]

        outputs = _apply(flat_function, [leaves[i] for i in tensor_positions])
        return jax.tree.unflatten(result_trees[-1], outputs)

    return torch.compiler.disable(wrapped)
