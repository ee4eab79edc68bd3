"""The manual's function for transformers' experts is right for each family, or refuses it."""

import copy
import importlib
import re

import pytest
import torch

from tests.support import processes

transformers = pytest.importorskip("transformers")
RECIPE = re.search(r"```python\n(import torch\n.*?)```", (processes.ROOT / "docs/experts.md").read_text(), re.S)[1]


@pytest.fixture(scope="module")
def recipe():
    exec(RECIPE, names := {})
    return names


def experts_of(family, name):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(transformers, name.removesuffix("Experts") + "Config")()
    for key in ("hidden_size", "intermediate_size", "moe_intermediate_size"):
        setattr(config, key, 32)
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        setattr(config, key, 4)
    experts = getattr(module, name)(config)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(parameter.numel()))
    return experts


def computed(experts, implementation):
    experts.config._experts_implementation = implementation
    hidden = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    return experts(hidden, torch.arange(12).reshape(6, 2) % 4, torch.full((6, 2), 0.5))


@pytest.mark.parametrize(("family", "name"), [("mixtral", "MixtralExperts"), ("gemma4", "Gemma4TextExperts")])
def test_it_computes_these_families(recipe, family, name):
    experts = experts_of(family, name)
    torch.testing.assert_close(computed(experts, "jkt.moe"), computed(experts, "eager"), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "name"),
    [("deepseek_v4", "DeepseekV4Experts"), ("gpt_oss", "GptOssExperts"), ("nemotron_h", "NemotronHExperts")],
)
def test_it_refuses_these(recipe, family, name):
    with pytest.raises(NotImplementedError, match=name):
        computed(experts_of(family, name), "jkt.moe")


def test_a_deep_copy_has_its_own_experts(recipe):
    twin = copy.deepcopy(recipe["block"])
    twin.experts.down_proj.data.zero_()
    assert not twin(recipe["hidden"]).any()
    assert recipe["block"](recipe["hidden"]).any()


def test_its_assert_fails_if_the_experts_give_nothing():
    with pytest.raises(AssertionError):
        exec(RECIPE.replace("return jkt.moe(", "return 0 * jkt.moe(").replace('"jkt.moe"', '"zeroed"'), {})
