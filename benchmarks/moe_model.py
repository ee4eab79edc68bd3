"""A language model with experts in Flax, at Qwen3-30B-A3B's widths on two layers, in four ways.

    python benchmarks/moe_model.py             # needs flax; compiles for an H100 if there is no GPU
    python benchmarks/moe_model.py --cpus 8    # trains a small one, with its tokens and experts split over CPU devices

`plain` has `lax.top_k` and `lax.ragged_dot`, and no call of ours. `accelerated` is that under `jk.accelerate`. `padded`
is the fastest plain version, which drops the tokens past each expert's capacity. `written` calls `jk.moe`,
`jk.linear_cross_entropy` and `jk.sample`. The weights and the tokens are random.
"""

import argparse
import concurrent.futures
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from common import precompiled_instead
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_kernels as jk
from jax_kernels import timing
from jax_kernels.bench.cases.moe import padded_experts

HALF, RATE, SAMPLED, STEPS = jnp.bfloat16, 0.1, 20, 3
# Batches and positions. XLA's ragged product copies every row for every expert, which on the large batch takes 34 GB
# for each of several operands. So `plain` trains only on the small one.
TRAINING, CHECKING, GENERATING = (4, 2048), (2, 256), (16, 8)


class Sizes(NamedTuple):
    vocabulary: int = 151936
    width: int = 2048
    heads: int = 32
    kv_heads: int = 4
    head_width: int = 128
    experts: int = 128
    chosen: int = 8
    expert_width: int = 768
    layers: int = 2


def ragged_experts(
    x: jax.Array, experts: jax.Array, weights: jax.Array, w_in: jax.Array, w_out: jax.Array
) -> jax.Array:
    order, sizes = jnp.argsort(experts.reshape(-1)), jnp.bincount(experts.reshape(-1), length=len(w_in))
    gate, up = jnp.split(lax.ragged_dot(x[order // experts.shape[1]], w_in, sizes), 2, -1)
    results = lax.ragged_dot(jax.nn.silu(gate) * up, w_out, sizes)[jnp.argsort(order)]
    return (results.reshape(*experts.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)


def plain_loss(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ table.T).astype(jnp.float32)
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]).mean()


def plain_draw(key: jax.Array, x: jax.Array, table: jax.Array) -> jax.Array:
    """The noise goes by token, so that a near tie within the best changes no draw."""
    logits, tokens = lax.top_k(jnp.matmul(x, table.T, preferred_element_type=jnp.float32), SAMPLED)
    numbers = tokens + len(table) * jnp.arange(len(x))[:, None]
    noise = jnp.vectorize(lambda number: jax.random.gumbel(jax.random.fold_in(key, number)))(numbers)
    return jnp.take_along_axis(tokens, (logits + noise).argmax(1, keepdims=True), 1)[:, 0]


def our_draw(key: jax.Array, x: jax.Array, table: jax.Array) -> jax.Array:
    return jk.sample(key, jk.matmul(x, table, transpose_b=True, preferred_element_type="float32"), top_k=SAMPLED).tokens


class Way(NamedTuple):
    top_k: Callable[..., Any] = lax.top_k
    experts: Callable[..., jax.Array] = ragged_experts
    loss: Callable[..., jax.Array] = plain_loss
    draw: Callable[..., jax.Array] = plain_draw
    around: Callable[[Any], Any] = lambda function: function


WAYS = {
    "plain": Way(),
    "accelerated": Way(around=jk.accelerate),
    "padded": Way(experts=padded_experts),
    "written": Way(jk.top_k, jk.moe, jk.linear_cross_entropy, our_draw),
}


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        d, e, n = sizes.width, sizes.experts, sizes.expert_width
        linear = functools.partial(nnx.LinearGeneral, use_bias=False, param_dtype=HALF, rngs=rngs)
        initial = nnx.initializers.lecun_normal(batch_axis=0, dtype=HALF)
        self.sizes, self.norms = sizes, nnx.List(nnx.RMSNorm(d, dtype=HALF, rngs=rngs) for _ in range(2))
        self.qkv = linear(d, (sizes.heads + 2 * sizes.kv_heads, sizes.head_width))
        self.out = linear((sizes.heads, sizes.head_width), d, axis=(-2, -1))
        self.router = linear(d, e, dtype=jnp.float32)
        self.w_in, self.w_out = (nnx.Param(initial(rngs(), shape)) for shape in ((e, d, 2 * n), (e, n, d)))

    def __call__(self, way: Way, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(self.norms[0](x)), [self.sizes.heads, self.sizes.heads + self.sizes.kv_heads], 2)
        is_fused = jax.default_backend() == "gpu" and x.shape[1] > GENERATING[1]
        x += self.out(
            jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if is_fused else None)
        )
        tokens = self.norms[1](x).reshape(-1, x.shape[-1])
        logits, experts = way.top_k(self.router(tokens), self.sizes.chosen)
        return x + way.experts(tokens, experts, jax.nn.softmax(logits), self.w_in[...], self.w_out[...]).reshape(
            x.shape
        )


class Model(nnx.Module):
    def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(sizes.vocabulary, sizes.width, param_dtype=HALF, rngs=rngs)
        self.blocks = nnx.List(Block(sizes, rngs) for _ in range(sizes.layers))
        self.norm = nnx.RMSNorm(sizes.width, dtype=HALF, rngs=rngs)
        self.table = nnx.Param(0.02 * jax.random.normal(rngs(), (sizes.vocabulary, sizes.width), HALF))

    def __call__(self, way: Way, tokens: jax.Array) -> jax.Array:
        return self.norm(functools.reduce(lambda x, block: block(way, x), self.blocks, self.embed(tokens)))


def train(way: Way, model: Model, tokens: jax.Array) -> tuple[jax.Array, Model]:
    """The loss, and the model after a step of gradient descent."""

    def loss(model: Model) -> jax.Array:
        return way.loss(model(way, tokens), model.table[...], jnp.roll(tokens, -1, 1))

    value, gradients = jax.value_and_grad(way.around(loss))(model)
    return value, jax.tree.map(lambda x, gradient: x - RATE * gradient, model, gradients)


def generate(way: Way, model: Model, tokens: jax.Array) -> jax.Array:
    """One more token for each row. There is no cache of keys and values, so the rows are short."""
    return way.around(lambda model: way.draw(jax.random.key(0), model(way, tokens)[:, -1], model.table[...]))(model)


def losses(step: Callable[..., Any], model: Model, tokens: jax.typing.ArrayLike) -> np.ndarray:
    found = []
    for _ in range(STEPS):
        value, model = step(model, tokens)
        found.append(value)
    return np.array(found)


def train_in_parallel(count: int) -> None:
    """Trains a small model with its rows and its experts split over the same CPU devices, and on one device."""
    sizes = Sizes(4096, 64, 4, 2, 16, experts=2 * count, chosen=2, expert_width=128)
    model, tokens = Model(sizes, nnx.Rngs(0)), np.random.default_rng(0).integers(0, sizes.vocabulary, (count, 160))
    mesh = jax.make_mesh((count,), ("experts",), (AxisType.Auto,), devices=jax.devices("cpu")[:count])
    split, whole = (NamedSharding(mesh, spec) for spec in (PartitionSpec("experts"), PartitionSpec()))
    shardings = jax.tree.map_with_path(lambda path, _: split if ".w_" in jax.tree_util.keystr(path) else whole, model)
    step, inputs = functools.partial(train, WAYS["written"]), jax.device_put((model, tokens), (shardings, split))
    sent = [each for each in jk.explain(step, *inputs).collectives if each.operation == "moe"]
    print(*dict.fromkeys(sent), sep="\n")
    curve, alone = (
        losses(jax.jit(step, out_shardings=(whole, shardings)), *inputs),
        losses(jax.jit(step), model, tokens),
    )
    print(f"Losses on {count} devices: {curve.round(4)}, and on one: {alone.round(4)}")
    if not np.allclose(curve, alone, rtol=2e-3) or "all-to-all" not in {each.kind for each in sent}:
        sys.exit("The losses are more than 0.2% apart, or the tokens were not sent to their experts.")


def _measured(program: Any, *inputs: Any) -> str:
    memory = program.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    (time,) = timing.medians(timing.device_rounds([timing.Contender(program, [inputs])]))
    return f"{time / 1e3:8.2f} ms, {peak / 1e9:6.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpus", type=int, help="train with expert parallelism on this many CPU devices")
    if count := parser.parse_args().cpus:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", count)
        train_in_parallel(count)
        return
    make, random = lambda: Model(Sizes(), nnx.Rngs(0)), np.random.default_rng(0)
    many, few, prompts = (
        jnp.asarray(random.integers(0, Sizes().vocabulary, shape, np.int32))
        for shape in (TRAINING, CHECKING, GENERATING)
    )
    types, jobs = jax.eval_shape(make), {"many": (train, many), "few": (train, few), "prompts": (generate, prompts)}
    runs = {
        (name, job): (functools.partial(f, WAYS[name]), (types, x)) for name in WAYS for job, (f, x) in jobs.items()
    }
    del runs["plain", "many"]
    if precompiled_instead(*runs.values()):
        return
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = {key: pool.submit(jax.jit(f).lower(*inputs).compile) for key, (f, inputs) in runs.items()}
        model = jax.jit(make)()
    programs = {key: future.result() for key, future in compiling.items()}
    curves = {name: losses(programs[name, "few"], model, few) for name in ("plain", "accelerated", "written")}
    drawn = [programs[name, "prompts"](model, prompts) for name in ("plain", "accelerated")]
    for name, curve in curves.items():
        print(f"Losses, {name}:", *(f"{value:.4f}" for value in curve))
    print(f"Accelerated, the model draws the same token in {int((drawn[0] == drawn[1]).sum())} of {len(prompts)} rows.")
    titles = f"training on {many.size} tokens", f"training on {few.size} tokens", f"a token for {len(prompts)} rows"
    print(" " * 12, *(f"{title:>25}" for title in titles))
    for name in WAYS:
        steps = (
            _measured(programs[name, job], model, x) if (name, job) in runs else "-" for job, (_, x) in jobs.items()
        )
        print(f"{name:12}", *(f"{step:>25}" for step in steps))
    if not all(np.allclose(curve, curves["plain"], rtol=0.01) for curve in curves.values()):
        sys.exit("The losses are more than 1% apart.")


if __name__ == "__main__":
    main()
