"""moe with quantised matrices. Its functions take views (quantized/operation.py)."""

from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.quantized.planning import tunables
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.core.rules import (
    Plan,
)
from jax_kernels.operations.moe import launches
from jax_kernels.operations.moe.definition import MOE, Operands, Options
from jax_kernels.operations.quantized import products
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def check(x: Operands, options: Options, names: Mapping[str, str]) -> None:
    products.check_alike(x.w_in, x.up, names["w_in"], names["up"])
    products.check_weights(x, names, "transpose_w", options.transpose_in)


def _multiply(xp: Backend, views: Mapping[str, Tensor], **options: Any) -> Tensor:
    inputs, formats = products.leaves(views), products.kernel_formats(views["a"], views["b"])
    given = tunables.Options(dtypes.of(views["a"]), transpose_b=True, extras=tuple(inputs)[2:], **formats, **options)
    return xp.launch(tunables.QUANTIZED, list(inputs.values()), given)[0]


def _forward(xp: Backend, x: Operands, options: Options) -> Results:
    """The quantised kernel gathers no rows, so it is given a gathered copy of x."""
    maps = launches.route(xp, x)
    tokens = (maps.entries // x.experts.shape[1]).clip(0, x.x.shape[0] - 1)  # Rows of no expert hold anything.
    rows = xp.take(x.x, xp.cast(tokens, "int64")[:, None], 0)[None]
    first = {"a": rows, "b": x.w_in, "up": x.up, "tables": maps.tables}
    activated = _multiply(xp, first, activation=options.activation, is_halved=x.up is None)
    terms = _multiply(xp, {"a": activated, "b": x.w_out, "tables": maps.tables})
    return [launches.combine(xp, x, maps, terms, launches.readable_weights(xp, x.weights), options.out_dtype)]


def plan(x: Operands, options: Options, devices: int) -> Plan | str:
    for w in (x.w_in, x.w_out):
        if not isinstance(w, QuantizedView) or w.shape[-1] % (8 if w.format.has_nibbles else 16):
            return "the kernels take matrices that are all quantised, with rows of whole multiples of 16 bytes"
    return launches.planner(MOE, _forward)(x, options, devices)
