"""Reads a tuning result of any format as one of the current format. The files themselves are left as they are."""

from collections.abc import Mapping
from typing import Any

FORMAT = 2

# Format 2 has other names for some of our kernels, and for some of their fields. A user's own kernel keeps its names.
# These tables are keyed by the names of format 1.
_RENAMED_KERNELS = {
    "gemm_gated_saving": "gemm_gated_forward",
    "gemm_gate_gradients": "gemm_gate_backward",
    "loss_masses": "loss_exp_logits",
    "moe_gates": "moe_gate_backward",
    "moe_matrices": "moe_weight_gradient",
}
_EXPERT_GEMMS = ("moe_up", "moe_down", "moe_gates", "moe_matrices")
_GEMMS = (
    *("gemm", "gemm_accumulating", "gemm_gated_saving", "gemm_gate_gradients", "gemm_quantized", "gemm_ragged"),
    *("gemm_rescore", "gemm_sum", "gemm_summaries", "loss_masses", *_EXPERT_GEMMS),
)
_RENAMED_OPTIONS = {kernel: {"each": "experts_per_token", "saves": "saves_pre_activations"} for kernel in _EXPERT_GEMMS}
_RENAMED_CONFIG_FIELDS = {kernel: {"band": "raster_group"} for kernel in _GEMMS}


def _renamed(fields: Mapping[str, object], names: Mapping[str, str]) -> dict[str, object]:
    return {names.get(name, name): value for name, value in dict(fields).items()}


def _from_format_1(result: dict[str, Any]) -> dict[str, Any]:
    kernel = result["kernel"]
    return result | {
        "format": 2,
        "kernel": _RENAMED_KERNELS.get(kernel, kernel),
        "options": _renamed(result["options"], _RENAMED_OPTIONS.get(kernel, {})),
        "config": result["config"] and _renamed(result["config"], _RENAMED_CONFIG_FIELDS.get(kernel, {})),
    }


def upgraded(result: dict[str, Any]) -> dict[str, Any]:
    """Converts a stored result to the current format.

    Raises ValueError for a later format, and KeyError or TypeError for a result that is damaged.
    """
    if result["format"] == 1:
        result = _from_format_1(result)
    if result["format"] != FORMAT:
        raise ValueError(f"it has format {result['format']}, and this release reads formats 1 to {FORMAT}")
    return result
