"""Turns any case into one whose weights, or whose database, are `Quantized`.

Its XLA peer is our own operation with `implementation="xla"`. The peer "narrow" is XLA on 16-bit weights.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_kernels
from jax_kernels.bench.case import Case, Setting, WorkloadView, agree_by_norm
from jax_kernels.operations.quantized import Format
from jax_kernels.operations.quantized import array as quantized
from jax_kernels.runtime import dtypes

_WEIGHT_TYPES = (*quantized.LARGEST_VALUE, "mxfp4")
OPTIONS = {
    "weights": Setting(
        "", f"the weights or the database are Quantized [n, k]: {', '.join(_WEIGHT_TYPES)}", _WEIGHT_TYPES
    ),
    "block": Setting("", "the rows and entries that share a scale, such as 1x128; by default a row"),
    "zero_points": Setting(False, "each block also has a zero point"),
}
PRODUCT_OPTIONS = OPTIONS | {
    "fp8": Setting(False, "round the activations to fp8, by compute_dtype"),
    "frozen": Setting(False, "time the activations' gradient too"),
}
_LARGEST_ZERO_POINT = 3  # It is well within the range of every format's values.


def block_text(value: object) -> str:
    """Checks the setting `block` and gives it as text, such as "1x128". In a suite it may be a list of two sizes."""
    text = "x".join(map(str, value)) if isinstance(value, list) else value
    if not isinstance(text, str) or not re.fullmatch(r"([1-9]\d*x[1-9]\d*)?", text := text.strip().lower()):
        raise ValueError(f"block must be two sizes, such as [1, 128] or 1x128, got {value!r}")
    return text


def check(settings: Mapping[str, Any]) -> None:
    """Raises ValueError if a setting needs quantized weights and there are none, or cannot be used with them."""
    for key in ("block", "zero_points", "quantize_a", "fp8", "frozen"):
        if settings.get(key) and not settings["weights"]:
            raise ValueError(f"{key} needs weights too")
    for key in ("backward", "k_first", "index"):
        if settings.get(key) and settings.get("weights"):
            raise ValueError(f"{key} is not timed with weights")


def format_of(workload: WorkloadView) -> Format:
    is_mx = workload["weights"] == "mxfp4"
    block = [int(size) for size in workload["block"].split("x")] if workload["block"] else (1, 32 if is_mx else None)
    return quantized.format_of("float4_e2m1fn" if is_mx else workload["weights"], block)


def quantize_case(
    workload: WorkloadView,
    unquantized: Case,
    weights: Sequence[int],
    activations: Sequence[int] = (),
    has_16_bit_peer: bool = False,
) -> Case:
    """Quantizes a case's inputs at the positions `weights` and `activations`, if the workload asks for that.

    Each such input is replaced by its quantized values, and its scales are appended after all the original inputs.
    Any zero points come last. With `has_16_bit_peer`, the XLA peer of `unquantized` is timed too, as "narrow".
    """
    if not workload["weights"]:
        return unquantized
    formats = dict.fromkeys(activations, quantized.ACTIVATION_FORMAT) | dict.fromkeys(weights, format_of(workload))
    types = unquantized.inputs()

    def make_inputs(key: jax.Array) -> list[jax.Array]:
        inputs = unquantized.make_inputs(key)
        for i, format_ in formats.items():
            inputs[i], scales, _ = jax_kernels.quantize(inputs[i], format_.dtype, block=format_.block).leaves
            exponents = (lax.bitcast_convert_type(scales, jnp.int32) >> 23).astype(jnp.uint8)  # the bits of e8m0
            inputs.append(exponents if workload["weights"] == "mxfp4" else scales)
        if workload["zero_points"]:
            limits = -_LARGEST_ZERO_POINT, _LARGEST_ZERO_POINT + 1
            inputs += [
                jax.random.randint(jax.random.fold_in(key, i), scales.shape, *limits, jnp.int8)
                for i, scales in zip(weights, inputs[-len(weights) :], strict=True)
            ]
        return inputs

    def ours(frontend: Any, *inputs: Any, **options: Any) -> Any:
        operands, appended = list(inputs[: len(types)]), inputs[len(types) :]
        zero_points = dict(zip(weights, appended[len(formats) :], strict=False))
        for (i, format_), scales in zip(formats.items(), appended, strict=False):
            padding = -types[i].shape[-1] % quantized.NIBBLES_PER_PACK if format_.has_nibbles else 0
            operands[i] = frontend.Quantized(inputs[i], scales, zero_points.get(i), format_._replace(padding=padding))
        return unquantized.ours(frontend, *operands, **options)

    quantized_bits = dtypes.bits(format_of(workload).dtype)
    return Case(
        make_inputs,
        ours,
        xla_peers={"xla": functools.partial(ours, jax_kernels, implementation="xla")},
        torch_peer=None,
        agrees=unquantized.agrees,
        flops=unquantized.flops,
        unread_bytes=unquantized.unread_bytes * quantized_bits // dtypes.bits(workload["dtype"]),
        peak_bytes=unquantized.peak_bytes + sum(6 * types[i].size for i in formats),
        unquantized=unquantized if has_16_bit_peer else None,
    )


def _with_gradient(layer: Callable[..., Any], x: Any, *others: Any) -> Any:
    """A layer's result, and the gradient of its activations. The result stands in for its own cotangent."""
    if isinstance(x, jax.Array):
        out, pull_back = jax.vjp(lambda x: layer(x, *others), x)
        return out, *pull_back(out)
    (out := layer(leaf := x.detach().requires_grad_(), *others)).backward(out.detach())
    return out.detach(), leaf.grad


def with_product_options(workload: WorkloadView, product: Case) -> Case:
    """Applies the further settings in PRODUCT_OPTIONS to a quantised product, whose first input is the activations."""
    if not (workload["fp8"] or workload["frozen"]):
        return product

    def ours(frontend: Any, *inputs: Any, **options: Any) -> Any:
        if workload["fp8"]:
            options["compute_dtype"] = "float8_e4m3fn"
        layer = functools.partial(product.ours, frontend, **options)
        return _with_gradient(layer, *inputs) if workload["frozen"] else layer(*inputs)

    unquantized, flops = product.unquantized, product.flops
    if workload["fp8"]:  # fp8 has twice the rate of 16 bits.
        flops /= 2
    if workload["frozen"]:  # The gradient takes the same products again, in 16 bits.
        flops += product.flops
    if unquantized and workload["frozen"]:
        peer = functools.partial(_with_gradient, unquantized.xla_peers["xla"])
        unquantized = dataclasses.replace(unquantized, xla_peers={"xla": peer})
    return dataclasses.replace(
        product,
        ours=ours,
        xla_peers={"xla": functools.partial(ours, jax_kernels, implementation="xla")},
        torch_peer=None,
        libraries={},
        unquantized=unquantized,
        agrees=agree_by_norm,
        flops=flops,
    )
