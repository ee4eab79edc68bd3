"""`patch`, which gives a transformers model our experts, fused loss and sampler, and reports what it changed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from jax_kernels.transformers import experts, loss, sampler


@dataclasses.dataclass(frozen=True)
class Report:
    """What `patch` did to each of "experts", "loss" and "sampler", and why it left any of them."""

    changed: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        kinds = ("changed", self.changed), ("left", self.left)
        return "\n".join(f"{part}: {kind}, {text}" for kind, parts in kinds for part, text in parts.items())


def _wrap(model: PreTrainedModel, name: str, wrapper: Callable[..., Any]) -> None:
    """Routes a method of this model, and of its copies, through `wrapper(model, method, *args, **kwargs)`.

    The class gets the wrapper, and the model only a flag that turns it on. A hook would not do, since PEFT calls
    `forward` itself. Nor would a function that the model holds, since DataParallel's replicas would call the original.
    """
    method, flag = getattr(type(model), name), f"_jax_kernels_wraps_{name}"

    @functools.wraps(method)
    def wrapped(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, method, *args, **kwargs) if getattr(self, flag, False) else method(self, *args, **kwargs)

    if not getattr(method, flag, False):
        setattr(wrapped, flag, True)
        setattr(type(model), name, wrapped)
    setattr(model, flag, True)


def _patch_experts(model: PreTrainedModel, report: Report) -> None:
    if not (modules := experts.modules_in(model)):
        report.left["experts"] = "the model has none that take their function from transformers' registry"
        return
    if reason := next(filter(None, map(experts.refusal, modules)), None):
        report.left["experts"] = reason
        return
    model.set_experts_implementation(experts.NAME)
    if not (served := list(filter(experts.is_served, modules))):
        report.left["experts"] = "the model does not let its experts_implementation be set"
        return
    reasons = sorted(set(filter(None, map(experts.unfused_reason, served))))
    how = f"ragged_dot where {' or '.join(reasons)}, and otherwise moe" if reasons else "moe"
    report.changed["experts"] = f"{len(served)} of {len(modules)} layers use {how}"


def _patch_loss(model: PreTrainedModel, report: Report) -> None:
    if "forward" in vars(model):
        report.left["loss"] = "the model's forward has been replaced, as it is by a device_map with several devices"
    elif reason := loss.refusal(model):
        report.left["loss"] = reason
    else:
        _wrap(model, "forward", loss.with_fused_loss)
        report.changed["loss"] = "it is fused with the head in training mode, and the logits are then None"


def _patch_sampler(model: PreTrainedModel, report: Report) -> None:
    if model.can_generate():
        _wrap(model, "_get_logits_processor", sampler.with_sampler)
        report.changed["sampler"] = "generate draws with sample, unless it has beams, prompt lookup or output_scores"
    else:
        report.left["sampler"] = "the model cannot generate"


def patch(model: nn.Module, sampler: bool = False) -> Report:
    """Gives a transformers model the kernels, in place. It computes the same afterwards, but for rounding.

    Args:
      model: a transformers model, or a module that wraps one, as PEFT's do.
      sampler: whether `generate` draws with `jkt.sample`. A seed then gives other tokens, and top-k keeps exactly k.

    Returns:
      What was changed, what was left, and why.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if (own := next((module for module in modules if isinstance(module, PreTrainedModel)), None)) is None:
        raise TypeError(f"model must be a transformers model, or a module that holds one, got {type(model).__name__}")
    report = Report({}, {})
    _patch_experts(own, report)
    _patch_loss(own, report)
    if sampler:
        _patch_sampler(own, report)
    else:
        report.left["sampler"] = "it takes sampler=True"
    return report
