"""Makes `generate` draw its tokens with `jkt.sample`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import jax_kernels.torch as jkt

# The processors that `jkt.sample` stands in for, in their order, each with the setting that both call by one name.
_SETTINGS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


@dataclasses.dataclass
class Sampler(transformers.LogitsProcessor):
    """The last processor. `generate` always draws a token itself, so this leaves it only the one that was drawn."""

    settings: dict[str, Any]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = jkt.sample(scores, **self.settings).tokens
        return torch.full_like(scores, -math.inf).scatter_(-1, tokens[..., None], 0.0)


def with_sampler(
    model: transformers.PreTrainedModel,
    get_processors: Callable[..., transformers.LogitsProcessorList],
    generation_config: transformers.GenerationConfig,
    *args: Any,
    **kwargs: Any,
) -> transformers.LogitsProcessorList:
    """Replaces the filters at the end of the list, unless beams or the caller need the scores of other tokens."""
    processors, config = get_processors(model, generation_config, *args, **kwargs), generation_config
    if not config.do_sample or config.output_scores or config.get_generation_mode() != "sample":
        return processors
    settings = {}
    for kind, name in reversed(_SETTINGS.items()):
        if not processors or type(last := processors[-1]) is not kind:
            continue
        if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", -math.inf) != -math.inf:
            break
        settings[name] = getattr(processors.pop(), name)
    processors.append(Sampler(settings))
    return processors
