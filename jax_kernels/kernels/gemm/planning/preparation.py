"""How a product is put to the kernel: which axes fold, and which operands must be copied first.

The product has operands of one rank, with batch dimensions that broadcast. The kernel takes one batch
dimension, and matrices whose rows are whole multiples of 16 bytes; for fp8, rows that run along K.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_kernels.kernels.gemm.planning.dense import FP8, VECTORS, Options
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.runtime.backend import Backend, Tensor
from jax_kernels.runtime.tunable import Array, Call


@dataclasses.dataclass(frozen=True)
class Steps:
    """What turns an operand into the kernel's input, in this order. Most steps are usually nothing."""

    dtype: str
    swap: bool  # the last two axes
    pad: int  # zeros at the end of each row
    expanded: tuple[Any, ...]  # the shape to broadcast to
    shape: tuple[Any, ...]
    pad_rows: int = 0  # rows of zeros at the end of each matrix

    @property
    def array(self) -> Array:
        return Array(self.shape, self.dtype)

    def changes(self, x: Array) -> str:
        """What `x` needs beyond a reshape, in words. Empty if it is read in place."""
        is_padded = self.pad or self.pad_rows
        needs = {
            f"cast to {self.dtype}": self.dtype != x.dtype,
            "transposed": self.swap,
            "padded": is_padded,
            "broadcast": self.expanded[:-2] != x.shape[:-2]
            or (self.expanded != x.shape and not (self.swap or is_padded)),
        }
        return " and ".join(step for step, is_needed in needs.items() if is_needed)

    def apply(self, xp: Backend, x: Tensor) -> Tensor:
        x = xp.cast(x, self.dtype)
        x = x.mT if self.swap else x
        x = xp.pad(x, self.pad_rows, self.pad) if self.pad or self.pad_rows else x
        return (x if tuple(x.shape) == self.expanded else xp.broadcast(x, self.expanded)).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Layout:
    steps: tuple[Steps, ...]  # for each operand
    options: Any  # the kernel's
    result: tuple[Any, ...]  # the shape to give the kernel's result

    @property
    def call(self) -> Call:
        return Call(tuple(steps.array for steps in self.steps), self.options)

    def apply(self, xp: Backend, operands: Iterable[Tensor]) -> list[Tensor]:
        """The kernel's inputs, from those of the operands that are not None."""
        given = [x for x in operands if x is not None]
        return [steps.apply(xp, x) for steps, x in zip(self.steps, given, strict=True)]

    def copies(self, operands: Mapping[str, Array]) -> list[str]:
        """Each operand that its steps copy, and why."""
        changes = {name: steps.changes(x) for (name, x), steps in zip(operands.items(), self.steps, strict=True)}
        return [f"{name} ({change})" for name, change in changes.items() if change]


def broadcast(shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...] | None:
    """As NumPy's, for symbolic sizes too. None if the shapes do not broadcast."""
    sizes = []
    for column in itertools.zip_longest(*map(reversed, shapes)):
        size, *others = (size for size in column if size is not None)
        for other in others:  # torch can compare a size that depends on the data with itself, and with nothing else.
            if other != size and other != 1:
                if size != 1:
                    return None
                size = other
        sizes.append(size)
    return tuple(reversed(sizes))


def _is_known(size: Any) -> bool:
    return isinstance(size, int)


def row_unit(dtype: str) -> int:
    """The entries in 16 bytes, or 1 for a dtype that no kernel takes."""
    return 16 if dtype in ("int8", "uint8") else 16 // ITEM_BYTES.get(dtype, 16)


def _matrix(x: Array, dtype: str, k_major: bool, needs_k_major: bool) -> tuple[str, bool, int, tuple[Any, Any]]:
    """The dtype, whether to swap, the padding, and the last two sizes after both."""
    unit, (rows, columns) = row_unit(dtype), x.shape[-2:]
    # A copy is needed anyway for rows that are not aligned, so it may as well transpose.
    swap = not k_major and (needs_k_major or not _is_known(columns) or columns % unit != 0)
    rows, columns = (columns, rows) if swap else (rows, columns)
    pad = -columns % unit if _is_known(columns) else 0
    return dtype, swap, pad, (rows, columns + pad)


def lay_out(operands: Sequence[Array], options: Options, *, keeps_b: bool = False) -> Layout:
    """`operands` are a, b and the extras, with a_scale [..., m or 1, 1], b_scale and bias [..., 1, n or 1].

    An fp8 operand beside a wider one is cast, which is exact, unless the kernel `keeps_b` and widens it by itself.
    """
    named = dict(zip(("a", "b", *options.extras), operands, strict=True))
    a, b = operands[:2]
    m, n = a.shape[-2 + options.transpose_a], b.shape[-1 - options.transpose_b]
    batch: Any = broadcast([x.shape[:-2] for x in operands])
    a_dtype = b.dtype if a.dtype in FP8 and b.dtype not in FP8 and not keeps_b else a.dtype
    b_dtype = a.dtype if b.dtype in FP8 and a.dtype not in FP8 and not keeps_b else b.dtype
    a_form = _matrix(a, a_dtype, not options.transpose_a, a_dtype in FP8 or keeps_b)
    b_form = _matrix(b, b_dtype, options.transpose_b, a_dtype in FP8)
    transpose_a, transpose_b = options.transpose_a != a_form[1], options.transpose_b != b_form[1]

    # The last batch axes, as far as the weights do not vary along them, are just more rows.
    weights = [x for name, x in named.items() if name not in ("a", "a_scale")]
    kept = len(batch)
    while kept and not transpose_a and all(x.shape[kept - 1] == 1 for x in weights):
        kept -= 1

    def steps(name: str, x: Array) -> Steps:
        peers = [named[key] for key in ("b", "up") if key in named] if name in ("b", "up") else [x]
        varies = any(size != 1 for peer in peers for size in peer.shape[:kept])
        outer = batch[:kept] if varies else x.shape[:kept]
        per_row = name == "a" or (name == "a_scale" and any(size != 1 for size in x.shape[kept:]))
        inner = batch[kept:] if per_row else x.shape[kept:-2]
        if name in VECTORS:
            tail = (m, 1) if per_row else x.shape[-2:]
            dtype = x.dtype if ITEM_BYTES.get(x.dtype, 0) > 1 else "float32"
            return Steps(dtype, False, 0, (*outer, *inner, *tail), (math.prod(outer), math.prod((*inner, *tail))))
        dtype, swap, pad, tail = a_form if name == "a" else b_form
        return Steps(dtype, swap, pad, (*outer, *inner, *tail), (math.prod(outer), math.prod(inner) * tail[0], tail[1]))

    options = dataclasses.replace(options, transpose_a=transpose_a, transpose_b=transpose_b)
    return Layout(tuple(steps(name, x) for name, x in named.items()), options, (*batch, m, n))
