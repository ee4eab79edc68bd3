"""Each operation's inputs, and how we and the peers compute it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_kernels.bench.case import Case, is_near, normals
from jax_kernels.bench.workload import Workload
from jax_kernels.ops.product_xla import ACTIVATIONS, is_fp8
from jax_kernels.ops.top_k_xla import last_value


def _with_unstable(xla: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """From jax 0.11 on, `lax.top_k` has a faster form that gives up the order of ties."""
    has_it = "is_stable" in inspect.signature(lax.top_k).parameters
    return {"xla": xla} | ({"unstable": functools.partial(xla, is_stable=False)} if has_it else {})


def _distributed(key: jax.Array, w: Workload) -> jax.Array:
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


def _top_k(w: Workload) -> Case:
    rows, n, k, dtype = w["rows"], w["n"], w["k"], jnp.dtype(w["dtype"])
    length = min(w["length"] or n, n)

    def make(key: jax.Array) -> list[jax.Array]:
        x = _distributed(key, w)
        x = ((x + 8 * (dtype.kind == "u")) * 2**24 if dtype.kind in "iu" else x).astype(dtype)
        return [x, jnp.full(rows, length, jnp.int32)] if w["length"] else [x]

    def ours(api: Any, x: Any, lengths: Any = None, **options: Any) -> Any:
        return api.top_k(x, k, lengths=lengths, **options)

    def xla(x: jax.Array, lengths: Any = None, **options: Any) -> Any:
        x = x if lengths is None else jnp.where(jnp.arange(n) < lengths[:, None], x, last_value(dtype, True))
        return lax.top_k(x, k, **options)

    def with_torch(torch: Any, x: Any, lengths: Any = None) -> Any:
        if lengths is not None:
            x = x.masked_fill(torch.arange(n, device=x.device) >= lengths[:, None], last_value(dtype, True).item())
        return torch.topk(x, k)

    unread = rows * (n - length) * dtype.itemsize
    return Case(
        make,
        ours,
        _with_unstable(xla),
        None if dtype.kind == "u" else with_torch,
        _selections_agree,
        0,
        unread,
        20 * rows * n,
    )


def _torch_activation(torch: Any, x: Any, name: str | None) -> Any:
    if name and name.startswith("gelu"):
        return torch.nn.functional.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")
    return getattr(torch.nn.functional, name)(x) if name else x


def _matmul(w: Workload) -> Case:
    m, n, k, activation, fp8 = w["m"], w["n"], w["k"], w["activation"] or None, is_fp8(w["dtype"])
    flags = {key: w[key] for key in ("transpose_a", "transpose_b")}
    out_dtype = "bfloat16" if fp8 else w["dtype"]

    def make(key: jax.Array) -> list[jax.Array]:
        shapes = [(k, m) if w["transpose_a"] else (m, k), (n, k) if w["transpose_b"] else (k, n)]
        return normals(key, shapes, w["dtype"]) + normals(key, [(n,)], out_dtype)[: w["bias"]]

    def ours(api: Any, a: Any, b: Any, bias: Any = None, **options: Any) -> Any:
        return api.matmul(a, b, bias=bias, activation=activation, **flags, **options)

    def oriented(a: Any, b: Any) -> tuple[Any, Any]:
        return a.T if w["transpose_a"] else a, b.T if w["transpose_b"] else b

    def xla(a: jax.Array, b: jax.Array, *bias: jax.Array) -> jax.Array:
        out = jnp.matmul(*oriented(a, b), preferred_element_type=out_dtype)
        return ACTIVATIONS[activation](functools.reduce(jnp.add, bias, out))

    @functools.cache
    def one(torch: Any, device: Any) -> Any:
        return torch.ones((), device=device)

    def with_torch(torch: Any, a: Any, b: Any, bias: Any = None) -> Any:
        a, b = oriented(a, b)
        if fp8:
            out = torch._scaled_mm(a, b, one(torch, a.device), one(torch, a.device), bias, out_dtype=torch.bfloat16)
        elif bias is not None and activation in ("relu", "gelu_tanh") and a.is_cuda:
            return torch._addmm_activation(bias, a, b, use_gelu=activation == "gelu_tanh")
        else:
            out = a @ b if bias is None else torch.addmm(bias, a, b)
        return _torch_activation(torch, out, activation)

    return Case(make, ours, {"xla": xla}, with_torch, is_near, m * n * k * (1 if fp8 else 2), peak_bytes=12 * m * n)


def _gated_matmul(w: Workload) -> Case:
    m, n, k, activation, fp8 = w["m"], w["n"], w["k"], w["activation"] or None, is_fp8(w["dtype"])
    multiply = functools.partial(jnp.matmul, preferred_element_type="bfloat16" if fp8 else None)
    return Case(
        make=lambda key: normals(key, [(m, k), (k, n), (k, n)], w["dtype"]),
        ours=lambda api, *inputs, **options: api.gated_matmul(*inputs, activation=activation, **options),
        xla={"xla": lambda x, gate, up: ACTIVATIONS[activation](multiply(x, gate)) * multiply(x, up)},
        torch=lambda torch, x, gate, up: _torch_activation(torch, x @ gate, activation) * (x @ up),
        agrees=is_near,
        operations=m * n * k * (2 if fp8 else 4),
        peak_bytes=16 * m * n,
    )


def _ragged_dot(w: Workload) -> Case:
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
        return jnp.array([is_near(*pair) for pair in zip(results[:half], results[half:], strict=True)]).all()

    operations = 2 * m * n * k * (1 + w["backward"])
    unread = int(np.sum(sizes == 0)) * k * n * jnp.dtype(w["dtype"]).itemsize
    return Case(make, ours, {"xla": xla}, with_torch, agrees, operations, unread, 2 * groups * m * (n + k))


def _searches_agree(scores: Any, indices: Any, their_scores: Any, their_indices: Any) -> jax.Array:
    """Scores that differ by a rounding may swap places, so nearly all the indices must be the same."""
    return is_near(scores, their_scores) & (jnp.mean(indices == their_indices) >= 0.99)


def _matmul_top_k(w: Workload) -> Case:
    m, n, d, k = w["m"], w["n"], w["d"], w["k"]

    def make(key: jax.Array) -> list[jax.Array]:
        queries, distinct = normals(key, [(m, d), (-(-n // w["repeats"]), d)], w["dtype"])
        return [queries, jnp.repeat(distinct, w["repeats"], 0)[:n]]

    def xla(queries: jax.Array, database: jax.Array, **options: Any) -> Any:
        scores = jnp.matmul(queries, database.T, precision="highest", preferred_element_type=jnp.float32)
        return lax.top_k(scores, k, **options)

    def with_torch(torch: Any, queries: Any, database: Any) -> Any:
        if queries.is_cuda and queries.dtype != torch.float32:
            return torch.mm(queries, database.T, out_dtype=torch.float32).topk(k)
        return (queries.float() @ database.T.float()).topk(k)

    return Case(
        make=make,
        ours=lambda api, *inputs, **options: api.matmul_top_k(*inputs, k, **options),
        xla=_with_unstable(xla),
        torch=with_torch,
        agrees=_searches_agree,
        operations=2 * m * n * d,
        peak_bytes=24 * m * n,
    )


_BUILDERS: dict[str, Callable[[Workload], Case]] = {
    "top_k": _top_k,
    "matmul": _matmul,
    "gated_matmul": _gated_matmul,
    "ragged_dot": _ragged_dot,
    "matmul_top_k": _matmul_top_k,
}


def case_of(workload: Workload) -> Case:
    return _BUILDERS[workload.op](workload)
