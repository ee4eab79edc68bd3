"""sample's inputs, and the exact samplers that the peers have. Keys and parameters have a value for each row.

A peer may use that all rows have the same top_k, which ours may not. Draws differ, so the check is that each of our
tokens is at least as likely as the last one that the peer keeps.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_kernels
from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, with_unstable
from jax_kernels.bench.cases.top_k import distributed

_SPREAD = 3  # of normal logits
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_MIXED: Sequence[dict[str, float]] = (
    {"top_p": 0.9},
    {"top_k": 50, "top_p": 0.9},
    {"temperature": 0},
    {"min_p": 0.05},
    {"top_k": 20},
    {},
)


def _parameters(w: Row) -> dict[str, np.ndarray]:
    """The temperature, and the filters that are in use."""
    requests = [{name: w[name] for name in UNFILTERED} | own for own in (_MIXED if w["mixed"] else [{}])]
    return {
        name: np.resize([request[name] for request in requests], w["rows"]).astype(f"{type(default).__name__}32")
        for name, default in UNFILTERED.items()
        if name == "temperature" or any(request[name] != default for request in requests)
    }


def filtered(logits: jax.Array, most: int, given: dict[str, jax.Array], **options: bool) -> tuple[jax.Array, Any]:
    """The logprobs, with -inf for what is dropped, and their tokens if they were sorted. `most` bounds every top_k."""
    temperature, tokens = given["temperature"][:, None], None
    z = jax.nn.log_softmax(logits.astype(jnp.float32) / jnp.where(temperature > 0, temperature, 1))
    if given.keys() & {"top_k", "top_p"}:
        z, tokens = lax.top_k(z, most, **options)
    if "top_k" in given:
        z = jnp.where((jnp.arange(most) < given["top_k"][:, None]) | (given["top_k"][:, None] <= 0), z, -jnp.inf)
    if "top_p" in given:
        shares, top_p = jax.nn.softmax(z), given["top_p"][:, None]
        z = jnp.where((shares.cumsum(-1) - shares < top_p) | (top_p >= 1), z, -jnp.inf)
    least = jnp.where(temperature > 0, jnp.log(given["min_p"][:, None]) if "min_p" in given else -jnp.inf, 0)
    return jnp.where(z - z.max(-1, keepdims=True) < least, -jnp.inf, z), tokens


def drawn(keys: jax.Array, z: jax.Array, tokens: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    places, rows = jax.vmap(jax.random.categorical)(keys, z), jnp.arange(len(z))
    return places if tokens is None else tokens[rows, places], z[rows, places]


def _with_torch(torch: Any, logits: Any, most: int, given: dict[str, Any]) -> Any:
    temperature, tokens = given["temperature"][:, None], None
    z = (logits.float() / temperature.where(temperature > 0, 1)).log_softmax(-1)
    if given.keys() & {"top_k", "top_p"}:
        z, tokens = z.topk(most) if most < z.shape[1] else z.sort(descending=True)
    if "top_k" in given:
        top_k = given["top_k"][:, None]
        z = z.masked_fill((torch.arange(most, device=z.device) >= top_k) & (top_k > 0), -math.inf)
    if "top_p" in given:
        shares = z.softmax(-1)
        z = z.masked_fill(shares.cumsum(-1) - shares >= given["top_p"][:, None], -math.inf)
    if "min_p" in given:
        z = z.masked_fill(z - z.amax(-1, keepdim=True) < given["min_p"].log()[:, None], -math.inf)
    places = (z - torch.empty_like(z).exponential_().log_() * (temperature > 0)).argmax(-1, keepdim=True)
    return places if tokens is None else tokens.gather(1, places), z.gather(1, places)


def _case(w: Row) -> Case:
    rows, n, parameters = w["rows"], w["n"], _parameters(w)
    most = min(n, int(parameters["top_k"].max())) if parameters.get("top_k", np.zeros(1)).all() else n

    def named(values: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(parameters, values, strict=True))

    def make(key: jax.Array) -> list[jax.Array]:
        logits = distributed(key, w) * (_SPREAD if w["distribution"] == "normal" else 1)
        return [logits.astype(w["dtype"]), jax.random.bits(key, (rows, 2)), *map(jnp.asarray, parameters.values())]

    def ours(api: Any, logits: Any, keys: Any, *values: Any, **options: Any) -> Any:
        if api is jax_kernels:
            return api.sample(keys, logits, **named(values), **options)
        return api.sample(logits, seeds=keys.view(logits.new_empty(0).long().dtype)[:, 0], **named(values), **options)

    def xla(logits: jax.Array, keys: jax.Array, *values: jax.Array, **options: bool) -> Any:
        return drawn(keys, *filtered(logits, most, named(values), **options))

    def last_kept(logits: jax.Array, keys: jax.Array, *values: jax.Array) -> Any:
        z, _ = filtered(logits, most, named(values))
        return jnp.full(rows, n - 1), z.min(-1, where=z > -jnp.inf, initial=0)

    def agrees(tokens: jax.Array, logprobs: jax.Array, last: jax.Array, least: jax.Array) -> jax.Array:
        return jnp.all((tokens >= 0) & (tokens <= last) & (logprobs >= least - 1e-3) & (logprobs <= 1e-6))

    return Case(
        make,
        ours,
        xla=with_unstable(xla) if most < n else {"xla": xla},
        torch=lambda torch, logits, keys, *values: _with_torch(torch, logits, most, named(values)),
        agrees=agrees,
        peak_bytes=40 * rows * n,
        reference=last_kept,
    )


BENCHMARK = Benchmark(
    sizes={"rows": Key(64, "rows"), "n": Key(2048, "the vocabulary")},
    keys={
        "dtype": Key("float32", case.DTYPES),
        "distribution": Key("normal", f"the data: {', '.join(case.DISTRIBUTIONS)}, or a .npy or .npz file"),
        **{name: Key(default, f"every row's {name}") for name, default in UNFILTERED.items()},
        "mixed": Key(False, "the rows take turns at being greedy, top-k, top-p, min-p and unfiltered"),
    },
    case=_case,
)
