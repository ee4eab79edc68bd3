"""`patch`, against the stock model."""

import copy
import importlib
import inspect

import pytest
import torch

from tests.support import oracle
from tests.torch.tensors import array

transformers = pytest.importorskip("transformers")
patch = importlib.import_module("jax_kernels.transformers").patch
tiny_models = importlib.import_module("tests.support.tiny_models")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "initializer_range": 0.5}
MOE = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
FUSED = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": MOE | {"output_router_logits": True},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 16},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 5.0},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}
TOKENS = tiny_models.TOKENS
BATCH = {"input_ids": TOKENS, "labels": TOKENS.where(TOKENS % 3 > 0, -100)}


def stock_and_patched(family="llama", **options):
    stock = tiny_models.language_model(family, SIZES | FUSED.get(family, {}), experts_implementation="eager").train()
    return stock, (patched := copy.deepcopy(stock)), patch(patched, **options)


def assert_same_step(stock, patched, limit=1e-4, **further):
    """Compares the losses and the gradients, and gives the patched model's output."""
    outputs = [model(**BATCH, **further) for model in (patched, stock)]
    got, wanted = (
        [output[0], *torch.autograd.grad(output[0], [x for x in model.parameters() if x.requires_grad])]
        for output, model in zip(outputs, (patched, stock), strict=True)
    )
    assert (
        max(oracle.error(array(a).reshape(1, -1), array(b).reshape(1, -1)) for a, b in zip(got, wanted, strict=True))
        < limit
    )
    return outputs[0]


@pytest.mark.parametrize("family", FUSED)
def test_the_loss_is_fused_only_in_training_and_is_the_models_own(family):
    stock, patched, report = stock_and_patched(family)
    assert report.changed.keys() == {"loss", *["experts"] * ("experts" in str(FUSED[family]))}
    assert assert_same_step(stock, patched).logits is None
    assert assert_same_step(stock, patched, num_items_in_batch=50, shift_labels=TOKENS.flip(1)).logits is None
    assert type(patched(TOKENS).logits) is type(stock(**BATCH).logits) is torch.Tensor
    torch.testing.assert_close(patched.eval()(**BATCH).logits, stock.eval()(**BATCH).logits, atol=1e-3, rtol=1e-3)
    assert inspect.signature(patched.forward).parameters.keys() > {"labels", "kwargs"}


def test_tuples_checkpointing_autocast_and_a_compiled_model():
    stock, patched, _ = stock_and_patched("gemma2")
    assert assert_same_step(stock, patched, return_dict=False)[1] is None
    assert assert_same_step(stock, torch.compile(patched, backend="aot_eager")).logits is None
    patched.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_same_step(stock, patched, 0.05).logits is None


def test_a_copy_has_its_own_weights_and_a_saved_model_is_stock(tmp_path):
    stock, patched, _ = stock_and_patched("qwen3_moe")
    patch(twin := copy.deepcopy(patched))
    torch.nn.init.zeros_(patched.lm_head.weight)
    assert assert_same_step(stock, twin).logits is None
    twin.save_pretrained(tmp_path)
    assert "jax_kernels" not in (tmp_path / "config.json").read_text()
    assert (
        assert_same_step(stock, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()).logits is not None
    )


def test_a_head_with_a_bias_is_fused_and_one_with_a_later_hook_is_left():
    stock, patched, _ = stock_and_patched("phi")
    patched.lm_head.bias.data = stock.lm_head.bias.data = torch.linspace(-3, 3, 96)
    assert assert_same_step(stock, patched).logits is None
    stock, patched, _ = stock_and_patched()
    for model in (stock, patched):
        model.lm_head.register_forward_hook(lambda module, args, out: out.square())
    assert assert_same_step(stock, patched).logits is not None
    with pytest.raises(TypeError, match="must be a transformers model"):
        patch(torch.nn.Linear(2, 2))


def _changed_in_place(logits):
    halved = logits / 2
    logits[..., 0] = 9.0
    return halved + logits


def _read_without_gradients(logits):
    with torch.no_grad():
        peak = (logits * 2).amax(-1, keepdim=True)
    return logits - peak / 2


@pytest.mark.parametrize(
    ("steps", "is_fused"),
    [
        (lambda x: (0.5 * x.to(torch.float32)[..., :, :].contiguous()).tanh() * 3, True),
        (lambda x: torch.tanh(torch.tanh(x)), False),
        (lambda x: x * -1.0, False),
        (lambda x: x * torch.arange(5.0), False),
        (lambda x: torch.cat([x[..., 1:], x[:, :, :1]], -1), False),
        (_changed_in_place, False),
        (_read_without_gradients, False),
    ],
)
def test_lazy_logits_act_as_a_tensor_does(steps, is_fused):
    from jax_kernels.transformers.logits import LazyLogits

    head, x, labels = torch.nn.Linear(8, 5), torch.randn(2, 3, 8, requires_grad=True), torch.arange(6) % 5
    lazy = LazyLogits.of(head, x)
    got, wanted = (
        torch.nn.functional.cross_entropy(steps(each).view(-1, 5), labels, label_smoothing=0.1)
        for each in (lazy, head(x))
    )
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(loss, (x, head.weight, head.bias))] for loss in (got, wanted))
    )
    assert lazy.history.is_fused == is_fused == (not lazy.history.tensors)


@pytest.mark.parametrize("adapted", [None, ["q_proj"], ["q_proj", "lm_head"]], ids=str)
def test_trainer_gives_the_stock_loss_and_gradient_norm_with_accumulation(tmp_path, adapted):
    peft, logs, fused = pytest.importorskip("peft"), [], []
    rows = [{name: x[i] for name, x in BATCH.items()} for i in range(4)]
    for model in stock_and_patched("qwen3_moe")[:2]:
        if adapted:
            torch.manual_seed(0)
            config = peft.LoraConfig(target_modules=adapted, init_lora_weights=False, task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 2}
        arguments = transformers.TrainingArguments(
            tmp_path, logging_steps=1, save_strategy="no", use_cpu=True, **options
        )
        (trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()
        logs.append([step[name] for step in trainer.state.log_history[:2] for name in ("loss", "grad_norm")])
        fused.append(model.train()(**BATCH).logits is None)
    assert logs[1] == pytest.approx(logs[0], rel=1e-3)
    assert fused == [False, "lm_head" not in (adapted or ())]


def test_the_sampler_draws_from_the_filtered_distribution(monkeypatch):
    stock, patched, _ = stock_and_patched(sampler=True)
    options = {"do_sample": True, "max_new_tokens": 1, "temperature": 3.0, "top_k": 8, "top_p": 0.8, "min_p": 0.05}
    options |= {"repetition_penalty": 1.3, "return_dict_in_generate": True}
    wanted, kept = (model.generate(TOKENS[:1], output_scores=True, **options).scores[0] for model in (stock, patched))
    torch.testing.assert_close(kept, wanted)
    monkeypatch.delattr(transformers.TopPLogitsWarper, "__call__")
    drawn = patched.generate(TOKENS[:1].expand(4000, -1), **options).sequences[:, -1]
    shares, wanted = drawn.bincount(minlength=96) / 4000, wanted[0].softmax(0)
    assert torch.equal(shares > 0, wanted > 0) and (shares - wanted).abs().max() < 0.03
    for other in ({"do_sample": False}, {"num_beams": 2, "do_sample": False}):
        assert torch.equal(*(model.generate(TOKENS, max_new_tokens=3, **other) for model in (stock, patched)))
