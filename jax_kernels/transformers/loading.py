"""`from_pretrained`, which loads a transformers model with Quantized weights through transformers' own loader."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from jax_kernels.checkpoints.folder import Checkpoint, local_folder
from jax_kernels.runtime.tunable import dtype_name
from jax_kernels.transformers import experts, quantizer
from jax_kernels.transformers.sources import Sources

_DOWNLOAD_KEYWORDS = ("token", "cache_dir", "local_files_only", "force_download")


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    name = next(iter(config.architectures or ()), "")
    if not (isinstance(found := getattr(transformers, name, None), type) and issubclass(found, PreTrainedModel)):
        raise ValueError(f"the config's architectures must name one of transformers' own models, got {name!r:.60}")
    return found


def _load(name: str | None, config: PreTrainedConfig, job: quantizer.Job | None, **keywords: Any) -> PreTrainedModel:
    settings = {"quantization_config": quantizer.Config(job)} if job else {}
    try:
        model, report = _model_class(config).from_pretrained(
            name, config=config, output_loading_info=True, **settings, **keywords
        )
    finally:
        if job and job.error:
            raise job.error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {missing[0]}, and {len(missing) - 1} more of the model's tensors")
    if modules := experts.modules_in(model):
        model.set_experts_implementation(experts.NAME)
    for module in modules:
        if experts.is_quantized(module) and not experts.is_served(module):
            raise ValueError(
                f"{type(model).__name__} does not let its experts_implementation be set, as Quantized experts need"
            )
    return model


def _load_quantized(
    folder: Path, checkpoint: Checkpoint, config: PreTrainedConfig, dtype: torch.dtype | str, /, **keywords: Any
) -> PreTrainedModel:
    """Loads a quantised checkpoint as a `state_dict`, so that transformers' own quantizer for it is not used."""
    for section in (config, config.get_text_config(decoder=True)):
        vars(section).pop("quantization_config", None)
    if dtype == "auto":
        dtype = config.dtype or torch.bfloat16
    if (folder / "generation_config.json").exists():
        keywords.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))
    sources = Sources(checkpoint)
    return _load(None, config, quantizer.Job(None, sources), state_dict=sources.state_dict(), dtype=dtype, **keywords)


def from_pretrained(
    folder_or_hub_name: str | os.PathLike[str], quantize: torch.dtype | str | None = None, **keywords: Any
) -> PreTrainedModel:
    """Loads a transformers model whose quantised layers and experts run on the kernels.

    Args:
      folder_or_hub_name: a folder, or the name of a repository on the Hub. It holds a plain model, or a quantised one
        in any format that `load_checkpoint` reads.
      quantize: int8, float8_e4m3fn, int4, float4_e2m1fn or nf4, to which a plain model's weights are rounded as they
        are loaded.
      keywords: those of transformers' `from_pretrained`, such as `dtype`, `device_map` and `revision`.

    Returns:
      A model of the class that the config names.
    """
    quantized_dtype = None if quantize is None else dtype_name(quantize).removesuffix("_x2")
    if quantized_dtype not in (None, *quantizer.BLOCKS):
        raise ValueError(f"quantize must be None or one of {', '.join(quantizer.BLOCKS)}, got {quantize!r}")
    for keyword in ("config", "quantization_config", "state_dict", "subfolder", "output_loading_info"):
        if keyword in keywords:
            raise TypeError(f"from_pretrained takes no {keyword}")
    download = {key: keywords.pop(key) for key in _DOWNLOAD_KEYWORDS if key in keywords}
    folder = local_folder(folder_or_hub_name, keywords.pop("revision", None), **download)
    checkpoint, dtype = Checkpoint.open(folder), keywords.pop("dtype", "auto")
    config, keywords = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **keywords)
    keywords.pop("name_or_path", None)
    if not checkpoint.quantization:
        job = quantizer.Job(quantized_dtype, None) if quantized_dtype else None
        model = _load(str(folder), config, job, dtype=dtype, **keywords)
    elif quantized_dtype:
        method = checkpoint.quantization.get("quant_method")
        raise ValueError(f"quantize is for a plain model, and this one is in {method}")
    else:
        model = _load_quantized(folder, checkpoint, config, dtype, **keywords)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_hub_name)
    return model
