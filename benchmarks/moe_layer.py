"""Trains a small language model with layers of experts in Flax, once with jk.moe and once with plain JAX.

    python benchmarks/moe_layer.py    # needs flax and optax; compiles for an H100 if there is no GPU

The model predicts each byte of Python's own source from the 16 before it. The two loss curves must stay together.
benchmarks/suites/experts.toml has the times of such layers at real sizes.
"""

import functools
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import precompiled_instead
from flax import nnx

import jax_kernels as jk

CONTEXT, WIDTH, EXPERT_WIDTH, EXPERTS, CHOSEN, LAYERS = 16, 256, 128, 16, 2, 2
STEPS, TOKENS, WINDOW = 400, 4096, 50
Layer = Callable[..., jax.Array]


def plain_moe(x: jax.Array, experts: jax.Array, weights: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
    """Every expert takes every token."""
    gate, up = jnp.split(x @ w_in, 2, -1)
    shares = (jax.nn.one_hot(experts, EXPERTS) * weights[..., None]).sum(1)
    return (((jax.nn.silu(gate) * up) @ w_out) * shares.T[..., None]).sum(0).astype(x.dtype)


class Experts(nnx.Module):
    def __init__(self, moe: Layer, rngs: nnx.Rngs) -> None:
        initial = nnx.initializers.lecun_normal(batch_axis=0)
        self.moe, self.norm = moe, nnx.RMSNorm(WIDTH, rngs=rngs)
        self.router = nnx.Linear(WIDTH, EXPERTS, use_bias=False, rngs=rngs)
        self.w_in = nnx.Param(initial(rngs(), (EXPERTS, WIDTH, 2 * EXPERT_WIDTH)))
        self.w_out = nnx.Param(initial(rngs(), (EXPERTS, EXPERT_WIDTH, WIDTH)))

    def __call__(self, x: jax.Array) -> jax.Array:
        logits, experts = jk.top_k(self.router(normed := self.norm(x)), CHOSEN)
        normed, w_in, w_out = (each.astype(jnp.bfloat16) for each in (normed, self.w_in[...], self.w_out[...]))
        return x + self.moe(normed, experts, jax.nn.softmax(logits), w_in, w_out)


class Model(nnx.Sequential):
    def __init__(self, moe: Layer, rngs: nnx.Rngs) -> None:
        embed, layers = nnx.Embed(256, WIDTH // CONTEXT, rngs=rngs), [Experts(moe, rngs) for _ in range(LAYERS)]
        head = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs)
        super().__init__(embed, lambda x: x.reshape(-1, WIDTH), *layers, *head)


def train(moe: Layer, text: jax.Array) -> jax.Array:
    """The loss at each step."""
    (graph, parameters), optimizer = nnx.split(Model(moe, nnx.Rngs(0))), optax.adam(2e-3)

    def loss(parameters: Any, spans: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, parameters)(spans[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, spans[:, -1]).mean()

    def step(state: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
        spans = text[jax.random.randint(key, (TOKENS, 1), 0, len(text) - CONTEXT) + jnp.arange(CONTEXT + 1)]
        value, gradients = jax.value_and_grad(loss)(state[0], spans)
        updates, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    return jax.lax.scan(step, (parameters, optimizer.init(parameters)), jax.random.split(jax.random.key(1), STEPS))[1]


def main() -> None:
    source = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = np.frombuffer(source, np.uint8).astype(np.int32)
    runs = [functools.partial(train, moe) for moe in (functools.partial(jk.moe, implementation="cute"), plain_moe)]
    if precompiled_instead((runs[0], [text])):
        return
    ours, plain = (np.asarray(jax.jit(run)(text)).reshape(-1, WINDOW).mean(1) for run in runs)
    print(f"The mean loss in each {WINDOW} steps of {TOKENS} tokens:")
    for name, losses in (("jk.moe", ours), ("plain JAX", plain)):
        print(f"{name:10}", *(f"{loss:.3f}" for loss in losses))
    if not np.allclose(ours, plain, rtol=0.01):
        sys.exit("The curves are more than 1% apart.")


if __name__ == "__main__":
    main()
