"""A few layers of Qwen3-30B-A3B and of gpt-oss-20b in transformers, stock and with our kernels, by the wall clock.

    python benchmarks/transformers_model.py

It times a prefill, decoding, and a training step. Stock transformers runs with each of its implementations of the
experts that can serve the job, and its fastest is shown. Decoding is timed eagerly, and compiled with a static cache.
The weights are random. Without a GPU, it runs narrow models, which only shows that the versions agree.
"""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import jax_kernels.torch as jkt
from jax_kernels.transformers import patch
from jax_kernels.transformers.linear import QuantizedLinear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS, ROUNDS = 2, 5
TOKENS, DECODED = (4096, 64) if DEVICE == "cuda" else (32, 4)
SEQUENCES = 8  # that are decoded at once
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    "gpt_oss": {"num_local_experts": 32},
}
NARROW = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 256}


def built(family: str) -> Any:
    settings = MODELS[family] | ({} if DEVICE == "cuda" else NARROW)
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=LAYERS, eos_token_id=None, **settings)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def seconds(job: Callable[[], object]) -> float:
    """The median time of a job, after two runs in which it is compiled."""
    times = []
    for _ in range(2 + ROUNDS):
        start = time.perf_counter()
        job()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def prefill(model: Any, tokens: torch.Tensor) -> float:
    with torch.no_grad():
        return TOKENS / seconds(functools.partial(model.eval(), tokens, logits_to_keep=1))


def decode(model: Any, tokens: torch.Tensor, **options: Any) -> float:
    prompts = tokens[0, : 4 * SEQUENCES].view(SEQUENCES, -1)
    generate = functools.partial(model.eval().generate, prompts, do_sample=True, top_k=50, top_p=0.9, pad_token_id=0)
    return SEQUENCES * DECODED / seconds(functools.partial(generate, max_new_tokens=DECODED, **options))


def train(model: Any, tokens: torch.Tensor) -> float:
    def step() -> None:
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        model.zero_grad()

    return TOKENS / seconds(step)


# Each job gives tokens a second, and has the stock implementations of the experts that suit it.
JOBS: dict[str, tuple[Callable[[Any, torch.Tensor], float], list[str]]] = {
    "prefill": (prefill, ["grouped_mm", "eager"]),
    "decoding": (decode, ["grouped_mm", "batched_mm"]),
    "compiled decoding": (functools.partial(decode, cache_implementation="static"), ["batched_mm"]),
    "training": (train, ["grouped_mm", "eager"]),
}


def measured(job: Callable[[Any, torch.Tensor], float], model: Any, tokens: torch.Tensor) -> tuple[float, float]:
    """A job's tokens a second, and the gigabytes that it takes beside the weights."""
    if DEVICE == "cpu":
        return job(model, tokens), 0
    torch.cuda.reset_peak_memory_stats()
    before, rate = torch.cuda.memory_allocated(), job(model, tokens)
    return rate, (torch.cuda.max_memory_allocated() - before) / 1e9


def compare(family: str, stock: Any, ours: Any) -> None:
    tokens = torch.randint(stock.config.vocab_size, (1, TOKENS), device=DEVICE)
    got, wanted = (model.train()(tokens, labels=tokens).loss.item() for model in (ours, stock))
    assert abs(got - wanted) < 2e-3 * wanted, f"the loss is {got}, and stock transformers gives {wanted}"
    for name, (job, implementations) in JOBS.items():
        found = {}
        for implementation in implementations:
            stock.set_experts_implementation(implementation)
            found[implementation] = measured(job, stock, tokens)
        fastest, (rate, memory) = max(found, key=found.__getitem__), measured(job, ours, tokens)
        print(
            f"{family}, {name}: {rate:,.0f} tokens a second in {memory:.1f} GB; stock with {fastest}, "
            f"{found[fastest][0]:,.0f} in {found[fastest][1]:.1f} GB"
        )


@torch.no_grad()
def compare_host_times() -> None:
    """The layers are so small that the host's time is all of their time."""
    plain = torch.nn.Linear(1024, 1024, bias=False, device=DEVICE, dtype=torch.bfloat16)
    quantized = QuantizedLinear(jkt.quantize(plain.weight, "int4", block=(1, 128)), None, torch.bfloat16)
    x, calls = plain.weight.new_ones(1, 1, 1024), 500 if DEVICE == "cuda" else 1

    def microseconds(layer: torch.nn.Module) -> float:
        return seconds(lambda: [layer(x) for _ in range(calls)]) / calls * 1e6

    rounds = [(microseconds(quantized), microseconds(plain)) for _ in range(ROUNDS)]
    ours, stock = map(statistics.median, zip(*rounds, strict=True))
    print(f"an eager int4 layer: {ours:.1f} us of the host's time; nn.Linear, {stock:.1f} us")


def main() -> None:
    compare_host_times()
    for family in MODELS:
        patch(ours := copy.deepcopy(stock := built(family)), sampler=True)
        compare(family, stock, ours)


if __name__ == "__main__":
    main()
