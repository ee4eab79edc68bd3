"""What a quantised product is compiled for, and the shared memory and registers that follow from it."""

import dataclasses

from jax_kernels.kernels.gemm.planning.tiling import (
    HELPER_THREADS,
    ROW_BYTES,
    GemmTraits,
    RegisterBudget,
)
from jax_kernels.runtime import dtypes

TILE_K = 128  # the number of entries along K in a step, whatever the operands' dtypes
# A thread's registers that are left for accumulators, fragments and scales, by (consumers, blocks on an SM).
_REGISTERS = {(1, 1): 216, (2, 1): 136, (1, 2): 96, (2, 2): 52, (4, 1): 64}
_REGISTERS_WITH_BUDGET = 200  # the same, where the producer gives two consumers those that it does not need
# The registers that a helper's thread has for fetched scales and zero points.
_HELPER_REGISTERS = 12
# Beside a helper only one warp is left to copy, which keeps up with tiles of at most this many tokens.
_MAX_TILE_M_FOR_ONE_WARP = 32
# Consumers that take strict turns gain 4% in tiles of 128 tokens, and lose 8% in tiles of 64, or 3% where they
# scale the weights.
_MIN_TILE_M_TO_ALTERNATE = 96


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedTraits(GemmTraits):
    """What all parts of a quantised kernel are compiled for.

    `b_dtype` is the dtype of the weights' values, and may have 4 bits. The dtype of e8m0 scales is uint8.

    Attributes:
      group_size: how many entries along K one scale in a stage's table covers, or 0 if no scale varies along K. With
        fp8 activations it is always 0, and each stage has its own scales.
      b_rows_per_scale: how many of the weights' rows one scale in a stage's table covers.
      b_has_single_row_blocks: whether a block of the weights has one row, as a block of `a` always has.
      columns_per_scale: in a transposed product, how many of a tile's columns one scale in a table covers.
      is_interleaved: whether the weights' even rows are the gate's, and the odd ones up's.
    """

    out_dtype: str
    gated: bool
    a_scales_dtype: str | None = None
    b_scales_dtype: str | None = None
    zero_points_dtype: str | None = None
    group_size: int = 0
    b_rows_per_scale: int = 1
    b_has_single_row_blocks: bool = True
    columns_per_scale: int = 64
    is_interleaved: bool = False

    @property
    def widens_weights(self) -> bool:
        """Whether the weights are widened in registers. Otherwise both operands are fp8."""
        return dtypes.bits(self.a_dtype) == 16

    @property
    def tile_k(self) -> int:
        return TILE_K

    @property
    def has_scales(self) -> bool:
        return bool(self.a_scales_dtype or self.b_scales_dtype)

    @property
    def uses_wgmma(self) -> bool:
        return self.is_asynchronous and not self.uses_mma_sync

    @property
    def has_global_scale(self) -> bool:
        """Whether the weights' scales are e4m3, and are multiplied by one for each matrix as they are fetched."""
        return self.b_scales_dtype == "float8_e4m3fn"

    @property
    def partial_accumulators(self) -> int:
        """With fp8 activations, the size of the second set of accumulators. The widest tile has it for half a strip."""
        return self.accumulators // 2 if self.accumulators > 96 and not self.swapped else self.accumulators

    @property
    def has_nibbles(self) -> bool:
        return dtypes.bits(self.b_dtype) == 4

    @property
    def is_transposed(self) -> bool:
        """Whether K runs along the rows of weights that have scales, as it does in the activations' gradient."""
        return self.has_scales and not self.b_k_major

    @property
    def has_row_scales(self) -> bool:
        """Whether the weights' scales do not vary along K, so that they are applied at the end."""
        return self.has_scales and not self.group_size and not self.is_transposed

    @property
    def scales_groups(self) -> bool:
        """Whether each group is summed in a second set of accumulators, and then scaled."""
        return bool(self.group_size) and not self.scales_weights

    @property
    def rescales(self) -> bool:
        """Whether the weights take only a part of their scales, so that the total is rescaled between groups."""
        return self.scales_weights and self.b_scales_dtype != "uint8"

    @property
    def run_length(self) -> int:
        """How many entries along K the tensor cores sum before the threads touch the accumulators."""
        return self.group_size if self.scales_groups or self.rescales else TILE_K

    @property
    def runs_per_stage(self) -> int:
        return TILE_K // self.run_length

    @property
    def has_helper(self) -> bool:
        """Whether a helper fetches the scales. Otherwise all of the producer's threads do, between their copies."""
        threads_copy = self.gathers_a or not self.is_asynchronous
        return self.has_scales and not (threads_copy and self.tile_m > _MAX_TILE_M_FOR_ONE_WARP)

    @property
    def scale_threads(self) -> int:
        """The number of threads that fetch the scales."""
        return HELPER_THREADS if self.has_helper else self.loader_threads

    @property
    def threads_read_tiles(self) -> bool:
        return self.widens_weights

    @property
    def releases_by_lane(self) -> bool:
        return True

    @property
    def register_budget(self) -> RegisterBudget | None:
        if not (super().register_budget and self.has_scales):
            return super().register_budget
        return RegisterBudget(72, 216) if self.tile_m <= 32 else RegisterBudget(56, 224)

    @property
    def interleaves_columns(self) -> bool:
        return not self.b_k_major and not self.has_nibbles

    @property
    def b_row_bytes(self) -> int:
        """The size of one step of one row of the weights."""
        return TILE_K * dtypes.bits(self.b_dtype) // 8

    @property
    def a_bytes(self) -> int:
        return self.tile_m * (2 * ROW_BYTES if self.widens_weights else ROW_BYTES)

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.b_row_bytes

    @property
    def groups_per_stage(self) -> int:
        """The number of groups along K, each with its own scales, in one stage."""
        return TILE_K // (self.group_size or TILE_K)

    @property
    def a_scale_count(self) -> int:
        """The number of scales of `a` in a stage's table."""
        return self.tile_m if self.a_scales_dtype else 0

    @property
    def b_scale_count(self) -> int:
        """The number of scales of `b` in a stage's table, for each group."""
        return self.tile_n // self.b_rows_per_scale if self.b_scales_dtype else 0

    @property
    def b_scale_bytes(self) -> int:
        """The size of a scale of `b` in a table, together with its zero point if it has one."""
        return 8 if self.zero_points_dtype else 4

    @property
    def transposed_entries(self) -> int:
        """The number of entries in a transposed product's table (transposed_scales.py)."""
        return self.tile_n // self.columns_per_scale * TILE_K // 2

    @property
    def transposed_words(self) -> int:
        """The words in an entry of a transposed product's table. One is enough for scales that bfloat16 holds."""
        if self.zero_points_dtype:
            return 4
        return 1 if self.b_scales_dtype in ("uint8", "bfloat16") else 2

    @property
    def table_bytes(self) -> int:
        """The size of a stage's table, which has the scales of `a`, and then those of `b` for each group."""
        if self.is_transposed:
            return 4 * self.transposed_entries * self.transposed_words
        size = 4 * self.a_scale_count + self.groups_per_stage * self.b_scale_count * self.b_scale_bytes
        return size + -size % 16

    @property
    def b_pieces(self) -> int:
        """How many separate runs of the weights' rows a tile has."""
        return 2 if self.gated and not self.is_interleaved else 1

    def _fetch_fits(self, per_fetch: int) -> bool:
        """Whether a thread has the registers for its share of so many neighbouring scales of every row."""
        sources = [self.a_scale_count, *[self.b_scale_count // self.b_pieces] * self.b_pieces]
        scales = sum(-(-count * per_fetch // self.scale_threads) for count in sources)
        return scales * self.b_scale_bytes // 4 <= _HELPER_REGISTERS

    @property
    def scales_per_fetch(self) -> int:
        """How many neighbouring scales of a row are fetched at once, which is as many as there is room for."""
        if self.is_transposed:
            return 1
        return next((count for count in (32, 16, 8) if self._fetch_fits(count)), 4)

    @property
    def buffers(self) -> int:
        """A warp's epilogue buffers. The largest tiles get one, since two would leave them only three stages."""
        return 1 if self.tile_m + self.tile_n >= 384 else self.epilogue_buffers

    @property
    def chunk_k(self) -> int:
        """The number of entries along K that are widened while those before them are multiplied."""
        return min(64, self.run_length)

    @property
    def promotes(self) -> bool:
        """Whether widened weights are summed in a second set of accumulators, a group or a stage at a time."""
        has_room = self._has_registers(2 * self.accumulators + self._fragment_registers)
        is_wanted = self.out_dtype == "float32" and self.may_promote and not self.scales_weights
        return self.scales_groups or (is_wanted and has_room)

    @property
    def _fragment_registers(self) -> int:
        """The registers for a strip's widened weights: two chunks with wgmma, and one instruction's with mma.sync."""
        return self.chunk_k // 2 if self.uses_wgmma else 4

    @property
    def consumers_alternate(self) -> bool:
        """Whether two consumers take strict turns on the tensor cores (dequantizing_loop.py)."""
        return (
            self.uses_wgmma
            and self.consumers == self.tile_consumers == 2
            and self.scales_groups
            and self.tile_m >= _MIN_TILE_M_TO_ALTERNATE
        )

    def _has_registers(self, per_strip: int, other_registers: int = 0) -> bool:
        available = _REGISTERS_WITH_BUDGET if self.register_budget else _REGISTERS[self.consumers, self.blocks]
        return self.strips * per_strip + other_registers <= available

    @property
    def fits_in_registers(self) -> bool:
        if self.scales_per_fetch < self.groups_per_stage:
            return False
        if self.is_transposed:
            fetched = -(-self.transposed_entries // self.scale_threads) * (4 if self.zero_points_dtype else 2)
            if fetched > _HELPER_REGISTERS:
                return False
        if self.widens_weights:
            sets = 2 if self.promotes else 1
            for_scales = 4 if self.scales_weights or (self.group_size and not self.is_asynchronous) else 0
            return self._has_registers(sets * self.accumulators + self._fragment_registers + for_scales)
        column_scales = self.a_scale_count if self.swapped else self.b_scale_count
        fragments = 32 if self.swapped and not self.is_asynchronous else 0
        return self._has_registers(self.accumulators, self.partial_accumulators + column_scales // 4 + fragments)
