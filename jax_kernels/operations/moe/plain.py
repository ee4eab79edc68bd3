"""The plain version of moe, on a flat layer. It is also the specification.

It sorts the entries by expert, gathers a row for each, and calls ragged_dot. So its memory follows tokens times k.
In a pass (passes.py) it follows the slots. A layer without passes has a slot for each entry.
Rows go back to their tokens by another gather, never by a scatter, and sums have the same order on every run.
"""

import dataclasses
from typing import Self

from jax_kernels.operations.activation import calls
from jax_kernels.operations.core.arrays import widened
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Options, Results
from jax_kernels.operations.core.rows import sum_rows, take_rows
from jax_kernels.operations.moe import layouts
from jax_kernels.operations.moe.passes import Pass
from jax_kernels.operations.ragged_dot import definition as ragged_dot
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Tensor


@dataclasses.dataclass(frozen=True)
class SortedEntries:
    """The entries as rows in the order of their experts. Those whose experts do not exist come last, and hold zeros."""

    xp: Backend
    options: Options
    dtype: str  # the dtype of the products' operands
    shape: tuple[Extent, ...]  # tokens, k
    experts: Tensor  # the expert of each row, or the last one in place of one that does not exist
    exists: Tensor  # whether each row's expert exists
    sizes: Tensor  # the number of rows that each expert has
    entries: Tensor  # the entry in each row, as [rows, 1]
    rows: Tensor  # the row of each entry
    slots: Tensor  # the slot in each row, as [rows, 1]
    rows_of_slots: Tensor  # the row of each slot

    @classmethod
    def of(cls, xp: Backend, x: Operands, options: Options, part: Pass | None) -> Self:
        experts, groups = part.experts if part else x.experts.reshape(-1), x.w_out.shape[0]
        keys = xp.cast(xp.where((experts >= 0) & (experts < groups), experts, groups), "int32")
        sizes, slots = xp.scatter(keys * 0 + 1, xp.cast(keys, "int64"), 0, groups + 1)[:-1], xp.argsort(keys)
        dtype = dtypes.common(dtypes.of(x.x), dtypes.common(dtypes.of(x.w_in), dtypes.of(x.w_out)))
        rows_of_slots, keys = xp.argsort(slots), xp.take(keys, slots, 0)
        experts, exists = xp.cast(keys.clip(0, groups - 1), dtypes.of(slots)), keys[:, None] < groups
        entries, rows = slots, rows_of_slots
        if part:
            entries, rows = xp.take(part.entries, slots, 0), xp.take(rows_of_slots, part.slots, 0)
        maps = (each[:, None] for each in (entries, rows, slots, rows_of_slots))
        return cls(xp, options, dtype, tuple(x.experts.shape), experts, exists, sizes, *maps)

    def from_tokens(self, x: Tensor) -> Tensor:
        """Gives each row its token's vector. None stays None."""
        return None if x is None else take_rows(self.xp, x, self.entries[:, 0] // self.shape[1])

    def from_entries(self, x: Tensor) -> Tensor:
        """Gives each row its entry's vector, in float32 at least."""
        return widened(self.xp, self.where_exists(self.xp.take(x, self.entries, 0)))

    def from_slots(self, x: Tensor) -> Tensor:
        """Gives each row its slot's vector, in float32 at least. None stays None."""
        return None if x is None else widened(self.xp, self.where_exists(self.xp.take(x, self.slots, 0)))

    def from_experts(self, bias: Tensor) -> Tensor:
        """Gives each row its expert's vector, in float32 at least. None stays None."""
        return None if bias is None else self.where_exists(widened(self.xp, take_rows(self.xp, bias, self.experts)))

    def where_exists(self, x: Tensor) -> Tensor:
        """Puts zeros in the rows whose experts do not exist, where a function may have made NaN of those."""
        return self.xp.where(self.exists, x, 0)

    def sum_by_expert(self, terms: Tensor, like: Tensor) -> Tensor:
        """Sums each expert's rows, into an array with the shape of `like`."""
        return sum_rows(self.xp, self.where_exists(terms), self.experts, like)

    def to_entries(self, x: Tensor) -> Tensor:
        """Gives each entry its row's vector."""
        return self.xp.take(x, self.rows, 0)

    def to_slots(self, x: Tensor) -> Tensor:
        """Gives each slot its row's vector."""
        return self.xp.take(x, self.rows_of_slots, 0)

    def sum_by_token(self, terms: Tensor, weights: Tensor = None) -> Tensor:
        """Sums the rows of each token's entries, times their weights if there are any."""
        terms = widened(self.xp, self.to_entries(terms)).reshape(*self.shape, terms.shape[-1])
        if weights is not None:
            terms = terms * self.xp.where(self.to_entries(self.exists).reshape(self.shape), weights, 0)[..., None]
        return terms.sum(1)

    def multiply(
        self, lhs: Tensor, rhs: Tensor, transposed: bool = False, *, bias: Tensor = None, rounds: bool = True
    ) -> Tensor:
        """Multiplies rows by their experts' matrices or, where `rhs` has rows, gives each expert's `lhs.T @ rhs`."""
        operands = ragged_dot.Operands(
            self.xp.cast(lhs, self.dtype), self.xp.cast(rhs, self.dtype), self.sizes, bias=bias
        )
        dtype = self.dtype if rounds else dtypes.common(self.dtype, "float32")
        options = ragged_dot.Options(
            dtype, transposed, self.options.precision, is_intermediate=True, compute_dtype=self.options.compute_dtype
        )
        return self.xp.call(ragged_dot.RAGGED_DOT, operands, options)[0]

    def project_in(self, rows: Tensor, w: Tensor, bias: Tensor = None) -> Tensor:
        return self.multiply(rows, w, self.options.transpose_in, bias=bias, rounds=False)

    def project_out(self, rows: Tensor, w: Tensor, bias: Tensor = None) -> Tensor:
        return self.multiply(rows, w, self.options.transpose_out, bias=bias)


def _layer(order: SortedEntries, x: Operands) -> tuple[Tensor, Results]:
    """Gives the result, and each row's pre-activations."""
    rows, options = order.from_tokens(x.x), order.options
    if x.up is None:
        pre_activations = layouts.parted(order.project_in(rows, x.w_in, x.b_in), options.layout)
    else:
        pre_activations = [order.project_in(rows, x.w_in, x.b_in), order.project_in(rows, x.up, x.b_up)]
    activated = calls.activate(order.xp, options.activation, pre_activations)
    return order.sum_by_token(order.project_out(activated, x.w_out, x.b_out), x.weights), pre_activations


def forward(xp: Backend, x: Operands, options: Options, part: Pass | None) -> Results:
    return _layer(SortedEntries.of(xp, x, options, part), x)[:1]


def forward_with_residuals(xp: Backend, x: Operands, options: Options, part: Pass | None) -> Results:
    order = SortedEntries.of(xp, x, options, part)
    out, pre_activations = _layer(order, x)
    gate, *up = (order.to_slots(xp.cast(each, dtypes.of(x.x))) for each in pre_activations)
    return [out, gate, up[0] if up else None]
