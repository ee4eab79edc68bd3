"""The activations and the kinds of expert that the benchmarks have, each written once for both frameworks."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax

import jax_kernels
from jax_kernels.bench.case import Setting
from jax_kernels.expressions.activations import NAMED
from jax_kernels.operations.activation import functions

_LIMIT = 7.0  # where gpt-oss clamps
# An activation that has no name, and is passed as a function.
FUNCTIONS = ("mish",)
NAMES = (*NAMED, *FUNCTIONS)


def _clamped_swiglu(nn: ModuleType, gate: Any, up: Any) -> Any:
    return nn.silu(gate.clip(max=_LIMIT)) * up.clip(-_LIMIT, _LIMIT)


def _gpt_oss(nn: ModuleType, gate: Any, up: Any) -> Any:
    gate = gate.clip(max=_LIMIT)
    return gate * nn.sigmoid(1.702 * gate) * (up.clip(-_LIMIT, _LIMIT) + 1)


class Kind(NamedTuple):
    """What a family of models computes in an expert.

    Attributes:
      function: takes `jax.nn` or `torch.nn.functional`, and then the pre-activations.
      layout: what the columns of the first matrix are, as `moe` names it.
      has_biases: whether a bias follows each of the two products.
    """

    function: Callable[..., Any]
    layout: str = "halves"
    has_biases: bool = False


# These have the names that transformers gives the families.
KINDS = {
    "deepseek_v4": Kind(_clamped_swiglu),
    "gpt_oss": Kind(_gpt_oss, "interleaved", has_biases=True),
    "nemotron_h": Kind(lambda nn, x: nn.relu(x) ** 2, "ungated"),
}
SWIGLU = Kind(lambda nn, gate, up: nn.silu(gate) * up)
KIND = Setting("", f"the family of models whose experts these are: {', '.join(KINDS)}", tuple(KINDS))


def canonical(name: str) -> str:
    """Checks the setting `activation`, and gives it as NAMES spells it, or as nothing for none."""
    return name if name in FUNCTIONS else str(functions.checked(name or None) or "")


def library(frontend: ModuleType) -> ModuleType:
    """The functions of the framework that a front end serves."""
    return jax.nn if frontend is jax_kernels else importlib.import_module("torch.nn.functional")


def activate(name: str | None, nn: ModuleType, x: Any) -> Any:
    """Applies one of NAMES with a framework's own functions."""
    if name == "gelu_tanh":
        return nn.gelu(x, approximate=True if nn is jax.nn else "tanh")
    if name == "gelu_exact":
        return nn.gelu(x, approximate=False if nn is jax.nn else "none")
    if name == "relu2":
        return nn.relu(x) ** 2
    return getattr(nn, name)(x) if name else x


@functools.cache
def activation_for(frontend: ModuleType, name: str | None) -> Any:
    """What our operations are given for one of NAMES."""
    return frontend.elementwise(getattr(library(frontend), name)) if name in FUNCTIONS else name


@functools.cache
def keywords_for(frontend: ModuleType, kind: Kind) -> dict[str, Any]:
    """The keyword that gives our operations a kind's function."""
    if kind is SWIGLU:
        return {}
    function = frontend.elementwise(functools.partial(kind.function, library(frontend)))
    return {"activation" if kind.layout == "ungated" else "gating": function}
