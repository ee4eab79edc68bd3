"""`from_pretrained`."""

import os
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


def _without_quantization(config: PreTrainedConfig) -> None:
    for section in (config, config.get_text_config(decoder=True)):
        vars(section).pop("quantization_config", None)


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
    modules = [module for module in model.modules() if experts.is_registered(module)]
    if modules:
        model.set_experts_implementation(experts.NAME)
    for module in modules:
        if experts.is_quantized(module) and module.config._experts_implementation != experts.NAME:
            raise ValueError(
                f"{type(model).__name__} does not let its experts_implementation be set, as Quantized experts need"
            )
    return model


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
    if (dtype := quantize and dtype_name(quantize).removesuffix("_x2")) not in (None, *quantizer.BLOCKS):
        raise ValueError(f"quantize must be None or one of {', '.join(quantizer.BLOCKS)}, got {quantize!r}")
    for keyword in ("config", "quantization_config", "state_dict", "subfolder", "output_loading_info"):
        if keyword in keywords:
            raise TypeError(f"from_pretrained takes no {keyword}")
    download, revision = (
        {key: keywords.pop(key) for key in _DOWNLOAD_KEYWORDS if key in keywords},
        keywords.pop("revision", None),
    )
    folder, wanted = local_folder(folder_or_hub_name, revision, **download), keywords.pop("dtype", "auto")
    checkpoint = Checkpoint.open(folder)
    config, keywords = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **keywords)
    keywords.pop("name_or_path", None)
    if not checkpoint.quantization:
        model = _load(str(folder), config, quantizer.Job(dtype, None) if dtype else None, dtype=wanted, **keywords)
    elif dtype:
        raise ValueError(
            f"quantize is for a plain model, and this one is in {checkpoint.quantization.get('quant_method')}"
        )
    else:
        _without_quantization(config)
        job, wanted = (
            quantizer.Job(None, sources := Sources(checkpoint)),
            (config.dtype or torch.bfloat16) if wanted == "auto" else wanted,
        )
        if (folder / "generation_config.json").exists():
            keywords.setdefault("generation_config", transformers.GenerationConfig.from_pretrained(folder))
        model = _load(None, config, job, state_dict=sources.state_dict(), dtype=wanted, **keywords)
    model.name_or_path = model.config.name_or_path = os.fspath(folder_or_hub_name)
    return model
