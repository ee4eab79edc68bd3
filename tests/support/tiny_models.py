"""Builds small models of transformers' families, with random weights."""

import importlib
import inspect
import re

import torch
import transformers

LAYERS, EXPERTS, VOCABULARY = 4, 8, 96
TOKENS = torch.randint(2, VOCABULARY, (4, 7), generator=torch.Generator().manual_seed(0))
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
# The first pattern that matches a setting's name gives its size.
_SIZES = {
    r"(num|n|moe_num|expert_num)_(local_|routed_)?experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"num_(hidden_)?layers": LAYERS,
    r"\w*vocab_size\w*": VOCABULARY,
    r"(pad|bos|eos)_token_id": 0,
    r"\w*(hidden_(size|dim)|intermediate_size|latent_size|d_model|lora_rank|embed_dim)\w*": 32,
    r"\w*num_(attention_|key_value_|kv_|key_|value_)?heads|\w*n_heads": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
}
_ROUTING = {"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 32}
_OWN_KEYS_AND_VALUES = {"kv_source_layers": list(range(LAYERS))}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 2}
# What some families need beyond those, since their defaults are incomplete or tie several sizes together.
SETTINGS = {
    "bailing_hybrid": {"n_routed_experts": EXPERTS, "num_local_experts": EXPERTS, "n_group": 1, "topk_group": 1},
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * LAYERS, "num_experts_per_tok": 2, "num_key_value_heads": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": _ROUTING,
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"use_sliding_window": False},
    "ernie4_5_vl_moe": {"hidden_size": 256},
    "gemma4": _ROUTING | {"enable_moe_block": True},
    "glm4v_moe": {"hidden_size": 256},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": _OWN_KEYS_AND_VALUES | {"index_layers": [LAYERS - 1], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral_large4": _OWN_KEYS_AND_VALUES,
    "nemotron_h": {"n_groups": 1},
    "qwen4_exp": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "step3p7": {"sliding_window": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(kind):
    """The keywords that make a config small. One with an entry for each layer keeps those of the first layers."""
    defaults, settings = kind().to_dict(), {}
    layers = defaults.get("num_hidden_layers")
    for name, value in defaults.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, list | tuple) and len(value) == layers:
            settings[name] = [*value[: LAYERS - 1], value[-1]] if size is None else [size] * LAYERS
        elif size is not None and isinstance(value, list | tuple):
            settings[name] = [size] * len(value)
        elif size is not None and type(value) is int:
            settings[name] = size
    return settings


def _candidates(family):
    """The family's models that take text alone, with the language models first."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    kinds = [x for x in vars(module).values() if inspect.isclass(x) and x.__module__ == module.__name__]
    kinds = [
        x for x in kinds if issubclass(x, transformers.PreTrainedModel) and not x.__name__.endswith("PreTrainedModel")
    ]
    kinds = [
        x for x in kinds if "input_ids" in inspect.signature(x.forward).parameters and not x.config_class.sub_configs
    ]
    return sorted(kinds, key=lambda kind: not kind.__name__.endswith("ForCausalLM"))


def language_model(family, settings, **options):
    """A causal language model for TOKENS, with some settings of its config. `options` are those of `from_config`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **_HEADS | _TOKEN_IDS | settings)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def built(family):
    """A model of any family, from its default config with all sizes shrunk."""
    torch.manual_seed(0)
    kind, settings = _candidates(family)[0], SETTINGS.get(family, {})
    config = kind.config_class(**_shrunk(kind.config_class) | settings, experts_implementation="eager")
    with torch.device("meta"):
        assert sum(x.numel() for x in kind(config).parameters()) < 2e7, "it is not small"
    return kind(config).eval()
