"""`from_pretrained`, against stock models that hold the dequantised weights."""

import copy
import importlib
import json
import re
from pydoc_data import topics

import numpy as np
import pytest
import torch

import jax_kernels as jk
import jax_kernels.torch as jkt
from tests.support import checkpoints, hub, oracle, processes
from tests.torch.tensors import array, tensor

transformers, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")
ours = importlib.import_module("jax_kernels.transformers")
tiny_models = importlib.import_module("tests.support.tiny_models")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 12, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
    "gpt2": {},
}
TOKENS = tiny_models.TOKENS
MATRIX = re.compile(r"(proj|\.w[123])\.weight$")


def saved_plain(folder, family):
    model = tiny_models.language_model(family, SIZES | FAMILIES[family])
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(folder)
    return folder


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def saved_quantized(tmp_path, family, writer, is_quantized=MATRIX.search):
    """Gives the folder of a quantised model, and a stock model with the weights that it stands for."""
    state, stored = safetensors.load_file((plain := saved_plain(tmp_path / "plain", family)) / "model.safetensors"), {}
    for seed, (name, x) in enumerate(state.items()):
        if not is_quantized(name):
            stored[name] = array(x)
            continue
        is_stack = x.ndim == 3  # gpt-oss holds its matrices as [E, k, n].
        tensors, quantization, real = writer(tuple((x.mT if is_stack else x).shape), seed)
        stored |= {
            name + key.removeprefix("weight") if is_stack else name.removesuffix("weight") + key: x
            for key, x in tensors.items()
        }
        state[name] = tensor((real.mT if is_stack else real).astype(np.float32)).contiguous()
    safetensors.save_file(state, plain / "model.safetensors", {"format": "pt"})
    folder = checkpoints.write(tmp_path / "quantized", stored, files=2)
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text((plain / "generation_config.json").read_text())
    return folder, stock(plain)


def assert_same_logits(model, other, limit=1e-4):
    with torch.no_grad():
        assert oracle.error(array(model(TOKENS).logits), oracle.wide(array(other(TOKENS).logits))) < limit


def wide_matrices(model):
    return {
        re.sub(r".*layers\.\d+\.", "", name)
        for name, x in model.named_parameters()
        if x.ndim > 1 and "bias" not in name
    }


WRITERS = {
    "awq": lambda shape, seed: checkpoints.awq(shape, seed=seed),
    "gptq": lambda shape, seed: checkpoints.gptq(shape, sym=True, seed=seed),
    "gptq with desc_act": lambda shape, seed: checkpoints.gptq(shape, desc_act=True, seed=shape[1]),
    "fp8": lambda shape, seed: checkpoints.fp8(shape, (16, 16), seed=seed),
    "fp8 in blocks that a gate and its up would share": lambda shape, seed: checkpoints.fp8(shape, seed=seed),
    "fp8 with one scale": lambda shape, seed: checkpoints.fp8(shape, None, seed=seed),
    "fp4 in int8": checkpoints.fp4_in_int8,
}


@pytest.mark.parametrize(
    ("family", "writer"), [*(("qwen3_moe", name) for name in WRITERS), ("llama", "awq"), ("mixtral", "gptq")]
)
def test_a_quantised_checkpoint_computes_what_its_weights_stand_for(tmp_path, family, writer):
    folder, wanted = saved_quantized(tmp_path, family, WRITERS[writer])
    model = ours.from_pretrained(folder)
    assert type(model) is type(wanted) and model.name_or_path == str(folder)
    assert wide_matrices(model) <= {"model.embed_tokens.weight", "lm_head.weight", "mlp.gate.weight"}
    assert_same_logits(model, wanted)
    assert torch.equal(model.generate(TOKENS), wanted.generate(TOKENS))


def test_a_transposed_layer_that_cannot_be_replaced_gets_its_weight_dequantised(tmp_path, monkeypatch):
    folder, _ = saved_quantized(tmp_path, "gpt2", WRITERS["awq"], lambda name: name.endswith("attn.c_proj.weight"))
    wanted = ours.from_pretrained(folder)
    monkeypatch.setattr("jax_kernels.transformers.quantizer._can_hold", lambda model, name: False)
    model = ours.from_pretrained(folder)
    assert type(model.transformer.h[0].attn.c_proj) is not type(wanted.transformer.h[0].attn.c_proj)
    assert_same_logits(model, wanted)


def test_gpt_oss_in_mxfp4(tmp_path):
    folder, wanted = saved_quantized(tmp_path, "gpt_oss", checkpoints.mxfp4, lambda name: name.endswith("_proj"))
    model = ours.from_pretrained(folder)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, jkt.Quantized)
    assert_same_logits(model, wanted)


@pytest.mark.parametrize(
    ("family", "format_"),
    [
        ("qwen3_moe", "awq"),
        ("llama", "gptq with desc_act"),
        ("qwen3_moe", "fp8"),
        ("gpt_oss", "mxfp4"),
        ("mixtral", "nf4"),
    ],
)
def test_a_loaded_model_runs_and_trains_on_the_kernels(tmp_path, monkeypatch, device, family, format_):
    widths = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128, "initializer_range": 0.03}
    monkeypatch.setitem(FAMILIES, family, FAMILIES[family] | widths | {"num_hidden_layers": 1})
    writers = {"awq": checkpoints.awq, "fp8": checkpoints.fp8, "mxfp4": checkpoints.mxfp4}
    writers["gptq with desc_act"] = lambda shape, seed: checkpoints.gptq(shape, desc_act=True, seed=seed)
    if format_ in writers:
        is_quantized = re.compile("_proj$").search if family == "gpt_oss" else MATRIX.search
        folder, _ = saved_quantized(
            tmp_path, family, lambda shape, seed: writers[format_](shape, seed=seed), is_quantized
        )
    else:
        folder = saved_plain(tmp_path / "plain", family)
    options = {"quantize": None if format_ in writers else format_, "dtype": torch.bfloat16}
    model, on_cpu = ours.from_pretrained(folder, device_map=device, **options), ours.from_pretrained(folder, **options)
    tokens, mlp = TOKENS.to(device), model.model.layers[0].mlp
    explained = jkt.explain(mlp, torch.zeros(4, 7, 256, dtype=torch.bfloat16), target="h100")
    assert explained and not any(isinstance(decision.outcome, str) for decision in explained), explained

    def logits_and_gradient(model, tokens):
        x = model.get_input_embeddings()(tokens).detach().requires_grad_()
        logits = model(inputs_embeds=x).logits.float()
        return logits, *torch.autograd.grad(logits.logsumexp(2).sum(), x)

    # A token whose experts nearly tie may get others, so the median token is compared.
    for got, wanted in zip(logits_and_gradient(model, tokens), logits_and_gradient(on_cpu, TOKENS), strict=True):
        assert ((got.cpu() - wanted).norm(dim=2) / wanted.norm(dim=2)).median() < 0.05
    with torch.no_grad():
        model.save_pretrained(tmp_path / "saved")
        logits = model(tokens).logits
        for twin in (
            ours.from_pretrained(tmp_path / "saved", device_map=device),
            copy.deepcopy(model).cpu().to(device),
        ):
            assert torch.equal(twin(tokens).logits, logits)
    drawn = [model.generate(tokens, **cache) for cache in ({}, {"cache_implementation": "static"})]
    assert (drawn[0] == drawn[1])[:, 7:].float().mean() > 0.7


def test_a_model_that_transformers_saved_through_bitsandbytes(tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        saved_plain(tmp_path, "llama"), quantization_config=config
    )
    theirs.save_pretrained(tmp_path / "nf4")
    wanted = stock(tmp_path)
    for name, x in theirs.named_parameters():
        if hasattr(x, "quant_state"):
            wanted.get_parameter(name).data = functional.dequantize_4bit(x.data, x.quant_state).float().cpu()
    assert_same_logits(ours.from_pretrained(tmp_path / "nf4"), wanted)


def test_a_quantised_weight_that_the_model_multiplies_by_itself_is_widened(tmp_path):
    folder, wanted = saved_quantized(
        tmp_path, "qwen3_moe", WRITERS["fp8"], re.compile(r"(gate|head|tokens)\.weight").search
    )
    model = ours.from_pretrained(folder)
    assert_same_logits(model, wanted)
    ours.patch(model)
    output = model.train()(TOKENS, labels=TOKENS)
    assert output.logits is None and torch.isclose(output.loss, wanted(TOKENS, labels=TOKENS).loss, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "int8"), ("qwen3_moe", "int4"), ("gpt_oss", torch.float8_e4m3fn), ("gpt2", "nf4")]
)
def test_a_plain_model_is_quantised_as_it_loads(tmp_path, family, dtype):
    model, wanted = ours.from_pretrained(saved_plain(tmp_path, family), dtype), stock(tmp_path)
    assert all(re.search(r"embed|wte|wpe|lm_head|gate\.|router", name) for name in wide_matrices(model))
    for name, module in model.named_modules():
        if isinstance(module, jkt.Quantized):
            parameter, real = wanted.get_parameter(name.replace("quantized", "weight")), module.dequantize()
            real = real.mT if family == "gpt2" or (family == "gpt_oss" and real.ndim == 3) else real
            assert 0 < oracle.error(array(real), array(parameter)) < 0.15
            parameter.data = real
    assert_same_logits(model, wanted)


@pytest.fixture
def model(tmp_path):
    return ours.from_pretrained(saved_plain(tmp_path / "plain", "qwen3_moe"), "int4")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_loads_again_and_in_jax(tmp_path, family):
    model = ours.from_pretrained(saved_plain(tmp_path / "plain", family), "int4")
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    config = json.loads((tmp_path / "saved/config.json").read_text())
    assert config["quantization_config"] == {"quant_method": "jax_kernels", "version": 1}
    assert_same_logits(ours.from_pretrained(tmp_path / "saved"), model, 1e-9)
    loaded = jk.load_checkpoint(tmp_path / "saved")
    for name, module in model.named_modules():
        if isinstance(module, jkt.Quantized):
            np.testing.assert_array_equal(loaded[name.replace("quantized", "weight")].dequantize(), module.dequantize())


def test_a_model_that_was_saved_in_version_1_loads():
    model = ours.from_pretrained(folder := processes.ROOT / "tests/stored/model-1")
    np.testing.assert_allclose(array(model(TOKENS[:1] % 16).logits), np.load(folder / "logits.npy"), atol=1e-5)


def test_a_later_version_and_transformers_own_loader_are_refused(tmp_path, model):
    model.save_pretrained(folder := tmp_path / "saved")
    with pytest.raises(ValueError, match=r"load it with jax_kernels\.transformers\.from_pretrained"):
        stock(folder)
    with pytest.raises(ValueError, match="quantize is for a plain model"):
        ours.from_pretrained(folder, "int8")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="saved in version 2"):
        ours.from_pretrained(folder)


def test_transformers_refuses_a_saved_model_where_it_does_not_know_the_format(tmp_path, model, monkeypatch):
    model.save_pretrained(folder := tmp_path / "saved")
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING, "jax_kernels")
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "jax_kernels")
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        stock(folder)


def test_bad_input_is_refused_by_name(tmp_path):
    folder, _ = saved_quantized(tmp_path, "llama", WRITERS["awq"])
    with pytest.raises(
        ValueError, match=r"cannot load model\.layers\.0\.mlp\.down_proj\.weight: .*\(64, 32\), got \(64, 64\)"
    ):
        ours.from_pretrained(folder, intermediate_size=32)
    with pytest.raises(ValueError, match=r"lacks model\.layers\.2\."):
        ours.from_pretrained(folder, num_hidden_layers=3)
    with pytest.raises(ValueError, match="quantize must be None or one of"):
        ours.from_pretrained(folder, "int3")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('"group_size": 32', '"group_size": 16')
    )
    with pytest.raises(ValueError, match=r"cannot load .*qzeros must have shape"):
        ours.from_pretrained(folder)


def test_a_copy_a_move_autocast_and_a_compiled_model(model):
    twin = copy.deepcopy(model).to("cpu")
    assert_same_logits(twin, model, 1e-9)
    twin.model.layers[0].self_attn.v_proj.quantized.scales.mul_(2)
    with pytest.raises(AssertionError):
        assert_same_logits(twin, model)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(TOKENS).logits.dtype == torch.bfloat16
    wanted = model.generate(TOKENS)
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    assert torch.equal(model.generate(TOKENS, cache_implementation="static"), wanted)


def test_a_layers_weight_can_be_read_but_not_changed(model):
    layer = model.model.layers[0].self_attn.q_proj
    assert (layer.weight.shape, layer.weight.dtype) == ((64, 64), torch.float32)
    assert torch.equal(torch.cat([layer.weight]), layer.quantized.dequantize())
    for change in (lambda w: w.data.add_(1), lambda w: setattr(w, "data", w + 1)):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            change(layer.weight)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading(tmp_path, model, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), "cpu", offload_buffers=offload_buffers)
    assert offloaded.model.layers[0].mlp.experts.down_proj.values.is_meta == offload_buffers
    assert_same_logits(offloaded, model, 1e-9)
    model.save_pretrained(tmp_path / "saved")
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    folder, quantize = ("saved", None) if offload_buffers else ("plain", "int4")
    assert_same_logits(ours.from_pretrained(tmp_path / folder, quantize, **options), model, 1e-9)


def test_lora_trains_as_over_the_dequantised_model(tmp_path):
    peft, logs = pytest.importorskip("peft"), []
    folder, wanted = saved_quantized(tmp_path, "qwen3_moe", WRITERS["awq"])
    ours.patch(model := ours.from_pretrained(folder))
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    for base in (wanted, model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        options = {"per_device_train_batch_size": 2, "max_steps": 2, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(
            tmp_path, logging_steps=1, save_strategy="no", use_cpu=True, **options
        )
        adapted = peft.get_peft_model(base, config)
        trainer = transformers.Trainer(adapted, arguments, train_dataset=rows)
        trainer.train()
        logs.append([step[name] for step in trainer.state.log_history[:2] for name in ("loss", "grad_norm")])
    assert logs[1] == pytest.approx(logs[0], rel=1e-3)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_same_logits(
        peft.PeftModel.from_pretrained(ours.from_pretrained(folder), tmp_path / "adapter"), adapted.eval()
    )
    with pytest.raises(RuntimeError, match="cannot be changed"):
        adapted.merge_and_unload()


def test_int8_keeps_the_perplexity_of_a_real_model():
    folder = hub.folder_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = " ".join(topics.topics["compound"].split())[:2500]  # from the Python language reference
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        losses = [
            ours.from_pretrained(folder, dtype, dtype=torch.float32)(tokens, labels=tokens).loss
            for dtype in (None, "int8")
        ]
    assert 0 < abs((losses[1] - losses[0]).exp() - 1) < 0.02
