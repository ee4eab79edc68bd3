"""One decoding step of a model with Llama-3-8B's sizes, with weights in bfloat16, fp8 and int4, beside plain JAX.

    python benchmarks/decode_step.py

The weights are random. A step has all 32 layers and the head, and attends to a cache of 512 positions. Only the
products differ between the versions. Times are by the wall clock. Without a GPU, it compiles the kernels.
Run it with JAX_KERNELS_BATCH_INVARIANT=1 to see what that setting costs.
"""

import concurrent.futures
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import common
import jax
import jax.numpy as jnp

import jax_kernels as jk

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_WIDTH, VOCABULARY, CONTEXT = 32, 4096, 14336, 32, 8, 128, 128256, 512
BATCHES, STEPS, ROUNDS = (1, 16), 8, 5
SHAPES = {
    "qkv": ((HEADS + 2 * KV_HEADS) * HEAD_WIDTH, WIDTH),
    "out": (WIDTH, WIDTH),
    "gate": (HIDDEN, WIDTH),
    "up": (HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}
FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "bfloat16": lambda w: w,
    "fp8": functools.partial(jk.quantize, dtype="float8_e4m3fn"),
    "int4": functools.partial(jk.quantize, dtype="int4", block=(1, 128)),
}
Weights = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]


def linear(is_ours: bool, x: jax.Array, w: Any) -> jax.Array:
    return jk.matmul(x, w, transpose_b=True) if is_ours else x @ w.T


def gated(is_ours: bool, x: jax.Array, gate: Any, up: Any) -> jax.Array:
    return jk.gated_matmul(x, gate, up, transpose_w=True) if is_ours else jax.nn.silu(x @ gate.T) * (x @ up.T)


def norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotated(x: jax.Array, position: jax.Array) -> jax.Array:
    angles = position * 500_000.0 ** -jnp.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def attend(qkv: jax.Array, held: tuple[jax.Array, jax.Array], position: jax.Array) -> tuple[jax.Array, Any]:
    q, k, v = jnp.split(qkv.reshape(len(qkv), -1, 1, HEAD_WIDTH), [HEADS, HEADS + KV_HEADS], 1)
    pairs = zip(held, (rotated(k, position), v), strict=True)
    keys, values = (jax.lax.dynamic_update_slice_in_dim(old, new, position, 2) for old, new in pairs)
    scores = rotated(q, position).reshape(len(q), KV_HEADS, -1, HEAD_WIDTH) @ keys.mT * HEAD_WIDTH**-0.5
    chances = jax.nn.softmax(jnp.where(jnp.arange(CONTEXT) <= position, scores.astype(jnp.float32), -jnp.inf))
    return (chances.astype(values.dtype) @ values).reshape(len(q), WIDTH), (keys, values)


def step(is_ours: bool, weights: Weights, x: jax.Array, position: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    updated = []
    for layer, held in zip(weights["layers"], cache, strict=True):
        attended, held = attend(linear(is_ours, norm(x), layer["qkv"]), held, position)
        x += linear(is_ours, attended, layer["out"])
        x += linear(is_ours, gated(is_ours, norm(x), layer["gate"], layer["up"]), layer["down"])
        updated.append(held)
    return linear(is_ours, norm(x), weights["head"]), updated


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], scale: float = 1) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16) * scale


def random_weights() -> Weights:
    def layer(number: int) -> Weights:
        shapes = enumerate(SHAPES.items(), 8 * number + 8)
        return {name: normal(seed, shape, shape[1] ** -0.5 / 2) for seed, (name, shape) in shapes}

    return {"layers": list(map(layer, range(LAYERS))), "head": normal(0, (VOCABULARY, WIDTH), WIDTH**-0.5)}


def state(batch: int) -> tuple[jax.Array, jax.Array, Cache]:
    shape = (batch, KV_HEADS, CONTEXT, HEAD_WIDTH)
    return (
        normal(1, (batch, WIDTH)),
        jnp.int32(CONTEXT - 1),
        [(normal(2, shape), normal(3, shape)) for _ in range(LAYERS)],
    )


def measure(program: Any, weights: Weights, batch: int) -> tuple[jax.Array, float]:
    """The logits, and the microseconds of a step."""
    (x, position, cache), times = state(batch), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            logits, cache = program(weights, x, position, cache)
        logits.block_until_ready()
        times.append((time.perf_counter() - start) * 1e6 / STEPS)
    return logits.astype(jnp.float32), statistics.median(times)


def main() -> None:
    def types(name: str, batch: int) -> Any:
        return jax.eval_shape(lambda: (jax.tree.map(FORMATS.get(name, jnp.asarray), random_weights()), *state(batch)))

    def compiled(name: str, batch: int) -> Any:
        return jax.jit(functools.partial(step, name != "plain"), donate_argnums=3).lower(*types(name, batch)).compile()

    if common.precompiled_instead(*((functools.partial(step, True), types(x, n)) for x in FORMATS for n in BATCHES)):
        return
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = {(x, n): pool.submit(compiled, x, n) for x in ("plain", *FORMATS) for n in BATCHES}
    wide = random_weights()
    plain = {batch: measure(programs["plain", batch].result(), wide, batch) for batch in BATCHES}
    for name, convert in FORMATS.items():
        weights = jax.tree.map(convert, wide)
        same = (
            wide if name == "bfloat16" else jax.tree.map(lambda w, f=convert: f(w).dequantize().astype(w.dtype), wide)
        )
        for batch in BATCHES:
            logits, ours = measure(programs[name, batch].result(), weights, batch)
            wanted = programs["plain", batch].result()(same, *state(batch))[0].astype(jnp.float32)
            error, theirs = jnp.linalg.norm(logits - wanted) / jnp.linalg.norm(wanted), plain[batch][1]
            assert error < 0.05, f"the logits differ by {error:.1%} from those of plain JAX on the same weights"
            print(
                f"batch {batch}, {name}: {ours:.0f} us, plain JAX in bfloat16 {theirs:.0f} us, {theirs / ours:.2f} "
                f"times as fast; the logits differ by {error:.1%} from plain JAX's on the dequantised weights"
            )
        del weights, same


if __name__ == "__main__":
    main()
