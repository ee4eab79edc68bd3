"""The `Mma` interface (gemm/hardware.py) on mma.sync, whose operands a warp first loads with ldmatrix.

One mma.sync multiplies 16 rows by 8 columns over 32 bytes along K, and its accumulators lie in a warp's registers just
as those of wgmma do. A warp loads each fragment of the right operand once for all of its strips, so with two strips it
reads little more than half as much shared memory for each product as with one.

Tensor cores that have no fp8 get float16. Both operands are widened in the same way, so it does not matter that this
permutes K within 32 entries.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Uint32

from jax_kernels.kernels import ptx, widening
from jax_kernels.kernels.gemm import pipeline
from jax_kernels.kernels.gemm.parts import Accumulators
from jax_kernels.kernels.gemm.planning.tiling import ITEM_BYTES, ROW_BYTES, GemmTraits
from jax_kernels.kernels.gemm.swizzle import swizzled_rows
from jax_kernels.kernels.ptx import sm80

# One mma.sync covers this many bytes along K.
_K_BYTES = 32


class _Tile(NamedTuple):
    """One operand's tile in shared memory."""

    address: Uint32
    is_k_major: bool
    step_bytes: int  # the size of one row's or one column's entries along K

    def _lane_address(self, first: Uint32 | int, row: Uint32, offset: Uint32) -> Uint32:
        """The address that this lane gives to ldmatrix, for the 16 x 16 entries at the start of K.

        `first` is where they begin in a strip. `row` and `offset` are the lane's place among them, as they are stored.
        """
        if self.is_k_major:
            return swizzled_rows(self.address, self.step_bytes, first + row, offset)
        return swizzled_rows(self.address, ROW_BYTES, row, 2 * first + offset)

    def _along_k(self, address: Uint32, index: int) -> Uint32:
        """Moves a lane's address on to the entries of the `index`-th mma.sync along K."""
        return address ^ (_K_BYTES * index) if self.is_k_major else address + 16 * ROW_BYTES * index

    def left_fragment(self, strip: Uint32, index: int) -> list[Uint32]:
        """Loads this warp's 16 rows of a strip, for the `index`-th mma.sync along K."""
        lane, tile = ptx.lane(), self._replace(address=self.address + strip * (64 * self.step_bytes))
        place = (lane % 16, lane // 16 * 16) if self.is_k_major else (lane // 16 * 8 + lane % 8, lane // 8 % 2 * 16)
        address = tile._lane_address(pipeline.consumer_warp() % 4 * 16, *place)
        return sm80.ldmatrix(self._along_k(address, index), 4, transposed=not self.is_k_major)

    def right_fragments(self, column: int, groups: int, index: int) -> list[list[Uint32]]:
        """Loads one or two groups of 8 columns, from a multiple of 16 on, for the `index`-th mma.sync along K."""
        lane = ptx.lane()
        if self.is_k_major:
            address = self._along_k(self._lane_address(0, lane // 16 * 8 + lane % 8, lane // 8 % 2 * 16), index)
            address += column * self.step_bytes
        else:
            address = self._along_k(self._lane_address(0, lane % 16, lane // 16 * 16) ^ (column % 64 * 2), index)
            address += column // 64 * 64 * self.step_bytes
        words = sm80.ldmatrix(address, 2 * groups, transposed=not self.is_k_major)
        return [words[2 * i : 2 * i + 2] for i in range(groups)]


def _as_multiplied(words: list[Uint32], dtype: str) -> list[list[Uint32]]:
    """A fragment as the tensor cores take it: as it is, or widened to the two fragments of its halves along K."""
    if ITEM_BYTES[dtype] > 1 or ptx.has_fp8():
        return [words]
    pairs = [widening.widen_to_pairs(word, dtype, "float16") for word in words]
    half = len(words) // 2  # Each half of the words holds 16 entries along K.
    return [[pair[i] for i in (0, 1) for pair in pairs[first : first + half]] for first in (0, half)]


def _multiply(
    accumulators: Accumulators,
    left: list[list[list[Uint32]]],
    right: _Tile,
    index: int,
    operand_dtypes: Sequence[str],
) -> Accumulators:
    """Adds the products of 32 bytes along K. `left` has what `_as_multiplied` gave for each strip."""
    accumulators, groups = [list(strip) for strip in accumulators], len(accumulators[0]) // 4
    multiplied_dtypes = operand_dtypes if len(left[0]) == 1 else ("float16", "float16")
    for first in range(0, groups, 2):
        for group, words in enumerate(right.right_fragments(8 * first, min(2, groups - first), index), first):
            entries = slice(4 * group, 4 * group + 4)
            for half, b in enumerate(_as_multiplied(words, operand_dtypes[1])):
                for sums, a in zip(accumulators, left, strict=True):
                    sums[entries] = sm80.mma(sums[entries], a[half], b, multiplied_dtypes)
    return accumulators


def _initial(accumulators: Accumulators, accumulate: Boolean | bool) -> Accumulators:
    assert isinstance(accumulate, bool), "mma.sync cannot choose at run time whether it adds"
    return accumulators if accumulate else [uninitialized(len(strip)) for strip in accumulators]


def start_stage(
    traits: GemmTraits,
    accumulators: Accumulators,
    stage: Uint32,
    strips: list[Uint32],
    accumulate: Boolean | bool,
    first_column: int = 0,
) -> Accumulators:
    roles = ("b", "a") if traits.swapped else ("a", "b")
    left, right = (
        _Tile(pipeline.tile_of(traits, role, stage), traits.is_k_major(role), traits.step_bytes) for role in roles
    )
    right = right._replace(address=right.address + first_column * traits.step_bytes)
    operand_dtypes = [traits.a_dtype if role == "a" else traits.b_dtype for role in roles]
    accumulators = _initial(accumulators, accumulate)
    for index in range(traits.step_bytes // _K_BYTES):
        fragments = [_as_multiplied(left.left_fragment(strip, index), operand_dtypes[0]) for strip in strips]
        accumulators = _multiply(accumulators, fragments, right, index, operand_dtypes)
    return accumulators


def start_from_registers(
    traits: GemmTraits,
    accumulators: Accumulators,
    fragments: list[list[Uint32]],
    stage: Uint32,
    first_k: int,
    accumulate: bool,
) -> Accumulators:
    accumulators = _initial(accumulators, accumulate)
    for i in range(len(fragments[0]) // 4):
        k = first_k + 16 * i
        right = _Tile(pipeline.a_tile(traits, stage) + k // 64 * traits.tile_m * ROW_BYTES, True, ROW_BYTES)
        left = [[words[4 * i : 4 * i + 4]] for words in fragments]
        accumulators = _multiply(accumulators, left, right, k % 64 // 16, [traits.a_dtype] * 2)
    return accumulators


def wait(pending: int) -> None:
    """Does nothing, since a product's results can be read at once."""


def uninitialized(count: int) -> list[Float32]:
    return [Float32(0)] * count
