"""The gradients of the experts' pre-activations and of the routing weights, for one vector of one row at a time.

The product of the layer's cotangent and the down matrices, times the entry's routing weight, is the gradient of the
activation. So the product's dot product with that activation is the weight's gradient, and the experts' results need
not be kept.
"""

import dataclasses
import operator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32

from jax_kernels.kernels import ptx
from jax_kernels.kernels.activation import arithmetic
from jax_kernels.kernels.gemm.epilogues.elementwise import Vector
from jax_kernels.kernels.moe.planning.arguments import COLUMNS_PER_SUM, TrainingArguments
from jax_kernels.kernels.ptx import ceil_div
from jax_kernels.kernels.traced import Traced


class RowVector(NamedTuple):
    """Eight neighbouring numbers in a row, which one lane works on. Eight neighbouring lanes cover 64 columns."""

    row: Uint32
    column: Uint32
    entry: Uint32
    exists: Boolean


def pre_activation_addresses(training: TrainingArguments, layout: str) -> list[Int64]:
    """The addresses of the gate's pre-activations, and of up's if there are any."""
    return [training.gate] if layout == "ungated" else [training.gate, training.up]


@dataclasses.dataclass(frozen=True)
class ExpertGradients(Traced):
    dtype: str
    function: str  # the text of the activation or the gating, with its gradients
    layout: str  # that of the gradients
    weights_dtype: str
    arrays: TrainingArguments
    slots: Uint32  # the number of slots
    n: Uint32
    weighted_activations: Int64 | None  # the address of activation times weight, for the down matrices' gradient

    @property
    def weights(self) -> Vector:
        return Vector(self.weights_dtype, self.arrays.weights, Uint32(1), self.slots, None)

    def pre_activations(self, vector: RowVector) -> list[Int64]:
        """The addresses of a vector's pre-activations."""
        offset = (Int64(vector.entry) * Int64(self.n) + Int64(vector.column)) * 2
        return [array + offset for array in pre_activation_addresses(self.arrays, self.layout)]

    def _store_values(self, array: Int64, pitch: Uint32, vector: RowVector, values: list[Float32]) -> None:
        """Stores the values for a vector, of which there may be two for each of its columns."""
        column, words = vector.column * (len(values) // 8), ptx.packed(self.dtype, values)
        address = array + (Int64(vector.row) * Int64(pitch) + Int64(column)) * 2
        for first in range(0, len(words), 4):
            ptx.store_vector("global.cs", address + 4 * first, words[first : first + 4], when=vector.exists)

    def _store_gradients(self, vector: RowVector, gradients: list[list[Float32]]) -> None:
        """Stores the gradients of a vector's pre-activations. For each column, `gradients` has one for each input."""
        of_gate, of_up, n = self.arrays.gate_gradient, self.arrays.up_gradient, self.n
        if self.layout != "halves":
            self._store_values(of_gate, len(gradients[0]) * n, vector, [x for column in gradients for x in column])
            return
        pitch = ptx.select(of_up != 0, n, 2 * n)
        addresses = of_gate, ptx.select(of_up != 0, of_up, of_gate + 2 * Int64(n))
        for address, values in zip(addresses, zip(*gradients, strict=True), strict=True):
            self._store_values(address, pitch, vector, list(values))

    def store(self, vector: RowVector, weight: Float32, product: list[Uint32], inputs: list[list[Uint32]]) -> None:
        """Stores all results for a vector, from the words of its rounded product and of its pre-activations."""
        dot, weighted, gradients = Float32(0), [], []
        for cotangent, *values in zip(*(ptx.unpacked(self.dtype, x) for x in (product, *inputs)), strict=True):
            activated, of_inputs = arithmetic.value_and_gradients(self.function, values, cotangent * weight)
            dot = ptx.fma(cotangent, activated, dot)
            weighted.append(activated * weight)
            gradients.append(of_inputs)
        self._store_gradients(vector, gradients)
        if self.weighted_activations is not None:
            self._store_values(self.weighted_activations, self.n, vector, weighted)
        dot = ptx.reduce_lanes(operator.add, ptx.select(vector.exists, dot, 0.0), 8)
        row_start = Int64(vector.entry) * Int64(ceil_div(self.n, COLUMNS_PER_SUM))
        address = self.arrays.weight_gradient_sums + (row_start + Int64(vector.column // COLUMNS_PER_SUM)) * 4
        ptx.store("global", address, dot, when=vector.exists & (ptx.lane() % 8 == 0))
