"""Brings a flat layer to the sizes and dtypes that the kernels take, and its gradients back.

The kernels take d and n in multiples of ALIGNMENT. Along d, zeros change no result. Along n, the down matrices get rows
of zeros, but the first matrices repeat their last column, since a function may give NaN at zero, and zeros would not
cancel that. Where one array holds the gate and up, it then becomes a pair.
"""

from collections.abc import Mapping

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Names, present
from jax_kernels.operations.core.operation import Options as VjpOptions
from jax_kernels.operations.moe import layouts
from jax_kernels.operations.moe.definition import BIASES, DERIVATIVE, MATRICES, Operands, Options
from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor

ALIGNMENT = 8
KERNEL_DTYPES = ("bfloat16", "float16")
# For each operand that may hold the gate's columns and up's, the operand that holds up's alone.
_UP_OF = {"w_in": "up", "b_in": "b_up"}


def expert_width(x: Operands, options: Options) -> Extent:
    """The hidden width of an expert, n."""
    return x.w_out.shape[2 if options.transpose_out else 1]


def with_zeros(xp: Backend, x: Tensor, axis: int = -1) -> Tensor:
    """Pads one of the last two axes with zeros."""
    if not (count := -x.shape[axis] % ALIGNMENT):
        return x
    return xp.pad(x, 0, count) if axis == -1 else xp.pad(x, count, 0)


def with_repeats(xp: Backend, x: Tensor, axis: int = -1) -> Tensor:
    """Pads one of the last two axes with copies of its last entry."""
    if not (count := -x.shape[axis] % ALIGNMENT):
        return x
    return xp.concatenate([x, *[x[..., -1:] if axis == -1 else x[..., -1:, :]] * count], axis)


def _becomes_pair(x: Operands, options: Options) -> bool:
    return x.up is None and options.layout != "ungated" and expert_width(x, options) % ALIGNMENT != 0


def _padded(xp: Backend, x: Operands, options: Options) -> Operands:
    named = present(x)
    if _becomes_pair(x, options):
        for name in [name for name in _UP_OF if name in named]:
            is_transposed = name == "w_in" and options.transpose_in
            named[name], named[_UP_OF[name]] = layouts.parted(named[name], options.layout, is_transposed)
    d_axis, n_axis = (-1, -2) if options.transpose_in else (-2, -1)
    for name, array in named.items():
        if name in ("w_in", "up"):
            named[name] = with_repeats(xp, with_zeros(xp, array, d_axis), n_axis)
        elif name in ("b_in", "b_up"):
            named[name] = with_repeats(xp, array)
        elif name == "w_out":
            named[name] = with_zeros(xp, with_zeros(xp, array), -2)
        elif name in ("x", "b_out"):
            named[name] = with_zeros(xp, array)
    return Operands(**named)


def for_kernels(xp: Backend, x: Operands, options: Options) -> tuple[Operands, str]:
    """Gives the layer as the kernels take it, and the layout that it then has. `x` may be the VJP's operands."""
    layer, layout = DERIVATIVE.primal_operands(x), "halves" if _becomes_pair(x, options) else options.layout
    vectors = {name: array for name, array in present(layer).items() if name in ("weights", *BIASES)}
    layer = layer._replace(
        **{name: xp.cast(array, "float32") for name, array in vectors.items() if dtypes.of(array) not in KERNEL_DTYPES}
    )
    if isinstance(layer.w_in, QuantizedView):  # Its plan has made sure that nothing needs padding.
        return layer, layout
    return Operands(**{name: xp.dense(array) for name, array in present(_padded(xp, layer, options)).items()}), layout


def wanted_of_padded(x: Operands, options: VjpOptions) -> Names:
    """The operands of the padded layer whose gradients make up those that are wanted."""
    of_up = [_UP_OF[name] for name in options.wanted if name in _UP_OF and _becomes_pair(x, options)]
    return (*options.wanted, *of_up)


def unpadded(xp: Backend, x: Operands, options: VjpOptions, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of a layer's operands, from those of the padded layer's."""
    d, n, is_pair = x.x.shape[1], expert_width(x, options), x.up is not None or _becomes_pair(x, options)
    width, found = n if is_pair or options.layout == "ungated" else 2 * n, {}
    for name, gradient in gradients.items():
        if name in MATRICES:
            rows, columns = (n, d) if name == "w_out" else (d, width)
            is_transposed = name in options.transposed_gradients
            found[name] = gradient[:, :columns, :rows] if is_transposed else gradient[:, :rows, :columns]
        elif name in ("b_in", "b_up"):
            found[name] = gradient[:, :width]
        elif name in ("x", "b_out"):
            found[name] = gradient[:, :d]
        else:
            found[name] = gradient
    if _becomes_pair(x, options):
        for name in [name for name in _UP_OF if name in found]:
            parts = [found[name], found.pop(_UP_OF[name])]
            found[name] = layouts.joined(xp, parts, options.layout, name in options.transposed_gradients)
    return found
