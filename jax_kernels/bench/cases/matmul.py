"""matmul's inputs, and how we and the peers compute it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals, torch_activation
from jax_kernels.jax.backend import ACTIVATIONS
from jax_kernels.runtime.dtypes import is_fp8


def _case(w: Row) -> Case:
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
        return torch_activation(torch, out, activation)

    return Case(
        make, ours, {"xla": xla}, with_torch, case.is_near, m * n * k * (1 if fp8 else 2), peak_bytes=12 * m * n
    )


BENCHMARK = Benchmark(
    sizes={"m": Key(128, "rows"), "n": Key(2048, "columns"), "k": Key(512, "depth")},
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "transpose_a": Key(False, "a is [k, m]"),
        "transpose_b": Key(False, "b is [n, k]"),
        "bias": Key(False, "add a bias"),
        "activation": Key("", "relu, silu, gelu_tanh or gelu_exact"),
    },
    case=_case,
)
