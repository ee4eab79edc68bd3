"""top_k's inputs, and how we and the peers compute it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, with_unstable
from jax_kernels.runtime.dtypes import last_value


def _distributed(key: jax.Array, w: Row) -> jax.Array:
    shape, n, distribution = (w["rows"], w["n"]), w["n"], w["distribution"]
    x = jax.random.normal(key, shape)
    if distribution == "sorted":
        return jnp.cumsum(jnp.abs(x), axis=1) * (10 / n) - 4
    if distribution == "constant":
        return jnp.ones(shape)
    if distribution == "clustered":
        return jax.random.uniform(key, shape, minval=1, maxval=1.24)
    if distribution == "masked":
        return jnp.where(jax.random.uniform(jax.random.fold_in(key, 1), shape) < 3 / n, x, -jnp.inf)
    saved = w.saved_array()
    return x if saved is None else jnp.resize(np.array(saved.flat[: x.size], np.float32), shape)


def _selections_agree(values: Any, indices: Any, their_values: Any, their_indices: Any) -> jax.Array:
    """`lax.top_k` has no `lengths`, so its indices in the slots that we leave empty do not count."""
    return jnp.array_equal(values, their_values, equal_nan=True) & jnp.all((indices == their_indices) | (indices < 0))


def _case(w: Row) -> Case:
    rows, n, k, dtype = w["rows"], w["n"], w["k"], jnp.dtype(w["dtype"])
    length, last = min(w["length"] or n, n), last_value(dtype.name, True)

    def make(key: jax.Array) -> list[jax.Array]:
        x = _distributed(key, w)
        x = ((x + 8 * (dtype.kind == "u")) * 2**24 if dtype.kind in "iu" else x).astype(dtype)
        return [x, jnp.full(rows, length, jnp.int32)] if w["length"] else [x]

    def ours(api: Any, x: Any, lengths: Any = None, **options: Any) -> Any:
        return api.top_k(x, k, lengths=lengths, **options)

    def xla(x: jax.Array, lengths: Any = None, **options: Any) -> Any:
        x = x if lengths is None else jnp.where(jnp.arange(n) < lengths[:, None], x, np.array(last, dtype))
        return lax.top_k(x, k, **options)

    def with_torch(torch: Any, x: Any, lengths: Any = None) -> Any:
        if lengths is not None:
            x = x.masked_fill(torch.arange(n, device=x.device) >= lengths[:, None], last)
        return torch.topk(x, k)

    unread = rows * (n - length) * dtype.itemsize
    return Case(
        make,
        ours,
        with_unstable(xla),
        None if dtype.kind == "u" else with_torch,
        _selections_agree,
        0,
        unread,
        20 * rows * n,
    )


BENCHMARK = Benchmark(
    sizes={"rows": Key(64, "rows"), "n": Key(2048, "a row's length"), "k": Key(512, "entries to select")},
    keys={
        "dtype": Key("float32", case.DTYPES),
        "distribution": Key("normal", f"the data: {', '.join(case.DISTRIBUTIONS)}, or a .npy or .npz file"),
        "length": Key(0, "every row's length"),
    },
    k_among="n",
    takes_integers=True,
    case=_case,
)
