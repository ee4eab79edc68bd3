"""The benchmark of `top_k`: its inputs, and how we and the peers compute it."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, with_unstable_top_k
from jax_kernels.runtime.dtypes import last_value

_SHORT_LENGTH = 1000  # the length of all rows but one, under the setting `uneven`
_QUACK_MAX_N, _QUACK_MAX_K = 4096, 128  # Its top-k takes only powers of two up to these.


def generate_rows(key: jax.Array, workload: WorkloadView) -> jax.Array:
    """A float32 array of shape [rows, n] with the workload's distribution, or with the values of its saved array."""
    shape, n, distribution = (workload["rows"], workload["n"]), workload["n"], workload["distribution"]
    x = jax.random.normal(key, shape)
    if distribution == "sorted":
        return jnp.cumsum(jnp.abs(x), axis=1) * (10 / n) - 4
    if distribution == "constant":
        return jnp.ones(shape)
    if distribution == "clustered":
        return jax.random.uniform(key, shape, minval=1, maxval=1.24)
    if distribution == "masked":
        return jnp.where(jax.random.uniform(jax.random.fold_in(key, 1), shape) < 3 / n, x, -jnp.inf)
    saved = workload.saved_array()
    return x if saved is None else jnp.resize(np.array(saved.flat[: x.size], np.float32), shape)


def _selections_agree(values: Any, indices: Any, their_values: Any, their_indices: Any) -> jax.Array:
    """Whether values and indices are equal. `lax.top_k` has no `lengths`, so our empty slots' indices are ignored."""
    return jnp.array_equal(values, their_values, equal_nan=True) & jnp.all((indices == their_indices) | (indices < 0))


def _unsorted_agrees(values: Any, indices: Any, *theirs: Any) -> jax.Array:
    """Whether our unsorted selection, once sorted, equals the reference's."""
    order = jnp.lexsort((indices, -values if values.dtype.kind not in "iu" else ~values, indices < 0))
    return _selections_agree(*(jnp.take_along_axis(x, order, -1) for x in (values, indices)), *theirs)


def _with_quack(k: int, quack: Any, x: Any) -> Any:
    """quack's top-k, which packs each index into the low bits of its value, and so is not exact."""
    return importlib.import_module("quack.topk").topk_fwd(x, k)


def _suits_quack(workload: WorkloadView) -> bool:
    is_plain = not workload["length"] and not workload["uneven"] and "float" in workload["dtype"]
    n, k = workload["n"], workload["k"]
    return is_plain and n <= _QUACK_MAX_N and k <= _QUACK_MAX_K and n.bit_count() == k.bit_count() == 1


def _case(workload: WorkloadView) -> Case:
    rows, n, k, dtype = workload["rows"], workload["n"], workload["k"], jnp.dtype(workload["dtype"])
    fill_value, lengths = last_value(dtype.name, True), np.full(rows, min(workload["length"] or n, n), np.int32)
    if workload["uneven"]:
        lengths = np.where(np.arange(rows) == rows // 2, lengths, np.minimum(lengths, _SHORT_LENGTH))

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        x = generate_rows(key, workload)
        if dtype.kind in "iu":
            offset = 8 if dtype.kind == "u" else 0  # It makes the values positive.
            x = (x + offset) * 2**24
        x = x.astype(dtype)
        return [x, jnp.asarray(lengths)] if workload["length"] or workload["uneven"] else [x]

    def ours(frontend: Any, x: Any, lengths: Any = None, **options: Any) -> Any:
        return frontend.top_k(x, k, sorted=workload["sorted"], lengths=lengths, **options)

    def xla(x: jax.Array, lengths: Any = None, **options: Any) -> Any:
        x = x if lengths is None else jnp.where(jnp.arange(n) < lengths[:, None], x, np.array(fill_value, dtype))
        return lax.top_k(x, k, **options)

    def with_torch(torch: Any, x: Any, lengths: Any = None) -> Any:
        if lengths is not None:
            x = x.masked_fill(torch.arange(n, device=x.device) >= lengths[:, None], fill_value)
        return torch.topk(x, k, sorted=workload["sorted"])

    return Case(
        make_inputs=make_inputs,
        ours=ours,
        xla_peers=with_unstable_top_k(xla),
        torch_peer=None if dtype.kind == "u" else with_torch,
        agrees=_selections_agree if workload["sorted"] else _unsorted_agrees,
        unread_bytes=(rows * n - int(lengths.sum())) * dtype.itemsize,
        peak_bytes=20 * rows * n,
        libraries={"quack": functools.partial(_with_quack, k)} if _suits_quack(workload) else {},
    )


BENCHMARK = Benchmark(
    sizes={"rows": Setting(64, "rows"), "n": Setting(2048, "a row's length"), "k": Setting(512, "entries to select")},
    options={
        "dtype": Setting("float32", case.DTYPE_HELP),
        "distribution": Setting("normal", f"the data: {', '.join(case.DISTRIBUTIONS)}, or a .npy or .npz file"),
        "length": Setting(0, "every row's length"),
        "uneven": Setting(False, f"give all rows but one the length {_SHORT_LENGTH}"),
        "sorted": Setting(True, "whether the result must be sorted"),
    },
    k_at_most="n",
    takes_integers=True,
    case=_case,
)
