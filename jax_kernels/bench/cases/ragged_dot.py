"""ragged_dot's inputs, and how we and the peers compute it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals


def _case(w: Row) -> Case:
    m, n, k, groups = w["m"], w["n"], w["k"], w["groups"]
    chances = 1 / np.arange(1, groups + 1) if w["skewed"] else np.ones(groups)
    sizes = np.random.default_rng(0).multinomial(m, chances / chances.sum()).astype(np.int32)

    def make(key: jax.Array) -> list[jax.Array]:
        lhs, rhs, *cotangent = normals(key, [(m, k), (groups, k, n), (m, n)][: 2 + w["backward"]], w["dtype"])
        return [lhs, rhs, jnp.asarray(sizes), *cotangent]

    def passes(forward: Callable[..., Any], lhs: Any, rhs: Any, *cotangent: Any) -> Any:
        if not cotangent:
            return forward(lhs, rhs)
        if not isinstance(lhs, jax.Array):
            raise ValueError("the backward pass is timed only through JAX")
        return jax.vjp(forward, lhs, rhs)[1](*cotangent)

    def ours(api: Any, lhs: Any, rhs: Any, sizes: Any, *cotangent: Any, **options: Any) -> Any:
        return passes(functools.partial(api.ragged_dot, group_sizes=sizes, **options), lhs, rhs, *cotangent)

    def xla(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *cotangent: jax.Array) -> Any:
        return passes(functools.partial(lax.ragged_dot, group_sizes=sizes), lhs, rhs, *cotangent)

    @functools.cache
    def offsets(torch: Any, device: Any) -> Any:
        return torch.tensor(np.cumsum(sizes, dtype=np.int32), device=device)

    def with_torch(torch: Any, lhs: Any, rhs: Any, _: Any, cotangent: Any = None) -> Any:
        grouped = functools.partial(torch._grouped_mm, offs=offsets(torch, lhs.device))
        return grouped(lhs, rhs) if cotangent is None else (grouped(cotangent, rhs.mT), grouped(lhs.T, cotangent))

    def agrees(*results: jax.Array) -> jax.Array:
        half = len(results) // 2
        return jnp.array([case.is_near(*pair) for pair in zip(results[:half], results[half:], strict=True)]).all()

    operations = 2 * m * n * k * (1 + w["backward"])
    unread = int(np.sum(sizes == 0)) * k * n * jnp.dtype(w["dtype"]).itemsize
    return Case(make, ours, {"xla": xla}, with_torch, agrees, operations, unread, 2 * groups * m * (n + k))


BENCHMARK = Benchmark(
    sizes={"m": Key(128, "rows"), "n": Key(2048, "columns"), "k": Key(512, "depth"), "groups": Key(8, "groups")},
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "skewed": Key(False, "the group sizes follow Zipf's law"),
        "backward": Key(False, "time the two gradients"),
    },
    case=_case,
)
