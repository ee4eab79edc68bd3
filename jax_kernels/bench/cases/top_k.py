"""top_k's inputs, and how we and the peers compute it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, with_unstable
from jax_kernels.runtime.dtypes import last_value

_SHORT_LENGTH = 1000  # with `uneven`


def distributed(key: jax.Array, w: Row) -> jax.Array:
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


def _unsorted_agrees(values: Any, indices: Any, *theirs: Any) -> jax.Array:
    order = jnp.lexsort((indices, -values if values.dtype.kind not in "iu" else ~values, indices < 0))
    return _selections_agree(*(jnp.take_along_axis(x, order, -1) for x in (values, indices)), *theirs)


def _with_quack(k: int, quack: Any, x: Any) -> Any:
    """It packs each index into the low bits of its value, so it is not exact."""
    return importlib.import_module("quack.topk").topk_fwd(x, k)


def _quack_serves(w: Row) -> bool:
    is_plain = not w["length"] and not w["uneven"] and "float" in w["dtype"]
    return is_plain and w["n"] <= 4096 and w["k"] <= 128 and w["n"].bit_count() == w["k"].bit_count() == 1


def _case(w: Row) -> Case:
    rows, n, k, dtype = w["rows"], w["n"], w["k"], jnp.dtype(w["dtype"])
    last, lengths = last_value(dtype.name, True), np.full(rows, min(w["length"] or n, n), np.int32)
    if w["uneven"]:
        lengths = np.where(np.arange(rows) == rows // 2, lengths, np.minimum(lengths, _SHORT_LENGTH))

    def make(key: jax.Array) -> list[jax.Array]:
        x = distributed(key, w)
        x = ((x + 8 * (dtype.kind == "u")) * 2**24 if dtype.kind in "iu" else x).astype(dtype)
        return [x, jnp.asarray(lengths)] if w["length"] or w["uneven"] else [x]

    def ours(api: Any, x: Any, lengths: Any = None, **options: Any) -> Any:
        return api.top_k(x, k, sorted=w["sorted"], lengths=lengths, **options)

    def xla(x: jax.Array, lengths: Any = None, **options: Any) -> Any:
        x = x if lengths is None else jnp.where(jnp.arange(n) < lengths[:, None], x, np.array(last, dtype))
        return lax.top_k(x, k, **options)

    def with_torch(torch: Any, x: Any, lengths: Any = None) -> Any:
        if lengths is not None:
            x = x.masked_fill(torch.arange(n, device=x.device) >= lengths[:, None], last)
        return torch.topk(x, k, sorted=w["sorted"])

    return Case(
        make=make,
        ours=ours,
        xla=with_unstable(xla),
        torch=None if dtype.kind == "u" else with_torch,
        agrees=_selections_agree if w["sorted"] else _unsorted_agrees,
        unread_bytes=(rows * n - int(lengths.sum())) * dtype.itemsize,
        peak_bytes=20 * rows * n,
        libraries={"quack": functools.partial(_with_quack, k)} if _quack_serves(w) else {},
    )


BENCHMARK = Benchmark(
    sizes={"rows": Key(64, "rows"), "n": Key(2048, "a row's length"), "k": Key(512, "entries to select")},
    keys={
        "dtype": Key("float32", case.DTYPES),
        "distribution": Key("normal", f"the data: {', '.join(case.DISTRIBUTIONS)}, or a .npy or .npz file"),
        "length": Key(0, "every row's length"),
        "uneven": Key(False, f"give all rows but one the length {_SHORT_LENGTH}"),
        "sorted": Key(True, "whether the result must be sorted"),
    },
    k_among="n",
    takes_integers=True,
    case=_case,
)
