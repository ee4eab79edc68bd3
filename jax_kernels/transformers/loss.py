"""Makes a language model's head give lazy logits (logits.py), while the model is training and has labels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from jax_kernels.transformers.linear import QuantizedLinear
from jax_kernels.transformers.logits import LazyLogits


def refusal(model: PreTrainedModel) -> str | None:
    """Why the loss cannot be fused, or None. Every call asks, since an adapter or a hook may come after the patch."""
    head = model.get_output_embeddings()
    if head is None:
        return "the model has no head for a vocabulary"
    if not type(model).forward.__module__.startswith("transformers."):
        return "the model's forward is not one of transformers' own"
    if vars(model).get("_loss_function", ForCausalLMLoss) is not ForCausalLMLoss:
        return "the model has a loss_function of its own"
    if type(head) not in (nn.Linear, QuantizedLinear):
        return f"its head is a {type(head).__module__}.{type(head).__name__}, and not a plain Linear"
    hooks = head._forward_hooks, head._forward_pre_hooks, head._backward_hooks, head._backward_pre_hooks
    if "forward" in vars(head) or any(hooks):
        return "its head has hooks, as it does if it is offloaded or sharded by itself"
    return None


def _finished(x: Any) -> Any:
    """Replaces lazy logits by None if they went into the fused loss, and otherwise by their tensor."""
    if isinstance(x, LazyLogits):
        return None if x.history.is_fused else x.tensor()
    return x


@torch.compiler.disable(reason="torch 2.11's Dynamo overlooks a forward that is set while it traces")
def _set_lazy(head: nn.Linear, is_lazy: bool) -> None:
    if is_lazy:
        head.forward = functools.partial(LazyLogits.of, head)
    else:
        del head.forward


def with_fused_loss(model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a model's own `forward`, with lazy logits from its head where the loss can be fused."""
    if not model.training or kwargs.get("labels") is None or refusal(model):
        return forward(model, *args, **kwargs)
    head = model.get_output_embeddings()
    _set_lazy(head, True)
    try:
        output = forward(model, *args, **kwargs)
    finally:
        _set_lazy(head, False)
    if isinstance(output, ModelOutput):
        return type(output)(**{name: _finished(x) for name, x in output.items()})
    return tuple(map(_finished, output)) if isinstance(output, tuple) else _finished(output)
