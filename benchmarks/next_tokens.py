"""A language model's head on real text: jk.matmul, then jk.top_k, in one jit, beside plain JAX.

    python benchmarks/next_tokens.py                      # needs transformers and torch, to run distilgpt2
    python benchmarks/next_tokens.py --save inputs.npz    # also compiles for an H100 if there is no GPU
    python benchmarks/next_tokens.py --load inputs.npz    # needs neither

The model is distilbert/distilgpt2 (Apache-2.0). The text is the opening of A Tale of Two Cities.
"""

import hashlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import inputs_from, microseconds, pack_texts, precompiled_instead, unpack_texts

import jax_kernels as jk

MODEL, K, POSITIONS = "distilbert/distilgpt2", 50, 64
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of "
    "foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the season of Light, it "
    "was the season of Darkness, it was the spring of hope, it was the winter of despair, we had everything"
)


def run_model() -> dict[str, Any]:
    """The hidden states, and the output embeddings as int8 with a scale for each row, to keep a file small."""
    import torch
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[:, :POSITIONS]
    with torch.no_grad():
        hidden, table = model(tokens).last_hidden_state[0].numpy(), model.wte.weight.numpy()
    scales = np.abs(table).max(axis=1, keepdims=True) / 127
    return {
        "tokens": tokens[0].numpy(),
        "hidden": hidden,
        "table": np.round(table / scales).astype(np.int8),
        "scales": scales,
        "words": pack_texts([tokenizer.decode([token]) for token in range(len(table))]),
    }


def ours(hidden: jax.Array, table: jax.Array) -> tuple[jax.Array, ...]:
    logits = jk.matmul(hidden, table, transpose_b=True, preferred_element_type=jnp.float32, implementation="cute")
    return logits, *jk.top_k(logits, K, implementation="cute")


def plain(hidden: jax.Array, table: jax.Array) -> tuple[jax.Array, ...]:
    logits = jnp.matmul(hidden, table.T, preferred_element_type=jnp.float32)
    return logits, *jax.lax.top_k(logits, K)


def select(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jk.top_k(logits, K, implementation="cute")


def main() -> None:
    saved = inputs_from(__doc__, run_model)
    inputs = [jnp.asarray(x, jnp.bfloat16) for x in (saved["hidden"], saved["table"] * saved["scales"])]
    if precompiled_instead((ours, inputs)):
        return

    logits, values, indices = map(np.asarray, jax.jit(ours)(*inputs))
    wanted = np.argsort(-logits, axis=1, kind="stable")[:, :K]
    if not (np.array_equal(indices, wanted) and np.array_equal(values, np.take_along_axis(logits, wanted, 1))):
        sys.exit("The selection differs from NumPy's.")
    words = unpack_texts(saved["words"])
    for position in range(10, len(indices), 13):
        context = "".join(words[token] for token in saved["tokens"][position - 6 : position + 1])
        print(f"{context!r:>48} -> {[words[token] for token in indices[position, :5]]}")
    print(f"The selection equals NumPy's. Its digest is {hashlib.sha256(indices.tobytes()).hexdigest()[:16]}.")
    print(f"The compiler was {'used' if 'cutlass' in sys.modules else 'not used'}.")
    normal = jax.random.normal(jax.random.key(0), logits.shape)
    times = microseconds((ours, inputs), (plain, inputs), (select, [jnp.asarray(logits)]), (select, [normal]))
    print(
        "jax-kernels {:.1f} us, plain JAX {:.1f} us; top_k alone {:.1f} us, and {:.1f} us on normal data.".format(
            *times
        )
    )


if __name__ == "__main__":
    main()
