"""The function behind `experts_implementation="jax_kernels"`."""

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import jax_kernels.torch as jkt
from jax_kernels.transformers import gating
from jax_kernels.transformers.linear import loaded

NAME = "jax_kernels"


def is_registered(module: nn.Module) -> bool:
    """Whether this is a module of experts that takes its function from one of transformers' registries."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def modules_in(model: nn.Module) -> list[nn.Module]:
    """A model's modules of experts that take their function from one of transformers' registries."""
    return list(filter(is_registered, model.modules()))


def is_served(module: nn.Module) -> bool:
    """Whether a module of experts is set to take our function."""
    return bool(module.config._experts_implementation == NAME)


def matrix_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _quantized(module: nn.Module) -> list[jkt.Quantized]:
    return [x for name in matrix_names(module) if isinstance(x := getattr(module, name), jkt.Quantized)]


def is_quantized(module: nn.Module) -> bool:
    """Whether `from_pretrained` has put a Quantized into the module."""
    return bool(_quantized(module))


def refusal(module: nn.Module) -> str | None:
    """Why our function cannot compute a module of experts, or None if it can."""
    if isinstance(module.down_proj, Tensor) and module.down_proj.dtype == torch.int8:
        return "its fp4 matrices are in another order than the kernels read. Our from_pretrained reorders them"
    return None


def _unfused_reason_of_matrices(module: nn.Module) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    quantized = _quantized(module)
    if any(x.order is not None for x in quantized):
        return "the matrices have GPTQ's order"
    if len(quantized) == 1 and module.is_transposed:  # `moe` transposes both matrices or neither.
        return "only one matrix is quantised"
    return None


def unfused_reason(module: nn.Module) -> str | None:
    """Why the module is computed by `ragged_dot`, and not by `moe`."""
    if reason := _unfused_reason_of_matrices(module):
        return reason
    return None if gating.function_of(module) else "no kernel can be compiled with its gating"


def _has_k_last(module: nn.Module, w: Tensor | jkt.Quantized) -> bool:
    return isinstance(w, jkt.Quantized) or not module.is_transposed


def _matrix(module: nn.Module, name: str) -> Tensor | jkt.Quantized:
    """The module's matrices of that name. Those in fp8 are read in place, with their scales."""
    values = getattr(module, name)
    if isinstance(values, jkt.Quantized):
        return loaded(values)
    if values.dtype != torch.float8_e4m3fn:
        return values
    scales, (rows, length) = getattr(module, f"{name}_scale_inv"), module.block_size or (None, None)
    n, count = values.shape[-2], scales.shape[-2]
    if rows is None or -(-n // rows) < count:  # The gate and up never share a scale.
        rows = n // count
    return jkt.Quantized.from_parts(values.detach(), scales.detach(), dtype=values.dtype, block=(rows, length))


def _operands(module: nn.Module, name: str) -> tuple[Tensor | jkt.Quantized, Tensor | None]:
    return _matrix(module, name), getattr(module, f"{name}_bias") if module.has_bias else None


def _by_ragged_dots(module: nn.Module, first: str, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Sorts the entries by expert, and leaves all but the two products to the module's own code."""
    count, k = module.down_proj.shape[0], experts.shape[-1]
    exists = (experts >= 0) & (experts < count)
    ids, order = torch.where(exists, experts, count).flatten().sort(stable=True)
    sizes = torch.searchsorted(ids, torch.arange(count + 1, dtype=ids.dtype, device=ids.device)).diff()

    def project(rows: Tensor, name: str) -> Tensor:
        w, bias = _operands(module, name)
        return jkt.ragged_dot(rows, w, group_sizes=sizes, bias=bias, transpose_rhs=_has_k_last(module, w))

    rows = project(hidden[order // k], first)
    rows = project(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, ids.clamp(max=count - 1))
    terms = rows[order.argsort()].unflatten(0, experts.shape) * weights[..., None].float()
    return torch.where(exists[..., None], terms, 0).sum(-2)


def experts_forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Computes a module of experts. The arguments have the names that transformers' own functions give them."""
    if reason := refusal(module):
        raise NotImplementedError(f"{NAME} does not compute this {type(module).__name__}: {reason}")
    routed, first = (hidden_states, top_k_index, top_k_weights), matrix_names(module)[0]
    function = None if _unfused_reason_of_matrices(module) else gating.function_of(module)
    if function is None:
        return _by_ragged_dots(module, first, *routed).to(hidden_states.dtype)
    (w_in, b_in), (w_out, b_out) = _operands(module, first), _operands(module, "down_proj")
    out = jkt.moe(
        *routed,
        w_in,
        w_out,
        activation="silu" if module.has_gate else function,
        gating=function if module.has_gate else None,
        layout=gating.layout_of(module),
        b_in=b_in,
        b_out=b_out,
        transpose_w=_has_k_last(module, w_out),
    )
    return out.to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
