"""Where the pre-activations lie among the columns of `w_in`, and so of its bias, its product and their gradients."""

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.runtime.shapes import Tensor

LAYOUTS = ("halves", "interleaved", "ungated")


def parted(x: Tensor, layout: str, transposed: bool = False) -> list[Tensor]:
    """The gate's columns and up's, or all the columns if there is no gate. Where x is transposed, they are its rows."""
    if transposed:
        return [part.mT for part in parted(x.mT, layout)]
    if layout == "ungated":
        return [x]
    if layout == "interleaved":
        return [x[..., 0::2], x[..., 1::2]]
    return [x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]]


def joined(xp: Backend, parts: Results, layout: str, transposed: bool = False) -> Tensor:
    """The array whose gate's columns and up's are these parts, or the one part if there is no gate."""
    if layout == "ungated":
        return parts[0]
    if layout == "halves":
        return xp.concatenate(parts, -2 if transposed else -1)
    *leading, rows, columns = parts[0].shape
    if transposed:
        return xp.concatenate(parts, -1).reshape(*leading, 2 * rows, columns)
    return xp.concatenate([part[..., None] for part in parts], -1).reshape(*leading, rows, 2 * columns)
