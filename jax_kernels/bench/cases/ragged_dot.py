"""ragged_dot's inputs, and how we and the peers compute it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_kernels
from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals
from jax_kernels.bench.cases import quantized

# XLA's product copies the rows for every group. Past this many bytes with the matrices, its tuner fills an H100.
_MOST_FOR_XLA = 20e9


def _case(w: Row) -> Case:
    m, n, k, groups = w["m"], w["n"], w["k"], w["groups"]
    chances = 1 / np.arange(1, groups + 1) if w["skewed"] else np.ones(groups)
    chances = chances * (np.arange(groups) == groups // 2) if w["hot"] else chances
    sizes = np.random.default_rng(0).multinomial(m, chances / chances.sum()).astype(np.int32)
    own = -(-groups // w["shards"])
    held = sizes[-own:]
    owners = np.repeat(np.arange(groups), sizes)

    def make(key: jax.Array) -> list[jax.Array]:
        lhs, rhs, bias, cotangent = normals(
            key, [(m, k), (own, n, k) if w["weights"] else (own, k, n), (own, n), (m, n)], w["dtype"]
        )
        return [jnp.asarray(sizes), lhs, rhs, *[bias] * w["bias"], *[cotangent] * w["backward"]]

    def passes(forward: Callable[..., Any], *inputs: Any) -> Any:
        if not w["backward"]:
            return forward(*inputs)
        if not isinstance(inputs[0], jax.Array):
            raise ValueError("the backward pass is timed only through JAX")
        return jax.vjp(forward, *inputs[:-1])[1](inputs[-1])

    def ours(api: Any, sizes: Any, *inputs: Any, **options: Any) -> Any:
        options |= {"group_offset": groups - own} if own < groups else {}
        options |= {"transpose_rhs": bool(w["weights"])}
        return passes(
            lambda lhs, rhs, bias=None: api.ragged_dot(lhs, rhs, group_sizes=sizes, bias=bias, **options), *inputs
        )

    def xla(sizes: jax.Array, *inputs: jax.Array) -> Any:
        def forward(lhs: jax.Array, rhs: jax.Array, *bias: jax.Array) -> jax.Array:
            out = lax.ragged_dot(lhs, rhs, sizes)
            return out + bias[0].astype(jnp.float32)[owners].astype(out.dtype) if bias else out

        return passes(forward, *inputs)

    @functools.cache
    def on_device(torch: Any, device: Any) -> tuple[Any, Any]:
        return torch.tensor(np.cumsum(sizes, dtype=np.int32), device=device), torch.tensor(owners, device=device)

    def with_torch(torch: Any, _: Any, lhs: Any, rhs: Any, *others: Any) -> Any:
        ends, rows = on_device(torch, lhs.device)
        grouped = functools.partial(torch._grouped_mm, offs=ends)
        if not w["backward"]:
            return grouped(lhs, rhs) + others[0][rows] if others else grouped(lhs, rhs)
        of_bias = [torch.zeros_like(bias).index_add_(0, rows, others[-1]) for bias in others[:-1]]
        return grouped(others[-1], rhs.mT), grouped(lhs.T, others[-1]), *of_bias

    def agrees(*results: jax.Array) -> jax.Array:
        half = len(results) // 2
        return jnp.array([case.is_near(*pair) for pair in zip(results[:half], results[half:], strict=True)]).all()

    operations = 2 * int(held.sum()) * n * k * (1 + w["backward"])
    unread = int(np.sum(held == 0) * n + m - held.sum()) * k * jnp.dtype(w["dtype"]).itemsize
    if w["weights"]:
        return quantized.case_of(w, Case(make, ours, {}, None, agrees, operations, unread), [2])
    if own < groups or 2 * groups * k * (m + n) > _MOST_FOR_XLA:
        plain = functools.partial(ours, jax_kernels, implementation="xla")
        return Case(make, ours, {}, with_torch if own == groups else None, agrees, operations, unread, reference=plain)
    return Case(make, ours, {"xla": xla}, with_torch, agrees, operations, unread, 2 * groups * m * (n + k))


BENCHMARK = Benchmark(
    sizes={"m": Key(128, "rows"), "n": Key(2048, "columns"), "k": Key(512, "depth"), "groups": Key(8, "groups")},
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "skewed": Key(False, "the group sizes follow Zipf's law"),
        "hot": Key(False, "one group has all the rows"),
        "bias": Key(False, "add a bias for each group"),
        "shards": Key(1, "rhs holds only the last of this many shares of the groups, through group_offset"),
        "backward": Key(False, "time the gradients"),
        **quantized.KEYS,
    },
    case=_case,
)
