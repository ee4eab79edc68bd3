"""Every private name of torch that we use, each with a public way to fall back on.

A torch that lacks one costs host time, unless a comment says that it costs more.
"""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def _find(path: str, fallback: Any) -> Any:
    """Looks up a dotted path within torch, or gives the fallback if this version lacks it."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any = "cuda") -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _public_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def _assume_true() -> bool:
    """The fallback for a query to which True is always a safe answer."""
    return True


current_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream", _public_raw_stream)
# This is how compiled programs allocate on the current GPU, in half the time of torch.empty_strided.
allocate_on_current_device: Callable[..., torch.Tensor] = _find("_C._dynamo.guards._empty_strided_cuda", allocate)
may_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _assume_true)

_dispatch_modes = _find("_C._len_torch_dispatch_stack", _assume_true)
_function_modes = _find("_C._is_torch_function_mode_enabled", _assume_true)
_jit_trace = _find("_C._get_tracing_state", torch.jit.is_tracing)
_forward_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level", 0)
# This tells whether a transform of torch.func is active.
is_transformed: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _assume_true)

_function_mode_count = _find("_C._len_torch_function_stack", lambda: 0)
_function_mode_at = _find("_C._get_function_stack_at", lambda index: None)
without_last_mode = _find("overrides._pop_mode_temporarily", None)

# Without `below_autograd` and `_allow_one_level`, our ops fall back on torch's autograd for custom ops, and
# torch.func cannot differentiate them.
below_autograd = _find("_C._AutoDispatchBelowAutograd", None)
_allow_one_level = _find("_functorch.utils.enable_single_level_autograd_function", contextlib.nullcontext)

# Without a dispatch mode, no function can be traced as an activation.
DispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", object)


def decompose(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Computes an ATen op from simpler ones, or gives NotImplemented. Without the table, fewer activations compile."""
    if (output := op.decompose(*arguments, **keywords)) is not NotImplemented:
        return output
    decomposition = _find("_decomp.decomposition_table", {}).get(op)
    return decomposition(*arguments, **keywords) if decomposition else NotImplemented


def argument_names(op: Any) -> set[str]:
    return {argument.name for argument in op._schema.arguments}


def comptime() -> Callable[[Callable[[Any], None]], None]:
    """The hook by which Dynamo calls a function while it compiles. torch.compile needs it for a bare activation."""
    return importlib.import_module("torch._dynamo.comptime").comptime


def graph_attributes(context: Any) -> dict[str, Any]:
    """From that hook's context, gives the modules and constants that the graph which is being built refers to."""
    return dict(context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.nn_modules)


def may_have_tangents() -> bool:
    return _forward_level() >= 0


def may_differentiate() -> bool:
    return torch.is_grad_enabled() or may_have_tangents()


def is_traced() -> bool:
    """Whether anything may trace or transform calls, and so must see them. The answer True is always safe."""
    return torch.compiler.is_compiling() or bool(
        _dispatch_modes() or _function_modes() or is_transformed() or _jit_trace() or _forward_level() >= 0
    )


def has_only_default_device() -> bool:
    """Whether the one function mode is that of `torch.set_default_device`, which our calls have no use for."""
    is_alone = not torch.compiler.is_compiling() and without_last_mode and _function_mode_count() == 1
    return bool(is_alone and type(_function_mode_at(0)).__name__ == "DeviceContext")


def apply_at_this_level(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, for an op's autograd kernel, which torch.func runs once for each of its transforms."""
    with _allow_one_level():
        return super(torch.autograd.Function, function).apply(*arguments)


def tell_dtensor_all_arguments_matter(operator: Any) -> bool:
    """Makes DTensor cache an op's shardings by all its arguments, and says whether that succeeded.

    DTensor would otherwise reuse a sharding for calls that differ only in a string argument.
    """
    schema_infos = _find("distributed.tensor.DTensor._op_dispatcher.sharding_propagator.op_to_schema_info", {})
    if operator in schema_infos:
        schema_infos[operator].static_argnum = 0
    return operator in schema_infos


def register_pytree(kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any], name: str) -> None:
    """Registers a class as a pytree node, if this version of torch allows it.

    Otherwise `torch.func` and `torch.export` cannot look into its instances. `flatten` gives the leaves by name.
    """
    key, register = _find("utils._pytree.GetAttrKey", None), _find("utils._pytree.register_pytree_node", None)

    def with_keys(x: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, context = flatten(x)
        return [(key(field), leaf) for field, leaf in leaves.items()], context

    def without_keys(x: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(x)
        return list(leaves.values()), context

    if key and register:
        register(kind, without_keys, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)
