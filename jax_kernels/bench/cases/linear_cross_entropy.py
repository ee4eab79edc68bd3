"""The inputs of a language model's last product and its loss, and how we and the peers compute them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals

_TABLE_SCALE = 0.02


def _with_xla(w: Row, dtype: str, x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    """The logits are stored in `dtype`, and summed in float32."""
    logits = jnp.matmul(x, table if w["transpose_table"] else table.T, preferred_element_type=dtype).astype(jnp.float32)
    logits = w["soft_cap"] * jnp.tanh(logits / w["soft_cap"]) if w["soft_cap"] else logits
    lse = jax.nn.logsumexp(logits, 1)
    losses = lse - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
    losses = losses + w["z_loss"] * lse**2 if w["z_loss"] else losses
    return losses if w["reduction"] == "none" else getattr(losses, w["reduction"])()


def _with_torch(w: Row, torch: Any, x: Any, table: Any, labels: Any) -> Any:
    logits = x @ (table if w["transpose_table"] else table.T)
    logits = w["soft_cap"] * torch.tanh(logits / w["soft_cap"]) if w["soft_cap"] else logits
    return torch.nn.functional.cross_entropy(logits, labels.long(), reduction=w["reduction"])


def _with_quack(w: Row, quack: Any, x: Any, table: Any, labels: Any) -> Any:
    """Its chunked form is the faster, but takes only a sum or a mean."""
    module = importlib.import_module(f"{quack.__name__}.linear_cross_entropy")
    if w["reduction"] != "none":
        chunk = 8192 if w["d"] == 4096 else 4096  # Its default is 4096, and it refuses a chunk of d tokens.
        return module.chunked_linear_cross_entropy(x, table, labels, chunk, reduction=w["reduction"])
    return module.linear_cross_entropy_func(x, table, None, labels, reduction=w["reduction"])


def _case(w: Row) -> Case:
    m, n, d = w["m"], w["n"], w["d"]

    def make(key: jax.Array) -> list[jax.Array]:
        x, table = normals(key, [(m, d), (d, n) if w["transpose_table"] else (n, d)], w["dtype"])
        labels = jax.random.randint(key, (m,), 0, n)
        cotangent = jax.random.uniform(key, (m,) if w["reduction"] == "none" else (), minval=0.5)
        return [x, table * _TABLE_SCALE, labels, *[cotangent] * w["backward"]]

    def passes(loss: Callable[..., Any], x: Any, table: Any, labels: Any, *cotangent: Any) -> Any:
        return case.passes(lambda x, table: loss(x, table, labels), [x, table], *cotangent)

    def ours(api: Any, *inputs: Any, implementation: str | None) -> Any:
        options = {name: w[name] for name in ("reduction", "z_loss", "transpose_table")}
        options |= {"soft_cap": w["soft_cap"] or None, "implementation": implementation}
        return passes(functools.partial(api.linear_cross_entropy, **options), *inputs)

    def peer(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, *inputs: passes(functools.partial(function, w, module), *inputs)

    logits = {"xla": "float32"} | ({} if w["dtype"] == "float32" else {"narrow": w["dtype"]})
    suits_quack = not (w["z_loss"] or w["soft_cap"] or w["transpose_table"] or n % 8)
    return Case(
        make,
        ours,
        xla={name: functools.partial(peer(_with_xla), dtype) for name, dtype in logits.items()},
        torch=None if w["z_loss"] else peer(_with_torch),
        agrees=case.agree_by_norm,
        operations=2 * m * n * d * (1 + 2 * w["backward"]),
        peak_bytes=(12 if w["backward"] else 4) * m * n,
        libraries={"quack": peer(_with_quack)} if suits_quack else {},
    )


BENCHMARK = Benchmark(
    sizes={"m": Key(64, "tokens"), "d": Key(128, "their width"), "n": Key(2048, "the vocabulary")},
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "backward": Key(False, "time both gradients too"),
        "reduction": Key("mean", "of the tokens' losses", ("none", "sum")),
        "soft_cap": Key(0.0, "of the logits, or 0 for none"),
        "z_loss": Key(0.0, "the factor of the squared log-sum-exp"),
        "transpose_table": Key(False, "the table is [d, n]"),
    },
    case=_case,
    reports_memory=True,
)
