"""The quantizer through which transformers' own loader puts Quantized weights into a model."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.utils.quantization_config import QuantizationConfigMixin

import jax_kernels.torch as jkt
from jax_kernels.checkpoints.saved import METHOD, VERSION, weight_of
from jax_kernels.transformers import experts
from jax_kernels.transformers.linear import QuantizedLinear
from jax_kernels.transformers.sources import Sources

# For each dtype that a plain weight can be quantised to, its usual block.
BLOCKS = {"float8_e4m3fn": (1, None), "int8": (1, None), "int4": (1, 128), "float4_e2m1fn": (1, 32), "nf4": (1, 64)}
# A router's small error would send tokens to other experts.
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


@dataclasses.dataclass
class Job:
    """One load. It quantises plain weights to `dtype`, or else it has `sources` that are quantised already."""

    dtype: str | None
    sources: Sources | None
    error: Exception | None = None  # the first, which transformers would only log

    def __deepcopy__(self, memo: object) -> "Job":
        """Gives the same job, so that an error still reaches it after transformers has copied the config."""
        return self


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """The model's `quantization_config`. It carries the job to the quantizer, and is saved without it."""

    def __init__(self, job: Job | None = None, version: int = VERSION, **ignored: object) -> None:
        self.quant_method, self.version, self.job = METHOD, version, job

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "version": self.version}


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _is_transposed(module: nn.Module) -> bool:
    """Whether a module's matrices are [..., k, n]."""
    return isinstance(module, Conv1D) or (experts.is_registered(module) and module.is_transposed)


def _can_hold(model: PreTrainedModel, name: str) -> bool:
    """Whether a parameter can be a Quantized. It cannot where other code than ours multiplies by it."""
    (module, attribute), tied = _owner(model, name), model.all_tied_weights_keys
    if experts.is_registered(module):
        return attribute in experts.matrix_names(module)
    return type(module) in (nn.Linear, Conv1D) and attribute == "weight" and name not in (*tied, *tied.values())


def _plain_targets(model: PreTrainedModel) -> set[str]:
    """The matrices of a plain model that are quantised: all but the head, the routers and those kept in float32."""
    kept = [*get_keys_to_not_convert(model), *model._keep_in_fp32_modules, *model._keep_in_fp32_modules_strict]
    is_kept = re.compile("|".join(rf"(^|\.){pattern}(\.|$)" for pattern in kept)).search
    names = (name for name, _ in model.named_parameters())
    return {name for name in names if _can_hold(model, name) and not (is_kept(name) or _ROUTER.search(name))}


def _targets_of(model: PreTrainedModel, sources: Collection[str]) -> set[str]:
    """The names that transformers gives to some of a checkpoint's weights."""
    mapping, own = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = ([x for x in mapping if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter))
    return {
        *sources,
        *(rename_source_key(name, renamings, converters, model.base_model_prefix, own)[0] for name in sources),
    }


class _Install(ConversionOps):
    """The last step for a tensor that becomes a Quantized. It puts that into the model, and so hands nothing on."""

    def __init__(self, job: Job, device_map: Mapping[str, Any] | None) -> None:
        self.job, self.device_map = job, device_map or {"": "cpu"}

    def _from_sources(self, sources: Sources, numbers: Tensor, name: str, is_transposed: bool) -> jkt.Quantized:
        if numbers.is_floating_point():
            raise ValueError("it is made of several weights, of which only some are quantised")
        if 1 not in numbers.shape[-2:]:
            raise ValueError("transformers joins it from several weights along k, which their blocks do not allow")
        was_transposed = numbers.shape[-1] != 1
        weight = sources.weight(numbers.squeeze(-2 if was_transposed else -1), get_device(self.device_map, name, True))
        is_square_stack = weight.ndim > 2 and weight.shape[-1] == weight.shape[-2]
        if is_square_stack and was_transposed != is_transposed and sources.method not in ("mxfp4", METHOD):
            raise ValueError("its matrices are square, and the model does not say which of their axes is k")
        return weight

    def _install(self, model: PreTrainedModel, name: str, x: Tensor) -> Tensor | None:
        """Puts a weight into the model as a Quantized. If the model cannot hold one, it gives a plain tensor."""
        (module, attribute), sources, dtype = _owner(model, name), self.job.sources, self.job.dtype
        like, is_transposed = getattr(module, attribute), _is_transposed(module)
        if sources:
            weight = self._from_sources(sources, x, name, is_transposed)
        elif dtype and _can_hold(model, name):
            weight = jkt.quantize(x.mT if is_transposed else x, dtype, block=BLOCKS[dtype])
        else:
            return x
        if tuple(weight.shape) != (shape := tuple((like.mT if is_transposed else like).shape)):
            raise ValueError(f"by the model's config it must have shape {shape}, got {tuple(weight.shape)}")
        if not _can_hold(model, name):
            plain = weight.dequantize().to(like.dtype)
            return plain.mT.contiguous() if is_transposed else plain
        if experts.is_registered(module):
            delattr(module, attribute)
            weight._is_hf_initialized = True
            setattr(module, attribute, weight)
        else:
            model.set_submodule(name.rpartition(".")[0], QuantizedLinear(weight, module.bias, like.dtype))
        return None

    def convert(
        self, tensors: Mapping[str, Any], *, model: PreTrainedModel, missing_keys: set[str], **_: object
    ) -> dict[str, Tensor]:
        plain = {}
        for name, x in tensors.items():
            try:
                if (left := self._install(model, name, x[0] if isinstance(x, list) else x)) is not None:
                    plain[name] = left
            except (TypeError, ValueError) as error:
                self.job.error = self.job.error or ValueError(f"cannot load {name}: {error}")
            missing_keys.discard(name)
        if self.job.sources:
            self.job.sources.release()
        return plain


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Installs the Quantized weights. To transformers it quantises on the fly, even from a quantised checkpoint."""

    is_trainable = is_compileable = True

    def validate_environment(self, *args: object, **kwargs: object) -> None:
        if self.quantization_config.job is None:
            raise ValueError(
                "this model holds Quantized weights, so load it with jax_kernels.transformers.from_pretrained"
            )

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        job = self.job = self.quantization_config.job
        self.device_map = kwargs["device_map"]
        self.targets = _targets_of(model, job.sources.quantized) if job.sources else _plain_targets(model)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: object) -> bool:
        return param_name in self.targets

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        """A device map is planned as if every quantised entry took a byte."""
        return 1 if param_name in self.targets else param.element_size()

    def get_quantize_ops(self) -> _Install:
        return _Install(self.job, self.device_map)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: object) -> None:
        model._weight_conversions = []  # `save_pretrained` would otherwise try to cut the leaves apart again.
        self.job = self.quantization_config.job = None

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Adds the placeholders that checkpoints/saved.py describes."""
        owners = (name for name, module in model.named_modules() if isinstance(module, jkt.Quantized))
        return model.state_dict() | {weight_of(owner): torch.zeros(1) for owner in owners}, {}

    def is_serializable(self) -> bool:
        return True
