"""matmul's inputs, and how we and the peers compute it."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Key, Row, normals, torch_activation
from jax_kernels.bench.cases import quantized
from jax_kernels.jax.backend import ACTIVATIONS
from jax_kernels.runtime.dtypes import is_fp8


def _quantized_torch(w: Row) -> Callable[..., Any] | None:
    """torch has kernels for two formats, and each wants its operands in an order of its own."""
    format_ = quantized.format_of(w)

    @functools.cache
    def by_columns(x: Any) -> Any:
        return x.T.contiguous().T

    def scaled(torch: Any, a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
        return torch._scaled_mm(a, b.T, by_columns(a_scales), b_scales.T, out_dtype=torch.bfloat16)

    @functools.cache
    def packed(torch: Any, values: Any, scales: Any) -> tuple[Any, Any]:
        """Its codes are unsigned, with the high half of a byte first."""
        pairs = importlib.import_module("jax_kernels.torch").Quantized(values, scales, None, format_).parts()[0] ^ 0x88
        terms = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
        return torch._convert_weight_to_int4pack((pairs << 4) | (pairs >> 4), 8), terms

    def int4(torch: Any, a: Any, values: Any, scales: Any) -> Any:
        weights, terms = packed(torch, values, scales)
        return torch._weight_int4pack_mm(a, weights, format_.block[1], terms)

    if w["bias"] or w["activation"] or w["transpose_a"] or w["k"] % 128:
        return None
    if w["quantize_a"]:
        return scaled if format_.block == (128, 128) else None
    return int4 if format_.dtype == "int4" and format_.block in ((1, 32), (1, 64), (1, 128)) else None


def _case(w: Row) -> Case:
    m, n, k, activation, fp8 = w["m"], w["n"], w["k"], w["activation"] or None, is_fp8(w["dtype"])
    flags = {"transpose_a": w["transpose_a"], "transpose_b": w["transpose_b"] or bool(w["weights"])}
    out_dtype = "bfloat16" if fp8 else w["dtype"]

    def make(key: jax.Array) -> list[jax.Array]:
        shapes = [(k, m) if w["transpose_a"] else (m, k), (n, k) if flags["transpose_b"] else (k, n)]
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

    operations = m * n * k * (1 if fp8 or w["quantize_a"] else 2)
    plain = Case(make, ours, {"xla": xla}, with_torch, case.is_near, operations, peak_bytes=12 * m * n)
    found = quantized.case_of(w, plain, [1], [0] * w["quantize_a"])
    return found if found is plain else dataclasses.replace(found, torch=_quantized_torch(w))


BENCHMARK = Benchmark(
    sizes={"m": Key(128, "rows"), "n": Key(2048, "columns"), "k": Key(512, "depth")},
    keys={
        "dtype": Key("bfloat16", case.DTYPES),
        "transpose_a": Key(False, "a is [k, m]"),
        "transpose_b": Key(False, "b is [n, k]"),
        "bias": Key(False, "add a bias"),
        "activation": Key("", "relu, silu, gelu_tanh or gelu_exact"),
        **quantized.KEYS,
        "quantize_a": Key(False, "beside `weights`, a is fp8 in blocks of 1x128"),
    },
    case=_case,
)
