"""Turns any case into one whose weights, or whose database, are Quantized. Its XLA peer is our plain version."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_kernels
from jax_kernels.bench.case import Case, Key, Row, random_key
from jax_kernels.operations.quantized import Format
from jax_kernels.operations.quantized import array as quantized
from jax_kernels.runtime import dtypes

_KINDS = (*quantized.LARGEST, "mxfp4")
KEYS = {
    "weights": Key("", f"the weights or the database are Quantized [n, k]: {', '.join(_KINDS)}", _KINDS),
    "block": Key("", "the rows and entries that share a scale, such as 1x128; by default a row"),
}
_ACTIVATIONS = Format("float8_e4m3fn", (1, 128))


def block_text(value: object) -> str:
    """From a flag or a suite, where it may be a list."""
    text = "x".join(map(str, value)) if isinstance(value, list) else value
    if not isinstance(text, str) or not re.fullmatch(r"([1-9]\d*x[1-9]\d*)?", text := text.strip().lower()):
        raise ValueError(f"block must be two sizes, such as [1, 128] or 1x128, got {value!r}")
    return text


def check(settings: Mapping[str, Any]) -> None:
    for key in ("block", "quantize_a"):
        if settings.get(key) and not settings["weights"]:
            raise ValueError(f"{key} needs weights too")
    for key in ("backward", "k_first"):
        if settings.get(key) and settings.get("weights"):
            raise ValueError(f"{key} is not timed with weights")


def format_of(w: Row) -> Format:
    is_mx = w["weights"] == "mxfp4"
    block = [int(size) for size in w["block"].split("x")] if w["block"] else (1, 32 if is_mx else None)
    return quantized.format_of("float4_e2m1fn" if is_mx else w["weights"], block)


def case_of(w: Row, plain: Case, weights: Sequence[int], activations: Sequence[int] = ()) -> Case:
    """The inputs at these positions become values, and their scales follow all the others."""
    if not w["weights"]:
        return plain
    formats = dict.fromkeys(activations, _ACTIVATIONS) | dict.fromkeys(weights, format_of(w))
    types = jax.eval_shape(plain.make, jax.eval_shape(random_key))

    def make(key: jax.Array) -> list[jax.Array]:
        inputs = plain.make(key)
        for i, format_ in formats.items():
            inputs[i], scales, _ = jax_kernels.quantize(inputs[i], format_.dtype, block=format_.block).leaves
            exponents = (lax.bitcast_convert_type(scales, jnp.int32) >> 23).astype(jnp.uint8)
            inputs.append(exponents if w["weights"] == "mxfp4" else scales)
        return inputs

    def ours(api: Any, *inputs: Any, **options: Any) -> Any:
        operands = list(inputs[: len(types)])
        for (i, format_), scales in zip(formats.items(), inputs[len(types) :], strict=True):
            padding = -types[i].shape[-1] % quantized.PACKED * format_.has_nibbles
            operands[i] = api.Quantized(inputs[i], scales, None, format_._replace(padding=padding))
        return plain.ours(api, *operands, **options)

    return Case(
        make,
        ours,
        xla={"xla": functools.partial(ours, jax_kernels, implementation="xla")},
        torch=None,
        agrees=plain.agrees,
        operations=plain.operations,
        unread_bytes=plain.unread_bytes * dtypes.bits(format_of(w).dtype) // dtypes.bits(w["dtype"]),
        peak_bytes=plain.peak_bytes + sum(6 * types[i].size for i in formats),
    )
