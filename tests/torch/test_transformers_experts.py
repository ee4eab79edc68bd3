"""experts_implementation="jax_kernels", against the eager experts of every family in transformers' registry."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from tests.support import oracle
from tests.support.quantized import FP8, parts
from tests.torch.tensors import array, tensor

transformers = pytest.importorskip("transformers")
importlib.import_module("jax_kernels.transformers")
finegrained_fp8, moe = (importlib.import_module(f"transformers.integrations.{x}") for x in ("finegrained_fp8", "moe"))

FAMILIES = {
    name: file.parent.name
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation[^@]*?^class (\w+)", file.read_text("utf-8"), re.M)
}
EXPERTS, WIDTH = 6, 32


def _small_configs(family):
    """Each config class of a family, with small sizes, and with limits wherever its experts could have them."""
    module = importlib.import_module(f"transformers.models.{family}.configuration_{family}")
    for kind in vars(module).values():
        if not (inspect.isclass(kind) and kind.__module__ == module.__name__ and hasattr(kind, "model_type")):
            continue
        config = kind()
        for name, value in list(vars(config).items()):
            if re.fullmatch(r"(num|n|moe_num)_(local_|routed_)?experts", name):
                setattr(config, name, EXPERTS)
            elif re.fullmatch(r"\w*(hidden_(size|dim)|intermediate_size|latent_size|d_model)", name):
                setattr(config, name, [WIDTH] * len(value) if isinstance(value, list | tuple) else WIDTH)
        yield config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def built(name):
    kind = getattr(importlib.import_module("transformers.models.{0}.modeling_{0}".format(FAMILIES[name])), name)
    further = {"layer_idx": 0, "intermediate_size": WIDTH}
    further = {key: value for key, value in further.items() if key in inspect.signature(kind.__init__).parameters}
    errors = []
    for config in _small_configs(FAMILIES[name]):
        try:
            module = kind(config, **further)
        except (AttributeError, TypeError) as error:  # This config is that of another part of the model.
            errors.append(error)
            continue
        if getattr(module, "limit", 0) is None:
            module.limit = 3.0
        torch.manual_seed(0)
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=1.5)  # The pre-activations then reach every clamp.
        return module
    raise ExceptionGroup(f"no config builds {name}", errors)


def routed(tokens=9, dtype=torch.float32, device="cpu"):
    torch.manual_seed(1)
    inputs = torch.randn(tokens, WIDTH), torch.rand(tokens, EXPERTS).topk(2).indices, torch.rand(tokens, 2)
    return [x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device) for x in inputs]


def results(module, implementation, inputs, forward=None):
    module.config._experts_implementation = implementation
    out = (module if forward is None else forward)(*inputs)
    cotangent = torch.linspace(-1, 1, out.numel(), device=out.device).view_as(out).to(out.dtype)
    return out, *torch.autograd.grad(out, [x for x in (*inputs, *module.parameters()) if x.requires_grad], cotangent)


def assert_alike(got, wanted, limit):
    assert max(oracle.error(array(a), array(b)) for a, b in zip(got, wanted, strict=True)) < limit


def test_the_registry_has_many_families():
    assert len(FAMILIES) > 50


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_its_own_results_and_gradients(name):
    from jax_kernels.transformers.experts import unfused_reason

    module, inputs = built(name), routed()
    assert_alike(results(module, "jax_kernels", inputs), results(module, "eager", inputs), 1e-4)
    assert bool(unfused_reason(module)) == getattr(module, "has_post_expert_norm", False)


def _loss_and_gradients(model, tokens):
    """A model that has no head gives its hidden states in place of a loss."""
    labels = {"labels": tokens} if model.get_output_embeddings() is not None else {}
    torch.manual_seed(0)
    out = model(input_ids=tokens, use_cache=False, **labels)[0]
    matrices = [x for name, x in model.named_parameters() if name.endswith("experts.down_proj")]
    return out.reshape(1, -1), *torch.autograd.grad(out.sin().sum(), matrices, materialize_grads=True)


@pytest.mark.parametrize("part", range(4))
def test_a_patched_model_of_every_family_trains_as_the_stock_one(part):
    """A new release of transformers may bring a few families whose configs need settings that this does not know."""
    from jax_kernels.transformers import experts, patch
    from tests.support import tiny_models

    tokens, unbuilt = torch.arange(2, 16).view(2, 7), {}
    for family in sorted(set(FAMILIES.values()))[part::4]:
        try:
            stock = tiny_models.built(family).train()
            for module in experts.modules_in(stock):  # The pre-activations then reach every clamp.
                torch.nn.init.normal_(getattr(module, experts.matrix_names(module)[0]), std=1.5)
            wanted = _loss_and_gradients(stock, tokens)
        except Exception as error:
            unbuilt[family] = error
            continue
        patched = copy.deepcopy(stock)
        assert "experts" in patch(patched).changed, family
        got = _loss_and_gradients(patched, tokens)
        assert max(oracle.error(array(a), array(b)) for a, b in zip(got, wanted, strict=True)) < 2e-3, family
    assert len(unbuilt) < 3, unbuilt


@pytest.mark.parametrize("name", ["Qwen3MoeExperts", "GptOssExperts", "NemotronHExperts"])
def test_in_bfloat16_and_in_a_compiled_program(device, name):
    module, inputs = built(name).to(device, torch.bfloat16), routed(dtype=torch.bfloat16, device=device)
    wide = [x.detach().float().requires_grad_() if x.is_floating_point() else x for x in inputs]
    wanted = results(copy.deepcopy(module).float(), "eager", wide)
    for forward in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert_alike(results(module, "jax_kernels", inputs, forward)[:1], wanted[:1], 0.02)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_limit_that_changes_is_followed(is_compiled):
    module, inputs = built("GptOssExperts"), routed()
    forward = torch.compile(module, fullgraph=True, backend="aot_eager") if is_compiled else module
    for module.limit in (7.0, 2.0, 3.0):
        assert_alike(results(module, "jax_kernels", inputs, forward), results(module, "eager", inputs), 1e-4)


def test_a_gating_that_mixes_entries_takes_ragged_dot_and_absent_experts_add_nothing():
    module, (x, experts, weights) = built("Qwen3MoeExperts"), routed()
    module._apply_gate = lambda gate_up: gate_up[:, :WIDTH].softmax(-1) * gate_up[:, WIDTH:]
    wanted = results(module, "batched_mm", (x, experts, weights * (experts != 2)))[:2]
    inputs = x, experts.where(experts != 2, EXPERTS), weights
    for forward in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert_alike(results(module, "jax_kernels", inputs, forward)[:2], wanted, 1e-4)


@pytest.mark.parametrize("block", [(16, 16), (128, 128), None], ids=str)
def test_fp8_experts(block):
    wide = built("Qwen3MoeExperts")
    wrap = moe.use_experts_implementation(experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    narrow = wrap(type("FP8Experts", (finegrained_fp8.FP8Experts,), {}))(wide.config, block_size=block)
    for name in ("gate_up_proj", "down_proj"):
        shape, counts = getattr(wide, name).shape, getattr(narrow, f"{name}_scale_inv").shape
        given = parts(shape, FP8, (shape[1] // counts[1], shape[2] // counts[2]))
        getattr(narrow, name).data, getattr(narrow, f"{name}_scale_inv").data = map(tensor, given[:2])
        getattr(wide, name).data = torch.tensor(given.real).float()
    inputs = routed()
    assert_alike(results(narrow.requires_grad_(False), "jax_kernels", inputs), results(wide, "eager", inputs)[:3], 1e-4)
