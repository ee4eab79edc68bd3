"""moe with quantised matrices. Its functions take views (quantized/operation.py)."""

from collections.abc import Mapping

from jax_kernels.kernels.moe.planning import products as moe_products
from jax_kernels.kernels.quantized.planning import tunables
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.moe.definition import MATRICES, Operands, Options
from jax_kernels.operations.quantized import products
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor


def check(x: Operands, options: Options, names: Mapping[str, str]) -> None:
    for name in MATRICES:
        if getattr(getattr(x, name), "order", None) is not None:
            raise ValueError(f"moe takes no Quantized that has an order, as {names[name]} does. ragged_dot takes one")
    products.check_alike(x.w_in, x.up, names["w_in"], names["up"])
    products.check_weights(x, names, "transpose_w", options.transpose_in)


def refusal(x: Operands, options: Options) -> str | None:
    """Says why the kernels cannot serve a layer that has a quantised matrix, if they cannot."""
    matrices = x.w_in, x.w_out
    if not any(isinstance(w, QuantizedView) for w in matrices):
        return None
    if options.compute_dtype:
        return "the layer's kernels do not round their activations"
    if all(isinstance(w, QuantizedView) and w.shape[-1] % (8 if w.format.has_nibbles else 16) == 0 for w in matrices):
        return None
    return "the kernels take matrices that are all quantised, with rows of whole multiples of 16 bytes"


def multiply(xp: Backend, inputs: Mapping[str, Tensor], product: moe_products.Options) -> Results:
    """Launches the quantised kernel in place of the layer's UP or DOWN, given the inputs and the options of that."""
    a, b, is_up = inputs["a"], inputs["b"], bool(product.gathered)
    others = {name: inputs.get(name) for name in ("tables", "bias", "up_bias")}
    leaves = products.leaves({"a": a, "b": b, "up": inputs.get("second_b"), **others})
    if is_up:
        leaves["entries"] = inputs["entries"]
    options = tunables.Options(
        dtypes.of(a),
        transpose_b=True,
        activation=product.activation,
        extras=tuple(leaves)[2:],
        is_halved=is_up and not product.is_pair and product.arity == 2,
        is_interleaved=is_up and product.layout == "interleaved",
        experts_per_token=product.experts_per_token if is_up else 0,
        **products.kernel_formats(a, b),
    )
    return xp.launch(tunables.QUANTIZED, list(leaves.values()), options)
