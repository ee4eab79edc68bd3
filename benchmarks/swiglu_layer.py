"""The training step of a SwiGLU layer at Llama 3 8B's sizes, beside plain JAX: its time and its memory.

    python benchmarks/swiglu_layer.py [tokens width hidden]    # compiles for an H100 if there is no GPU

A step is the result and the gradients of the input and the three matrices. Weights and tokens are random.
"""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import microseconds, precompiled_instead

import jax_kernels as jk

SIZES = 8192, 4096, 14336
# Long enough for the card to settle at its power limit, as it does in training.
_SUSTAINED_SECONDS, _TURNS = 0.6, 3


def with_gradients(forward: Callable[..., jax.Array], *inputs: jax.Array) -> list[jax.Array]:
    out, pull_back = jax.vjp(forward, *inputs)
    return [out, *pull_back(out)]


@jax.jit
def difference(got: jax.Array, wanted: jax.Array) -> jax.Array:
    got, wanted = got.astype(jnp.float32).ravel(), wanted.astype(jnp.float32).ravel()
    return jnp.linalg.norm(got - wanted) / jnp.linalg.norm(wanted)


def ours(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return jk.matmul(jk.gated_matmul(x, gate, up), down)


def plain(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def random_inputs(tokens: int, width: int, hidden: int) -> list[jax.Array]:
    shapes = [(tokens, width), (width, hidden), (width, hidden), (hidden, width)]
    keys, scales = jax.random.split(jax.random.key(0, impl="rbg"), 4), [1, *(shape[0] ** -0.5 for shape in shapes[1:])]
    return [jax.random.normal(keys[i], shape, jnp.bfloat16) * scales[i] for i, shape in enumerate(shapes)]


def sustained(step: Callable[..., Any], inputs: Sequence[jax.Array], count: int) -> float:
    """Microseconds a step by the host's clock, for steps that follow each other."""
    start = time.perf_counter()
    for _ in range(count):
        results = step(*inputs)
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / count * 1e6


def residual_bytes(layer: Callable[..., jax.Array], inputs: Sequence[jax.Array]) -> int:
    """Beside the inputs, if the forward pass is compiled apart from the backward one."""
    residuals = jax.tree.leaves(jax.eval_shape(lambda *x: jax.vjp(layer, *x)[1], *inputs))
    return sum(x.size * x.dtype.itemsize for x in residuals) - sum(x.nbytes for x in inputs)


def main(sizes: Sequence[int]) -> None:
    make, layers = jax.jit(functools.partial(random_inputs, *sizes)), (ours, plain)
    steps = [jax.jit(functools.partial(with_gradients, layer)) for layer in layers]
    if precompiled_instead((steps[0], jax.eval_shape(make))):
        return
    inputs = make()
    worst = max(map(float, map(difference, *(step(*inputs) for step in steps))))
    if not worst < 1e-2:
        sys.exit(f"The results differ from plain JAX's by {worst:.1e}.")
    print("{} x {} x {}.".format(*sizes), f"The result and gradients are plain JAX's, to {worst:.1e} of their norms.")
    burst = microseconds(*((step, inputs) for step in steps))
    count = round(_SUSTAINED_SECONDS * 1e6 / burst[1])
    scratch = [step.lower(*inputs).compile().memory_analysis() for step in steps]
    figures: dict[str, Any] = {
        "us of device time": burst,
        "us sustained": np.median([[sustained(step, inputs, count) for step in steps] for _ in range(_TURNS)], 0),
        "MiB of residuals": [residual_bytes(layer, inputs) / 2**20 for layer in layers],
        "MiB of scratch in a step": [each.temp_size_in_bytes / 2**20 for each in scratch if each],
    }
    for name, pair in figures.items():
        print("{}: jax-kernels {:.0f}, plain JAX {:.0f}".format(name, *pair))


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
