"""moe with quantised matrices. Its functions take views (quantized/operation.py)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_kernels.kernels.moe.planning import products as moe_products
from jax_kernels.kernels.quantized.planning import layer, tunables
from jax_kernels.kernels.quantized.planning.tunables import QUANTIZED
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operation, Results
from jax_kernels.operations.moe.definition import DERIVATIVE, MATRICES, MOE, Operands, Options
from jax_kernels.operations.quantized import products, quantize
from jax_kernels.operations.quantized.array import ACTIVATION_FORMAT
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor
from jax_kernels.runtime.tunable import Tunable


def check(x: Operands, options: Options, names: Mapping[str, str]) -> None:
    for name in MATRICES:
        if getattr(getattr(x, name), "order", None) is not None:
            raise ValueError(f"moe takes no Quantized that has an order, as {names[name]} does. ragged_dot takes one")
    products.check_alike(x.w_in, x.up, names["w_in"], names["up"])
    products.check_weights(x, names, "transpose_w", options.transpose_in)


def _has_aligned_rows(w: QuantizedView) -> bool:
    """Whether the rows of the values, and those of the activations, are whole multiples of 16 bytes.

    Rows of 4-bit values are stored with padding, so there only the activations matter.
    """
    return bool(w.shape[-1] % (8 if w.format.has_nibbles else 16) == 0)


def refusal(x: Operands, options: Options, operation: Operation) -> str | None:
    """Says why the kernels cannot serve an operation of a layer that has a quantised matrix, if they cannot."""
    matrices = x.w_in, x.w_out
    if not any(isinstance(w, QuantizedView) for w in matrices):
        return None
    if not all(isinstance(w, QuantizedView) and _has_aligned_rows(w) for w in matrices):
        return "the kernels take matrices that are all quantised, with rows of whole multiples of 16 bytes"
    if options.compute_dtype and (operation is not MOE or x.b_in is not None or options.layout == "interleaved"):
        return "the layer's kernels round their activations only in inference, with no b_in and no interleaved layout"
    if operation is DERIVATIVE.vjp and not all(products.reads_transposed(x.x, w) for w in matrices):
        return "the kernels of the backward pass take bfloat16, and rows of whole multiples of 16 bytes"
    return None


def rounded_tokens(xp: Backend, x: Tensor, entries: Tensor, experts_per_token: int) -> QuantizedView:
    """The tokens in fp8. The first product gathers their values, and gets their scales in the order of its own rows."""
    values, scales = quantize.launch(xp, x)
    tokens = (entries // experts_per_token).clip(0, x.shape[1] - 1)  # The rows past the last expert's are undefined.
    return QuantizedView(values, xp.take(scales, tokens[None, :, None], 1), None, ACTIVATION_FORMAT, dtypes.of(x))


def multiply(
    xp: Backend, tunable: Tunable[Any], inputs: Mapping[str, Tensor], product: moe_products.Options
) -> Results:
    """Launches a quantised kernel in place of one of the layer's products, and gives what that would give."""
    a, b, is_up = inputs["a"], inputs["b"], tunable is moe_products.UP
    renamed = {layer.INPUT_NAMES.get(name, name): x for name, x in inputs.items() if name not in ("entries", "next_b")}
    leaves = products.leaves(renamed)
    if "next_b" in inputs:
        leaves["next_b"] = inputs["next_b"].values
    if "entries" in inputs:
        leaves["entries"] = inputs["entries"]
    options = tunables.Options(
        dtypes.of(a),
        transpose_b=product.transpose_b,
        activation=product.activation,
        extras=tuple(leaves)[2:],
        is_halved=is_up and not product.is_pair and product.arity == 2,
        is_interleaved=is_up and product.layout == "interleaved",
        experts_per_token=product.experts_per_token,
        **products.kernel_formats(a, b),
    )
    if tunable is moe_products.GATE_BACKWARD:
        options = layer.BackwardOptions(**vars(options), layout=product.layout, is_pair=product.is_pair)
        *gradients, sums = xp.launch(layer.GATE_BACKWARD, list(leaves.values()), options)
        return [None, sums, *gradients]
    if is_up and isinstance(a, QuantizedView):
        values, scales = xp.launch(layer.ROUNDING_UP, list(leaves.values()), options)
        return [dataclasses.replace(a, values=values, scales=scales)]
    if "experts" in inputs:
        return xp.launch(layer.FEW_TOKENS, list(leaves.values()), options)
    return xp.launch(layer.SAVING_UP if product.saves_pre_activations else QUANTIZED, list(leaves.values()), options)
