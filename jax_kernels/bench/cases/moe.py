"""The inputs of a whole layer of experts, router included, and how we and the peers compute it.

Matrices are scaled so that every product is standard normal. The peer in JAX pads each expert to a capacity, and drops
the tokens past it, so the reference is our plain version.
"""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_kernels
from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals
from jax_kernels.bench.cases import quantized

_CAPACITY = 1.25


def _ours(w: Row, api: Any, x: Any, router: Any, w_in: Any, w_out: Any, implementation: str | None) -> Any:
    is_jax, how = api is jax_kernels, {"implementation": implementation}
    wide = {"preferred_element_type": "float32"} if is_jax else {"out_dtype": x.new_empty(0).float().dtype}
    logits, experts = api.top_k(api.matmul(x, router, transpose_b=True, **wide, **how), w["k"], **how)
    weights = jax.nn.softmax(logits) if is_jax else logits.softmax(-1)
    return api.moe(x, experts, weights, w_in, w_out, transpose_w=not w["k_first"], **how)


def padded_experts(
    x: jax.Array, experts: jax.Array, weights: jax.Array, w_in: jax.Array, w_out: jax.Array
) -> jax.Array:
    """The fastest layer that we know in plain JAX. It has the arguments of `jk.moe`."""
    (tokens, d), groups, k = x.shape, len(w_in), experts.shape[1]
    capacity = min(tokens, 8 * math.ceil(_CAPACITY * tokens * k / groups / 8))
    experts, order = experts.reshape(-1), jnp.argsort(experts.reshape(-1))
    ranks = jnp.argsort(order) - jnp.searchsorted(experts[order], jnp.arange(groups), method="scan_unrolled")[experts]
    slots = jnp.where(ranks < capacity, experts * capacity + ranks, groups * capacity + jnp.arange(tokens * k))
    rows = jnp.zeros((groups * capacity, d), x.dtype).at[slots].set(x.repeat(k, 0), mode="drop", unique_indices=True)
    gate, up = jnp.split(rows.reshape(groups, capacity, d) @ w_in, 2, -1)
    results = ((jax.nn.silu(gate) * up) @ w_out).reshape(-1, d)
    results = results.at[slots].get(mode="fill", fill_value=0, unique_indices=True).reshape(tokens, k, d)
    return (results * weights[..., None]).sum(1).astype(x.dtype)


def _padded(w: Row, x: jax.Array, router: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
    logits, experts = lax.top_k(jnp.matmul(x, router.T, preferred_element_type=jnp.float32), w["k"])
    w_in, w_out = (w_in, w_out) if w["k_first"] else (w_in.mT, w_out.mT)
    return padded_experts(x, experts, jax.nn.softmax(logits), w_in, w_out)


def _with_torch(w: Row, torch: Any, x: Any, router: Any, w_in: Any, w_out: Any) -> Any:
    logits, experts = (x @ router.T).float().topk(w["k"])
    experts, order = experts.reshape(-1).sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(w["experts"], device=x.device), right=True, out_int32=True)
    w_in, w_out = (w_in, w_out) if w["k_first"] else (w_in.mT, w_out.mT)
    gate, up = torch._grouped_mm(x[order // w["k"]], w_in, offs=ends).chunk(2, -1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w_out, offs=ends)
    results = torch.empty_like(results).index_copy(0, order, results).view(len(x), w["k"], -1)
    return (logits.softmax(-1).to(x.dtype)[:, None] @ results)[:, 0]


def _passes(layer: Callable[..., Any], *inputs: Any) -> Any:
    return case.passes(layer, inputs[:4], *inputs[4:])


def _case(w: Row) -> Case:
    tokens, d, n, groups, k = (w[name] for name in ("tokens", "d", "n", "experts", "k"))

    def make(key: jax.Array) -> list[jax.Array]:
        matrices = [(groups, *sizes[:: 1 if w["k_first"] else -1]) for sizes in ((d, 2 * n), (n, d))]
        shapes = [(tokens, d), (groups, d), *matrices, (tokens, d)][: 4 + w["backward"]]
        x, router, *rest = (
            each * depth**-0.5 for each, depth in zip(normals(key, shapes, w["dtype"]), (1, d, d, n, 1), strict=False)
        )
        if w["skewed"]:  # A constant feature, with which the router adds a bias.
            x, router = x.at[:, 0].set(1), router.at[:, 0].set(-0.5 * jnp.log(1.0 + jnp.arange(groups)).astype(x.dtype))
        return [x, router, *rest]

    def ours(api: Any, *inputs: Any, implementation: str | None) -> Any:
        return _passes(functools.partial(_ours, w, api, implementation=implementation), *inputs)

    idle = 0 if w["backward"] else groups * (1 - k / groups) ** tokens
    settings = json.dumps({name: w[name] for name in (*BENCHMARK.sizes, "dtype", "backward")})
    is_sonic = not (w["skewed"] or w["k_first"])
    plain = Case(
        make,
        ours,
        xla={"xla": functools.partial(_passes, functools.partial(_padded, w))},
        torch=lambda torch, *inputs: _passes(functools.partial(_with_torch, w, torch), *inputs),
        agrees=case.agree_by_norm,  # A near tie in the router may send a token to another expert.
        operations=6 * tokens * k * d * n * (1 + 2 * w["backward"]),
        unread_bytes=int(idle * 3 * d * n * jnp.dtype(w["dtype"]).itemsize),
        peak_bytes=16 * tokens * k * (d + 2 * n),
        reference=functools.partial(ours, jax_kernels, implementation="xla"),
        programs={"sonicmoe": [str(Path(__file__).with_name("sonic_moe.py")), settings]} if is_sonic else {},
    )
    return quantized.case_of(w, plain, [2, 3])


BENCHMARK = Benchmark(
    sizes={
        "tokens": Key(64, "tokens"),
        "d": Key(256, "their width"),
        "n": Key(128, "an expert's width"),
        "experts": Key(8, "experts"),
        "k": Key(2, "experts for each token"),
    },
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "backward": Key(False, "time all gradients too"),
        "skewed": Key(False, "the router favours the first experts"),
        "k_first": Key(False, "the matrices are [E, k, n], and not as transformers holds them"),
        **quantized.KEYS,
    },
    case=_case,
    k_among="experts",
    reports_memory=True,
)
