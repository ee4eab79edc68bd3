"""What a quantised product is compiled for, and the shared memory and registers that follow from it."""

import dataclasses

from jax_kernels.kernels.gemm.planning.tiling import (
    BUFFERS_PER_WARP,
    HELPER_THREADS,
    ROW_BYTES,
    GemmTraits,
    RegisterBudget,
)
from jax_kernels.runtime import dtypes

TILE_K = 128
# The registers that are left for accumulators, fragments and scales, by the consumers and the blocks on an SM.
_REGISTERS = {(1, 1): 216, (2, 1): 200, (1, 2): 96, (2, 2): 52, (4, 1): 64}
# The scales and zero points that a helper's thread can hold.
_HELD = 12
# Turns gain 4% in tiles of 128 tokens, and lose 8% in tiles of 64.
_ALTERNATING_FROM = 96


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedTraits(GemmTraits):
    """`b_dtype` is that of the values, and may have 4 bits. The dtype of e8m0 scales is uint8."""

    out_dtype: str
    gated: bool
    a_scales_dtype: str | None = None
    b_scales_dtype: str | None = None
    zero_points_dtype: str | None = None
    group: int = 0  # the entries along K that one scale in a stage's table covers, or 0 if no scale varies along K
    b_span: int = 1  # the weights' rows that one scale there covers
    b_by_rows: bool = True  # whether a block of the weights has one row, as one of `a` always has

    @property
    def widens(self) -> bool:
        """Whether the weights pass through registers. Otherwise both operands are fp8."""
        return dtypes.bits(self.a_dtype) == 16

    @property
    def tile_k(self) -> int:
        return TILE_K

    @property
    def has_helper(self) -> bool:
        return bool(self.a_scales_dtype or self.b_scales_dtype)

    @property
    def threads_read_tiles(self) -> bool:
        return self.widens

    @property
    def releases_by_lane(self) -> bool:
        return True

    @property
    def register_budget(self) -> RegisterBudget | None:
        if not (super().register_budget and self.has_helper):
            return super().register_budget
        return RegisterBudget(72, 216) if self.tile_m <= 32 else RegisterBudget(56, 224)

    @property
    def interleaves(self) -> bool:
        return not self.b_k_major

    @property
    def b_row_bytes(self) -> int:
        return TILE_K * dtypes.bits(self.b_dtype) // 8

    @property
    def a_bytes(self) -> int:
        return self.tile_m * ROW_BYTES * (1 + self.widens)

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.b_row_bytes

    @property
    def groups(self) -> int:
        """In a stage."""
        return TILE_K // (self.group or TILE_K)

    @property
    def a_entries(self) -> int:
        return self.tile_m if self.a_scales_dtype else 0

    @property
    def b_entries(self) -> int:
        return self.tile_n // self.b_span if self.b_scales_dtype else 0

    @property
    def b_entry_bytes(self) -> int:
        return 8 if self.zero_points_dtype else 4

    @property
    def table_bytes(self) -> int:
        """A table has the scales of `a`, and then those of `b` for each group."""
        return -(-(4 * self.a_entries + self.groups * self.b_entries * self.b_entry_bytes) // 16) * 16

    @property
    def run(self) -> int:
        """How many neighbouring scales of a row the helper fetches at once."""

        def held(run: int) -> int:
            pieces = [self.a_entries, *[self.b_entries // (1 + self.gated)] * (1 + self.gated)]
            return sum(-(-count * run // HELPER_THREADS) for count in pieces) * self.b_entry_bytes // 4

        return next((run for run in (32, 16, 8) if held(run) <= _HELD), 4)

    @property
    def buffers(self) -> int:
        """With a second one, the largest tiles and their tables would have only three stages."""
        return 1 if self.tile_m + self.tile_n >= 384 else BUFFERS_PER_WARP

    @property
    def chunk(self) -> int:
        """The entries along K that are widened while those before them are multiplied."""
        return min(64, self.group or 64)

    @property
    def promotes(self) -> bool:
        """Whether widened weights are summed in a second set of accumulators, a group or a stage at a time."""
        return bool(self.group) or (
            self.out_dtype == "float32" and self._has_room(2 * self.accumulators + self.chunk // 2)
        )

    @property
    def alternates(self) -> bool:
        """Whether two consumers take strict turns."""
        return self.consumers == self.tile_consumers == 2 and bool(self.group) and self.tile_m >= _ALTERNATING_FROM

    def _has_room(self, per_strip: int, others: int = 0) -> bool:
        return self.strips * per_strip + others <= _REGISTERS[self.consumers, self.blocks]

    @property
    def fits_registers(self) -> bool:
        if self.widens:
            return self._has_room((1 + self.promotes) * self.accumulators + self.chunk // 2)
        by_column = self.a_entries if self.swapped else self.b_entries
        return self._has_room(self.accumulators, self.accumulators + by_column // 4)
