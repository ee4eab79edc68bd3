"""Finds the entry-wise function that a module of experts applies between its two products.

No flag of such a module describes its clamps. They are in its `_apply_gate`, which takes one tensor and first splits it
into the gate and up. So that method is traced on a stand-in for that tensor, whose two parts are the traced inputs.
"""

import dataclasses
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

import jax_kernels.torch as jkt
from jax_kernels.torch.elementwise import Elementwise


@dataclasses.dataclass
class _Halves:
    """Stands in for a tensor whose columns are the gate's and then up's."""

    gate: Tensor
    up: Tensor

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, Tensor]:
        if chunks != 2 or dim != -1:
            raise TypeError("only the last axis can be split, into two")
        return self.gate, self.up


@dataclasses.dataclass
class _Interleaved:
    """Stands in for a tensor whose even columns are the gate's, and whose odd ones are up's."""

    gate: Tensor
    up: Tensor

    def __getitem__(self, index: object) -> Tensor:
        if index in ((..., slice(None, None, 2)), (..., slice(0, None, 2))):
            return self.gate
        if index == (..., slice(1, None, 2)):
            return self.up
        raise TypeError("only the even or the odd columns can be taken")


def layout_of(module: nn.Module) -> str:
    if not module.has_gate:
        return "ungated"
    return "halves" if module.is_concatenated else "interleaved"


def _bare_function(module: nn.Module) -> Callable[..., Tensor]:
    if not module.has_gate:
        return lambda x: module.act_fn(x)
    stand_in = _Halves if module.is_concatenated else _Interleaved
    return lambda gate, up: module._apply_gate(stand_in(gate, up))


def _settings(module: nn.Module) -> list[object]:
    """What the function may depend on: the numbers that the module and its activation hold, and which functions."""
    activation = getattr(module, "act_fn", None)
    held = (*vars(module).values(), *getattr(activation, "__dict__", {}).values())
    return [activation, id(vars(module).get("_apply_gate")), *(x for x in held if type(x) in (int, float, bool, str))]


_traced: weakref.WeakKeyDictionary[nn.Module, tuple[list[object], Elementwise | None]] = weakref.WeakKeyDictionary()


def _traced_function(module: nn.Module) -> Elementwise | None:
    """The module's traced function, or None if it does not compile. It is traced again only if its settings change."""
    settings = _settings(module)
    if (known := _traced.get(module)) and known[0] == settings:
        return known[1]
    try:
        function = jkt.elementwise(_bare_function(module))
    except (AttributeError, TypeError, ValueError):  # It does more with its tensor than split it, or it mixes entries.
        function = None
    _traced[module] = settings, function if function and isinstance(function.activation, str) else None
    return _traced[module][1]


def function_of(module: nn.Module) -> Callable[..., Tensor] | None:
    """The module's function for `jkt.moe`, or None if no kernel can be compiled with it."""
    if not torch.compiler.is_compiling():
        return _traced_function(module)
    # Dynamo traces the function itself, and so guards the numbers that it reads. It cannot recover from one that the
    # stand-in does not suit, so it gets only those that transformers defines.
    is_known = "_apply_gate" not in module.__dict__ and type(module)._apply_gate.__module__.startswith("transformers.")
    return _bare_function(module) if is_known else None
