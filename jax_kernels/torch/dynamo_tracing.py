"""Traces a function under torch.compile. Only Dynamo imports this module, when it meets a function as an activation.

Dynamo first runs the function on stand-in tensors, as a part of the caller's program. That guards the compiled program
on every number that the function reads, so a changed one compiles it again. Those nodes of Dynamo's graph are then
traced as any eager function is. Nothing uses their results, so the compiled program drops them.
"""

import contextvars
import itertools
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from jax_kernels.expressions.function import CannotCompile
from jax_kernels.operations.activation.functions import TRACED_SHAPE, EntryWise
from jax_kernels.torch import private, tracing

_comptime = private.comptime()
_outcome: contextvars.ContextVar[tracing.Outcome | None] = contextvars.ContextVar("outcome", default=None)


@torch.compiler.allow_in_graph
def _stand_in(device: torch.device) -> Tensor:
    """An input that needs a gradient. Without one, Dynamo would drop the backward pass of an `autograd.Function`."""
    return torch.ones(TRACED_SHAPE, dtype=torch.float32, device=device, requires_grad=True).clone()


def _as_function(inputs: list[fx.Node], result: Any, attributes: dict[str, Any]) -> EntryWise:
    """A function that runs the graph's last nodes, from its inputs on, and gives one node's value."""
    nodes = list(itertools.dropwhile(lambda node: node is not inputs[-1], inputs[-1].graph.nodes))[1:]
    # Dynamo may pass a Python number as a symbol. Taking its value guards on that.
    examples = {x: x.meta.get("example_value") for node in nodes for x in (node, *node.all_input_nodes)}
    numbers = {node: guard_scalar(x) for node, x in examples.items() if isinstance(x, torch.SymFloat | torch.SymInt)}

    def function(*tensors: Tensor) -> Any:
        known: dict[fx.Node, Any] = numbers | dict(zip(inputs, tensors, strict=True))

        def value(x: Any) -> Any:
            if isinstance(x, torch.device):
                return torch.device("cpu")
            if not isinstance(x, fx.Node):
                return x
            if x not in known:
                raise CannotCompile(tracing.CLOSED_OVER)
            return known[x]

        for node in (node for node in nodes if node not in numbers and node.op != "placeholder"):
            arguments, keywords = fx.node.map_aggregate((node.args, node.kwargs), value)
            if node.op == "get_attr":
                known[node] = attributes[str(node.target)]
            elif node.op == "call_method":
                known[node] = getattr(arguments[0], str(node.target))(*arguments[1:], **keywords)
            else:
                callee = node.target if callable(node.target) else attributes[node.target]
                known[node] = callee(*arguments, **keywords)
        return value(result)

    return function


def _trace_last_nodes(context: Any) -> None:
    """Dynamo calls this while it compiles `_show_to_dynamo`, with access to that function's arguments."""
    inputs, result = context.get_local("inputs").as_proxy(), context.get_local("result").as_proxy()
    if inputs[0].node.op == "placeholder":  # The graph broke inside the function, so its steps are in an earlier one.
        return
    function = _as_function(
        [x.node for x in inputs], getattr(result, "node", result), private.graph_attributes(context)
    )
    _outcome.set(tracing.trace(function, len(inputs)))


def _show_to_dynamo(inputs: list[Tensor], result: Tensor) -> None:
    _comptime(_trace_last_nodes)


@torch.compiler.assume_constant_result
def _take_outcome() -> tuple[str | None, str]:
    """Gives what `_trace_last_nodes` has just found, which is nothing if Dynamo gave up on the function."""
    outcome = _outcome.get()
    _outcome.set(None)
    if outcome is None:
        return None, "a step that torch.compile cannot trace"
    return outcome.text, outcome.unsupported


def trace(function: EntryWise, arity: int, device: torch.device) -> tuple[str | None, str]:
    """Traces a function inside Dynamo. It gives its expression's text, or else None and the unsupported step."""
    with torch.enable_grad():
        inputs = [_stand_in(device) for _ in range(arity)]
        _show_to_dynamo(inputs, function(*inputs))
    text, unsupported = _take_outcome()
    # These are copies, since Dynamo fails to guard on the strings that `_take_outcome` gave.
    return text and f"{text}", f"{unsupported}"
