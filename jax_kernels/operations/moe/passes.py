"""Divides a flat layer into passes, for a device that holds few of the experts which its tokens choose.

With the option `capacity`, the scratch has that many slots for each member of the batch, where it would otherwise have
a row for every entry. The entries whose experts exist fill the slots in their order. If there are too many, the later
tokens take further passes. All of a token's entries are in one pass, so its result is that of a layer without passes.

The saved pre-activations are those of the first pass, by slot. A derivative computes those of any other pass again.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Operands, Options, Results
from jax_kernels.runtime.shapes import Tensor


class Pass(NamedTuple):
    """The entries that one pass computes. The last slot is always empty."""

    entries: Tensor  # the entry in each slot, which is any if the slot is empty
    experts: Tensor  # the expert of each slot, or -1 if it is empty
    slots: Tensor  # the slot of each entry, or the last one if the entry is not in this pass


# It computes a flat layer, or one pass of it. It gives None for any result that is empty.
FlatStep = Callable[[Backend, Operands, Options, Pass | None], Results]


@dataclasses.dataclass(frozen=True)
class Passes:
    """A layer's passes. An entry's rank is the number of earlier ones whose experts exist."""

    xp: Backend
    experts: Tensor  # [members, tokens, k], with -1 for an expert that does not exist
    next_ranks: Tensor  # [entries]: the rank that follows each entry
    first_ranks: Tensor  # [members, 1]: the rank of each member's first entry
    capacity: int

    @classmethod
    def of(cls, xp: Backend, x: Operands, members: int, capacity: int) -> Self:
        exists = (x.experts >= 0) & (x.experts < x.w_out.shape[0])
        experts = xp.cast(xp.where(exists, x.experts, -1), "int32").reshape(members, -1, x.experts.shape[1])
        ones = xp.cast(exists, "int32").reshape(members, -1)
        next_ranks = xp.cast(ones.reshape(-1).cumsum(0), "int32")
        return cls(xp, experts, next_ranks, (next_ranks.reshape(ones.shape) - ones)[:, :1], capacity)

    @property
    def _stride(self) -> int:
        """A pass takes the tokens that begin within so many ranks. The other slots are for the last token's entries."""
        return int(self.capacity - self.experts.shape[2])

    def part(self, number: Tensor | int) -> Pass:
        xp, members, exists = self.xp, self.experts.shape[0], self.experts >= 0
        start = self.first_ranks + number * self._stride
        all_slots = xp.arange(members * self.capacity).reshape(members, self.capacity)
        own_slots = self.next_ranks.reshape(exists.shape) - xp.cast(exists, "int32") - start[..., None]
        is_taken = exists & (own_slots[..., :1] >= 0) & (own_slots[..., :1] < self._stride)
        slots = xp.where(is_taken, all_slots[:, :1, None] + own_slots, -1).reshape(-1)
        ranks = (start + xp.arange(self.capacity)).reshape(-1)
        entries = xp.count_up_to(self.next_ranks, ranks).clip(0, slots.shape[0] - 1)
        is_filled = xp.take(slots, entries, 0) == all_slots.reshape(-1)
        experts = xp.where(is_filled, xp.take(self.experts.reshape(-1), entries, 0), -1)
        return Pass(entries, experts, xp.where(slots >= 0, slots, members * self.capacity - 1))

    def with_further(self, totals: Results, compute: Callable[[Pass], Results]) -> Results:
        """Adds to the first pass's results those of all others. The host waits to learn whether there are any."""

        def step(number: Tensor, totals: Results) -> Results:
            terms = compute(self.part(number + 1))
            return [None if total is None else total + term for total, term in zip(totals, terms, strict=True)]

        members, tokens, k = self.experts.shape
        fullest = (self.next_ranks.reshape(members, -1)[:, -1:] - self.first_ranks).max()
        count, most = (fullest - 1).clip(0) // self._stride, (tokens * k - 1) // self._stride
        return list(self.xp.repeat(count, most, step, list(totals)))
