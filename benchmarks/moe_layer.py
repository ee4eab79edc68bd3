"""A mixture-of-experts layer at Qwen3-30B-A3B's sizes, forward and backward, beside plain JAX.

    python benchmarks/moe_layer.py    # compiles for an H100 if there is no GPU

Weights and tokens are random.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from common import microseconds, precompiled_instead
from jax import lax

import jax_kernels as jk

# Plain JAX holds a copy of every token for every expert, and runs out of memory with 4096 of them.
TOKENS, WIDTH, EXPERTS, EXPERT_WIDTH, CHOSEN = 1024, 2048, 128, 768, 8
SHAPES = [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, 2 * EXPERT_WIDTH), (EXPERTS, EXPERT_WIDTH, WIDTH)]


def layer(top_k: Callable[..., Any], ragged_dot: Callable[..., Any], *inputs: jax.Array) -> jax.Array:
    x, router, w_in, w_out = inputs
    logits, experts = top_k(jnp.matmul(x, router, preferred_element_type=jnp.float32), CHOSEN)
    order, sizes = jnp.argsort(experts.reshape(-1)), jnp.bincount(experts.reshape(-1), length=EXPERTS)
    gate, up = jnp.split(ragged_dot(jnp.repeat(x, CHOSEN, 0).at[order].get(unique_indices=True), w_in, sizes), 2, 1)
    out = ragged_dot(jax.nn.silu(gate) * up, w_out, sizes).at[jnp.argsort(order)].get(unique_indices=True)
    return (out.reshape(TOKENS, CHOSEN, WIDTH) * jax.nn.softmax(logits)[..., None]).sum(1).astype(x.dtype)


def with_gradients(forward: Callable[..., jax.Array], *inputs: jax.Array) -> list[jax.Array]:
    out, pull_back = jax.vjp(forward, *inputs)
    return [out, *pull_back(out)]


@jax.jit
def random_inputs() -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(SHAPES))
    scales = [1, *(shape[-2] ** -0.5 for shape in SHAPES[1:])]
    return [jax.random.normal(keys[i], shape, jnp.bfloat16) * scales[i] for i, shape in enumerate(SHAPES)]


@jax.jit
def difference(got: jax.Array, wanted: jax.Array) -> jax.Array:
    got, wanted = got.astype(jnp.float32).ravel(), wanted.astype(jnp.float32).ravel()
    return jnp.linalg.norm(got - wanted) / jnp.linalg.norm(wanted)


def main() -> None:
    top_k, ragged_dot = (functools.partial(f, implementation="cute") for f in (jk.top_k, jk.ragged_dot))
    ours = functools.partial(layer, top_k, ragged_dot)
    forward = ours, functools.partial(layer, lax.top_k, lax.ragged_dot)
    both = [jax.jit(functools.partial(with_gradients, function)) for function in forward]
    if precompiled_instead((both[0], jax.eval_shape(random_inputs))):
        return
    inputs = random_inputs()
    worst = max(map(float, map(difference, both[0](*inputs), both[1](*inputs))))
    if not worst < 1e-2:
        sys.exit(f"The results differ from plain JAX's by {worst:.1e}.")
    print(f"{TOKENS} tokens. The result and its four gradients are plain JAX's, to within {worst:.1e} of their norms.")
    for name, functions in (("forward", forward), ("forward and backward", both)):
        times = microseconds(*((function, inputs) for function in functions))
        print("{}: jax-kernels {:.0f} us, plain JAX {:.0f} us".format(name, *times))


if __name__ == "__main__":
    main()
