"""Generates text for a batch of mixed requests under `lax.scan`, with jk.sample and with an exact sampler in plain JAX.

    python benchmarks/generate.py                      # needs transformers and torch, to load distilgpt2
    python benchmarks/generate.py --save inputs.npz    # also compiles for an H100 if there is no GPU
    python benchmarks/generate.py --load inputs.npz    # needs neither

The model is distilbert/distilgpt2 (Apache-2.0), with its matrices rounded to int8 to keep the file small.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import inputs_from, microseconds, pack_texts, precompiled_instead, unpack_texts

import jax_kernels as jk
from jax_kernels.bench.cases.sample import UNFILTERED, drawn, filtered

MODEL, LAYERS, HEADS, ROWS, STEPS, PROMPT_TOKENS = "distilbert/distilgpt2", 6, 12, 64, 32, 6
PROMPTS = (
    "The lighthouse keeper opened the door and",
    "To make a good loaf of bread",
    "In the early days of computing",
)
REQUESTS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"top_p": 0.9},
    "top-p 0.95 at 1.2": {"temperature": 1.2, "top_p": 0.95},
    "min-p 0.05 at 1.5": {"temperature": 1.5, "min_p": 0.05},
    "top-k 20 at 0.7": {"temperature": 0.7, "top_k": 20},
    "unfiltered": {},
}
Arrays = dict[str, Any]
Sampler = Callable[[jax.Array, jax.Array, Arrays], Any]


def load_model() -> Arrays:
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    saved = {
        "prompts": np.array([tokenizer(prompt).input_ids[:PROMPT_TOKENS] for prompt in PROMPTS], np.int32),
        "words": pack_texts([tokenizer.decode([token]) for token in range(len(tokenizer))]),
    }
    for name, x in ((name, x.detach().numpy()) for name, x in model.named_parameters()):
        saved[name] = x
        if x.ndim == 2 and name != "wpe.weight":
            saved[f"{name}.scales"] = np.abs(x).max(int(name == "wte.weight"), keepdims=True) / 127
            saved[name] = np.round(x / saved[f"{name}.scales"]).astype(np.int8)
    return saved


def next_logits(weights: Arrays, cache: list[Any], tokens: jax.Array, position: jax.Array) -> tuple[Any, jax.Array]:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x.astype(jnp.bfloat16) @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, updated = weights["wte.weight"][tokens].astype(jnp.float32) + weights["wpe.weight"][position], []
    for layer, past in ((f"h.{number}", past) for number, past in enumerate(cache)):
        query, *new = (
            linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).reshape(len(x), 3, HEADS, -1).swapaxes(0, 1)
        )
        keys, values = (each.at[:, position].set(own) for each, own in zip(past, new, strict=True))
        updated.append([keys, values])
        attended = jax.nn.dot_product_attention(query[:, None], keys, values, mask=jnp.arange(STEPS) <= position)
        x += linear(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        x += linear(f"{layer}.mlp.c_proj", jax.nn.gelu(linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))))
    hidden = norm("ln_f", x).astype(jnp.bfloat16)
    return updated, jnp.matmul(hidden, weights["wte.weight"].T, preferred_element_type=jnp.float32)


def generate(sampler: Sampler, weights: Arrays, prompts: jax.Array, parameters: Arrays) -> tuple[Any, Any]:
    """The tokens after each prompt's first, and the logits that the last of them were drawn from."""

    def step(state: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        cache, tokens, position, _ = state
        cache, logits = next_logits(weights, cache, tokens, position)
        tokens = jnp.where(position + 1 < PROMPT_TOKENS, prompts[:, position + 1], sampler(keys, logits, parameters)[0])
        return (cache, tokens, position + 1, logits), tokens

    (vocabulary, width), keys = weights["wte.weight"].shape, jax.random.split(jax.random.key(0), (STEPS, len(prompts)))
    cache = [[jnp.zeros((len(prompts), STEPS, HEADS, width // HEADS), jnp.bfloat16)] * 2] * LAYERS
    state, tokens = jax.lax.scan(step, (cache, prompts[:, 0], 0, jnp.zeros((len(prompts), vocabulary))), keys)
    return tokens.T, state[-1]


def ours(keys: jax.Array, logits: jax.Array, parameters: Arrays) -> Any:
    return jk.sample(keys, logits, **parameters, implementation="cute")


def plain(keys: jax.Array, logits: jax.Array, parameters: Arrays) -> Any:
    return drawn(keys, *filtered(logits, logits.shape[-1], parameters))


def parameters_of(requests: list[dict[str, float]]) -> Arrays:
    rows = [UNFILTERED | requests[row % len(requests)] for row in range(ROWS)]
    return {name: jnp.array([row[name] for row in rows], type(default)) for name, default in UNFILTERED.items()}


def main() -> None:
    saved = inputs_from(__doc__, load_model)
    names = [name for name in saved if name.endswith((".weight", ".bias"))]
    weights = {name: jnp.asarray(saved[name] * saved.get(f"{name}.scales", 1), jnp.bfloat16) for name in names}
    prompts, parameters = jnp.resize(saved["prompts"], (ROWS, PROMPT_TOKENS)), parameters_of([*REQUESTS.values()])
    runs = [(jax.jit(functools.partial(generate, each)), (weights, prompts, parameters)) for each in (ours, plain)]
    if precompiled_instead(runs[0]):
        return

    (tokens, logits), words = runs[0][0](*runs[0][1]), unpack_texts(saved["words"])
    logprobs, order = filtered(logits, logits.shape[-1], parameters)
    if not ((order == tokens[:, -1:]) & (logprobs > -jnp.inf)).any(-1).all():
        sys.exit("A token was drawn that the plain sampler drops.")
    for name, prompt, row in zip(REQUESTS, prompts.tolist(), tokens.tolist(), strict=False):
        print(f"{name:>20}: {''.join(words[token] for token in [prompt[0], *row])!r}")
    times = [time / STEPS for time in microseconds(*runs)]
    print(f"A whole step of {ROWS} mixed requests: jax-kernels {times[0]:.1f} us, plain JAX {times[1]:.1f} us.")
    batches = {"mixed": parameters} | {name: parameters_of([request]) for name, request in REQUESTS.items()}
    keys = jax.random.split(jax.random.PRNGKey(0), ROWS)
    times = microseconds(*((ours, (keys, logits, each)) for each in batches.values()))
    print("jk.sample alone, on the last step's logits:")
    print("\n".join(f"{name:>20}: {time:.1f} us" for name, time in zip(batches, times, strict=True)))


if __name__ == "__main__":
    main()
