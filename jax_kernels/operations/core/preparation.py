"""The reshapes and copies that turn an operation's operands into the inputs of a GEMM kernel."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Results
from jax_kernels.operations.core.rules import Plan
from jax_kernels.runtime.launch import MAX_ALIGNMENT
from jax_kernels.runtime.shapes import Extent, Tensor
from jax_kernels.runtime.tunable import Array, Call, Tunable


@dataclasses.dataclass(frozen=True)
class Preparation:
    """The steps that turn one operand into a kernel's input, in the order of these fields. Most usually do nothing.

    Attributes:
      dtype: the type to cast to.
      swap: whether to swap the last two axes.
      pad: how many zeros to append to each row. `pad_rows` is how many rows of zeros to append to each matrix.
      expanded: the shape to broadcast to.
      shape: the shape to reshape to.
    """

    dtype: str
    swap: bool
    pad: int
    expanded: tuple[Extent, ...]
    shape: tuple[Extent, ...]
    pad_rows: int = 0

    @property
    def array(self) -> Array:
        """The type of the kernel's input."""
        return Array(self.shape, self.dtype)

    def changes(self, x: Array) -> str:
        """Says in words what an operand needs beyond a reshape. It is empty if the operand is read in place."""
        is_padded = self.pad or self.pad_rows
        keeps_matrices = not (self.swap or is_padded)
        is_broadcast = self.expanded[:-2] != x.shape[:-2] or (keeps_matrices and self.expanded != x.shape)
        needs = {
            f"cast to {self.dtype}": self.dtype != x.dtype,
            "transposed": self.swap,
            "padded": is_padded,
            "broadcast": is_broadcast,
        }
        return " and ".join(step for step, is_needed in needs.items() if is_needed)

    def apply(self, xp: Backend, x: Tensor) -> Tensor:
        x = xp.cast(x, self.dtype)
        x = x.mT if self.swap else x
        x = xp.pad(x, self.pad_rows, self.pad) if self.pad or self.pad_rows else x
        return (x if tuple(x.shape) == self.expanded else xp.broadcast(x, self.expanded)).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class PreparedProduct:
    """A product as one launch takes it."""

    inputs: tuple[Preparation, ...]  # one for each operand that is not None
    options: Any  # the kernel's
    result_shape: tuple[Extent, ...]  # the shape to give the kernel's results

    @property
    def call(self) -> Call:
        return Call(tuple(preparation.array for preparation in self.inputs), self.options)

    def plan(
        self,
        tunable: Tunable[Any],
        types: Mapping[str, Array],
        arrays: Callable[[Backend, Operands], Iterable[Tensor]] = lambda xp, operands: operands,
        unpadded: Callable[[Tensor], Tensor] = lambda out: out,
    ) -> Plan:
        """The plan of this one launch.

        Args:
          types: those of the arrays that are prepared, by the names that `explain` shows.
          arrays: gives those arrays from the operation's operands.
          unpadded: cuts any padding off a result.
        """

        def run(xp: Backend, operands: Operands) -> Results:
            given = [x for x in arrays(xp, operands) if x is not None]
            inputs = [preparation.apply(xp, x) for preparation, x in zip(self.inputs, given, strict=True)]
            return [unpadded(out).reshape(self.result_shape) for out in xp.launch(tunable, inputs, self.options)]

        changes = {name: each.changes(x) for (name, x), each in zip(types.items(), self.inputs, strict=True)}
        return Plan(run, [f"{name} ({change})" for name, change in changes.items() if change])


def row_unit(dtype: str) -> int:
    """The number of entries in 16 bytes, of which a kernel's rows are whole multiples; or 1 if no kernel takes it."""
    item_bytes = 1 if dtype in ("int8", "uint8") else ITEM_BYTES.get(dtype)
    return MAX_ALIGNMENT // item_bytes if item_bytes else 1


def vector_dtype(dtype: str) -> str:
    """The type in which a kernel reads a bias or a scale that is given in this one."""
    return dtype if ITEM_BYTES.get(dtype, 0) > 1 else "float32"
