"""The benchmark of `matmul`: its inputs, and how we and the peers compute it."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.bench import case
from jax_kernels.bench.case import Benchmark, Case, Setting, WorkloadView, normals
from jax_kernels.bench.cases import activations, quantized
from jax_kernels.runtime.dtypes import is_fp8


def _is_bare_product(workload: WorkloadView) -> bool:
    """Whether a workload has none of the settings that the peers' quantised kernels lack."""
    return not any(workload[name] for name in ("bias", "activation", "transpose_a", "zero_points"))


def _quantized_torch_peer(workload: WorkloadView) -> Callable[..., Any] | None:
    """The torch peer for quantized weights, or None if torch has no kernel for the workload.

    torch has kernels for two formats, block-scaled fp8 and int4, and each wants its operands in a layout of its own.
    """
    format_ = quantized.format_of(workload)

    @functools.cache
    def column_major(x: Any) -> Any:
        return x.T.contiguous().T

    def scaled(torch: Any, a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
        return torch._scaled_mm(a, b.T, column_major(a_scales), b_scales.T, out_dtype=torch.bfloat16)

    @functools.cache
    def packed(torch: Any, values: Any, scales: Any) -> tuple[Any, Any]:
        """Repacks int4 weights for torch, whose codes are unsigned, with the high half of a byte first."""
        pairs = importlib.import_module("jax_kernels.torch").Quantized(values, scales, None, format_).parts()[0] ^ 0x88
        scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
        return torch._convert_weight_to_int4pack((pairs << 4) | (pairs >> 4), 8), scales_and_zeros

    def int4(torch: Any, a: Any, values: Any, scales: Any) -> Any:
        weights, scales_and_zeros = packed(torch, values, scales)
        return torch._weight_int4pack_mm(a, weights, format_.block[1], scales_and_zeros)

    if not _is_bare_product(workload) or workload["k"] % 128:
        return None
    if workload["quantize_a"]:
        return scaled if format_.block == (128, 128) else None
    return int4 if format_.dtype == "int4" and format_.block in ((1, 32), (1, 64), (1, 128)) else None


def _humming_peer(workload: WorkloadView) -> dict[str, Callable[..., Any]]:
    """humming's layer for the same format, if it has one. It quantises the same real weights by itself."""
    format_ = quantized.format_of(workload)
    if not _is_bare_product(workload) or workload["quantize_a"] or format_.dtype == "nf4":
        return {}
    rows, length = format_.block
    config: dict[str, Any] = {"dtype": format_.dtype.replace("_", "").removesuffix("fn"), "group_size": length or 0}
    if rows != 1:
        config["group_size_n"] = rows
    if workload["weights"] == "mxfp4":
        config["scale_dtype"] = "float8e8m0"
    elif format_.dtype == "float4_e2m1fn":
        config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}

    @functools.cache
    def layer(dtype: Any, values: Any, scales: Any) -> Any:
        real = importlib.import_module("jax_kernels.torch").Quantized(values, scales, None, format_).dequantize()
        layer_class = importlib.import_module("humming.layer").HummingLayer
        made = layer_class(*real.shape, dict(config), torch_dtype=dtype).cuda()
        made.load_from_unquantized(real.to(dtype))
        made.transform()
        return made

    return {"humming": lambda humming, a, values, scales: layer(a.dtype, values, scales)(a)}


def _case(workload: WorkloadView) -> Case:
    m, n, k = workload["m"], workload["n"], workload["k"]
    activation, has_fp8 = workload["activation"] or None, is_fp8(workload["dtype"])
    transposes = {
        "transpose_a": workload["transpose_a"],
        "transpose_b": workload["transpose_b"] or bool(workload["weights"]),
    }
    out_dtype = "bfloat16" if has_fp8 else workload["dtype"]

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        shapes = [(k, m) if workload["transpose_a"] else (m, k), (n, k) if transposes["transpose_b"] else (k, n)]
        inputs = normals(key, shapes, workload["dtype"])
        if workload["bias"]:
            inputs += normals(key, [(n,)], out_dtype)
        return inputs

    def ours(frontend: Any, a: Any, b: Any, bias: Any = None, **options: Any) -> Any:
        function = activations.activation_for(frontend, activation)
        with frontend.batch_invariant() if workload["invariant"] else contextlib.nullcontext():
            return frontend.matmul(a, b, bias=bias, activation=function, **transposes, **options)

    def oriented(a: Any, b: Any) -> tuple[Any, Any]:
        return a.T if workload["transpose_a"] else a, b.T if transposes["transpose_b"] else b

    def xla(a: jax.Array, b: jax.Array, *bias: jax.Array) -> jax.Array:
        out = jnp.matmul(*oriented(a, b), preferred_element_type=out_dtype)
        return activations.activate(activation, jax.nn, functools.reduce(jnp.add, bias, out))

    @functools.cache
    def unit_scale(torch: Any, device: Any) -> Any:
        return torch.ones((), device=device)

    def with_torch(torch: Any, a: Any, b: Any, bias: Any = None) -> Any:
        a, b = oriented(a, b)
        if has_fp8:
            scale = unit_scale(torch, a.device)
            out = torch._scaled_mm(a, b, scale, scale, bias, out_dtype=torch.bfloat16)
        elif bias is not None and activation in ("relu", "gelu_tanh") and a.is_cuda:
            return torch._addmm_activation(bias, a, b, use_gelu=activation == "gelu_tanh")
        else:
            out = a @ b if bias is None else torch.addmm(bias, a, b)
        return activations.activate(activation, torch.nn.functional, out)

    flops = m * n * k * (1 if has_fp8 or workload["quantize_a"] else 2)
    unquantized = Case(make_inputs, ours, {"xla": xla}, with_torch, case.is_near, flops, peak_bytes=12 * m * n)
    if not workload["weights"]:
        return unquantized
    quantized_case = quantized.quantize_case(
        workload, unquantized, weights=[1], activations=[0] if workload["quantize_a"] else [], has_16_bit_peer=True
    )
    with_peer = dataclasses.replace(
        quantized_case, torch_peer=_quantized_torch_peer(workload), libraries=_humming_peer(workload)
    )
    return quantized.with_product_options(workload, with_peer)


BENCHMARK = Benchmark(
    sizes={"m": Setting(128, "rows"), "n": Setting(2048, "columns"), "k": Setting(512, "depth")},
    options={
        "dtype": Setting("bfloat16", case.DTYPE_HELP),
        "transpose_a": Setting(False, "a is [k, m]"),
        "transpose_b": Setting(False, "b is [n, k]"),
        "bias": Setting(False, "add a bias"),
        "activation": Setting("", ", ".join(activations.NAMES)),
        "invariant": Setting(False, "under batch_invariant"),
        **quantized.PRODUCT_OPTIONS,
        "quantize_a": Setting(False, "beside `weights`, a is fp8 in blocks of 1x128"),
    },
    case=_case,
)
