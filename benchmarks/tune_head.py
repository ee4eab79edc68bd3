"""Fine-tunes a language model's head on real text with jk.linear_cross_entropy, and with the plain loss.

    python benchmarks/tune_head.py                      # needs transformers and torch, to run distilgpt2
    python benchmarks/tune_head.py --save inputs.npz
    python benchmarks/tune_head.py --load inputs.npz    # needs neither

The model is distilbert/distilgpt2 (Apache-2.0). The text is from the Python language reference (PSF licence), as
Python's own help holds it. Without a GPU, the plain version of our loss serves.
"""

import functools
import sys
from collections.abc import Callable
from pydoc_data import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import inputs_from

import jax_kernels as jk

MODEL, BATCHES, POSITIONS, STEPS, RATE = "distilbert/distilgpt2", 8, 256, 100, 2e-4


def run_model() -> dict[str, Any]:
    """The hidden states and the head as the bits of bfloat16, and transformers' loss before and after that rounding."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    text = " ".join(topics.topics["compound"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    tokens = tokens[0, : BATCHES * POSITIONS].view(BATCHES, POSITIONS)
    with torch.no_grad():
        hidden, table = model.transformer(tokens)[0].bfloat16(), model.lm_head.weight.bfloat16()
        rounded = model.loss_function(hidden.float() @ table.float().T, tokens, len(table))
        losses = np.array([model(tokens, labels=tokens).loss, rounded])
    bits = {"hidden": hidden[:, :-1], "table": table}
    others = {"labels": tokens[:, 1:].numpy(), "losses": losses}
    return {name: x.view(torch.int16).numpy() for name, x in bits.items()} | others


def plain(hidden: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logprobs = jax.nn.log_softmax(jnp.matmul(hidden, table.T, preferred_element_type=jnp.float32))
    return -jnp.take_along_axis(logprobs, labels[:, None], 1).mean()


@functools.partial(jax.jit, static_argnums=0)
def curve(loss: Callable[..., jax.Array], hidden: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    """The loss at each step of gradient descent on a float32 copy of the head."""

    def step(master: jax.Array, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        head = jax.lax.reduce_precision(master, 8, 7).astype(table.dtype)  # XLA may skip the rounding of a bare cast.
        value, gradient = jax.value_and_grad(loss, 1)(hidden[batch], head, labels[batch])
        return master - RATE * gradient.astype(jnp.float32), value

    return jax.lax.scan(step, table.astype(jnp.float32), jnp.arange(STEPS) % BATCHES)[1]


def main() -> None:
    saved = inputs_from(__doc__, run_model)
    inputs = [jnp.asarray(saved[name].view(jnp.bfloat16)) for name in ("hidden", "table")]
    inputs.append(jnp.asarray(saved["labels"]))
    loss, (whole, rounded) = float(jk.linear_cross_entropy(*inputs)), saved["losses"]
    print(jk.explain(jk.linear_cross_entropy, *inputs))
    print(f"The loss is {loss:.5f}. transformers gives {rounded:.5f} on the same inputs, and {whole:.5f} in float32.")
    ours, theirs = (np.asarray(curve(each, *inputs)) for each in (jk.linear_cross_entropy, plain))
    for step in (*range(0, STEPS, 3 * BATCHES), STEPS - 1):
        print(f"step {step:3}: jax-kernels {ours[step]:.4f}, plain JAX {theirs[step]:.4f}")
    print(f"The curves differ by at most {(gap := np.abs(ours - theirs).max()):.4f}.")
    if not (abs(loss - rounded) < 1e-4 * rounded and gap < 0.01):
        sys.exit("The losses disagree.")


if __name__ == "__main__":
    main()
