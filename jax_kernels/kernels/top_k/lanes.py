"""Top-k of short rows, in registers.

A few lanes of a warp share a row, and read its vectors in turn. Each element becomes one integer, its packed key: the
key of rows.py, followed by the complemented index. No two are equal, so ties cannot arise. A lane sorts its elements
`padded_k` at a time with a sorting network, and merges each sorted run into the best `padded_k` that it has seen. At
the end the lanes merge their lists by shuffles. There is no shared memory, and no branch depends on the data.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from cutlass import Boolean, Float64, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.kernels.top_k.planning.arguments import TopKArguments

THREADS = 128
# A packed key holds this number minus the index, so only the packed key of a missing element is zero.
_LAST_INDEX = 0xFFFF


def _sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of positions that Batcher's odd-even merge sort compares, in order."""
    run = 1
    while run < size:
        gap = run
        while gap:
            for start in range(gap % run, size - gap, 2 * gap):
                for i in range(start, min(start + gap, size - gap)):
                    if i // (2 * run) == (i + gap) // (2 * run):
                        yield i, i + gap
            gap //= 2
        run *= 2


def _merging_network(size: int) -> Iterator[tuple[int, int]]:
    """Yields the pairs of positions to compare, in order, to sort a bitonic sequence."""
    for gap in (size >> level for level in range(1, size.bit_length())):
        yield from ((i, i + gap) for i in range(size) if not i & gap)


def _compare_exchange(a: Any, b: Any, turn: int) -> tuple[Any, Any]:
    """Gives the larger and the smaller of two packed keys. `turn` is the comparison's position in its network.

    A packed key of 48 bits is also a subnormal double, on which sums are exact. So doubles are ordered by selection on
    even turns and by arithmetic on odd ones, which keeps both the integer and the float64 pipes busy.
    """
    if a.dtype is Float64 and turn % 2:
        difference = a - b
        twice_excess = difference + ptx.compute("abs.f64 $0, $1;", Float64, difference)
        return ptx.fma(twice_excess, Float64(0.5), b), ptx.fma(twice_excess, Float64(-0.5), a)
    if a.dtype is Uint32:
        return ptx.larger(a, b), ptx.smaller(a, b)
    first, second = ptx.asm(
        f"{{ .reg .pred p; setp.gt.{'f64' if a.dtype is Float64 else 'u64'} p, $2, $3; "
        "selp.b64 $0, $2, $3, p; selp.b64 $1, $3, $2, p; }",
        [a.dtype] * 2,
        a,
        b,
        pure=True,
    )
    return first, second


def _apply_network(network: Iterator[tuple[int, int]], keys: list[Any]) -> list[Any]:
    keys = list(keys)
    for turn, (i, j) in enumerate(network):
        keys[i], keys[j] = _compare_exchange(keys[i], keys[j], turn)
    return keys


def _merge(a: list[Any], b: list[Any]) -> list[Any]:
    """Merges two descending lists of equal length, and gives the better half, in descending order."""
    bitonic = [_compare_exchange(x, y, 0)[0] for x, y in zip(a, reversed(b), strict=True)]
    return _apply_network(_merging_network(len(a)), bitonic)


@dataclasses.dataclass(frozen=True)
class LanesTopK:
    bits: int
    padded_k: int  # k, rounded up to a power of two
    lanes: int  # the number of lanes that share a row
    float64: bool  # whether the packed keys of 32-bit elements are compared as doubles

    @property
    def packed_type(self) -> Any:
        if self.bits == 16:
            return Uint32
        return Float64 if self.float64 else Uint64

    @property
    def vectors_per_step(self) -> int:
        """The number of vectors that a lane reads at a time."""
        return max(16, self.padded_k) // rows.elements_per_vector(self.bits)

    def _load(self, row: rows.Row, start: Uint32) -> list[list[Uint32]]:
        return rows.load_vectors(
            row, [start + i * self.lanes for i in range(self.vectors_per_step)], self.bits, "global.nc"
        )

    def _indices(self, row: rows.Row, start: Uint32) -> list[Uint32]:
        """The indices in the row of the elements that `_load` reads from `start` on."""
        first, size = rows.first_index(row, start, self.bits), rows.elements_per_vector(self.bits)
        return [first + (i * self.lanes * size + j) for i in range(self.vectors_per_step) for j in range(size)]

    def _packed_keys(self, row: rows.Row, start: Uint32, loaded: list[list[Uint32]]) -> list[Any]:
        order_keys = [key for words in loaded for key in rows.top_aligned_keys(words, row.order, self.bits)]
        pairs = zip(order_keys, (_LAST_INDEX - index for index in self._indices(row, start)), strict=True)
        if self.bits == 16:
            return [ptx.compute("prmt.b32 $0, $1, $2, 0x3254;", Uint32, *pair) for pair in pairs]
        if self.float64:
            pack = "{ .reg .b32 l, h; prmt.b32 l, $1, $2, 0x1054; shr.u32 h, $1, 16; mov.b64 $0, {l, h}; }"
        else:
            pack = "mov.b64 $0, {$2, $1};"
        return [ptx.compute(pack, self.packed_type, *pair) for pair in pairs]

    def _unpack(self, key: Any) -> tuple[Uint32, Uint32]:
        """Splits a packed key into the element's key and its index."""
        as_integer = key if self.bits == 16 else ptx.compute("mov.b64 $0, $1;", Uint64, key)
        order_key = Uint32(as_integer >> (32 if self.packed_type is Uint64 else 16))
        return order_key, _LAST_INDEX - (Uint32(as_integer) & _LAST_INDEX)

    def _masked(self, row: rows.Row, start: Uint32, keys: list[Any]) -> list[Any]:
        """Replaces the packed keys of elements outside the row with zero, which ranks last."""
        indices = self._indices(row, start)
        return [ptx.select(index < row.length, key, 0) for index, key in zip(indices, keys, strict=True)]

    def _sorted_best(self, keys: list[Any]) -> list[Any]:
        """Gives the best `padded_k` of these packed keys, in descending order."""
        runs = [keys[i : i + self.padded_k] for i in range(0, len(keys), self.padded_k)]
        return functools.reduce(_merge, [_apply_network(_sorting_network(self.padded_k), run) for run in runs])

    def _merge_lanes(self, best: list[Any]) -> list[Any]:
        """Merges the lists of the lanes that share a row, so that each of those lanes has the row's best."""
        for level in range(self.lanes.bit_length() - 1):
            best = _merge(best, [ptx.shuffle_xor(key, 1 << level) for key in best])
        return best

    def _write(
        self, selection: TopKArguments, row_index: Uint32, row: rows.Row, lane_in_row: Uint32, best: list[Any]
    ) -> None:
        """Writes the row's results. Its lanes all hold the same list, and take the slots in turn."""
        for first in range(0, self.padded_k, self.lanes):
            key = best[first]
            for other in range(1, min(self.lanes, self.padded_k)):
                key = ptx.select(lane_in_row == other, best[first + other], key)
            slot = lane_in_row + first
            rows.write_result(
                selection, row_index, slot, *self._unpack(key), self.bits, slot < ptx.smaller(selection.k, row.length)
            )

    def _is_inside(self, row: rows.Row, start: Uint32) -> Boolean:
        """Says whether all the vectors that `_load` reads from `start` on lie wholly inside the row."""
        last = start + (self.vectors_per_step - 1) * self.lanes
        return rows.is_inside_row(row, start, self.bits) & rows.is_inside_row(row, last, self.bits)

    @cute.kernel
    def kernel(self, selection: TopKArguments) -> None:
        dependent_launch.wait_for_previous(leads=selection.leads != 0)
        row_index = ptx.block() * (THREADS // self.lanes) + ptx.thread() // self.lanes
        lane_in_row = ptx.thread() % self.lanes
        row = rows.input_row(selection, row_index, self.bits)
        best = [self.packed_type(0) for _ in range(self.padded_k)]
        start = lane_in_row
        loaded = self._load(row, start)
        while start < row.vectors:
            keys = self._packed_keys(row, start, loaded)
            loaded = self._load(row, start + self.vectors_per_step * self.lanes)
            if ~self._is_inside(row, start):
                keys = self._masked(row, start, keys)
            run = self._sorted_best(keys)
            if start == lane_in_row:
                best = run
            else:
                best = _merge(best, run)
            start += self.vectors_per_step * self.lanes
        self._write(selection, row_index, row, lane_in_row, self._merge_lanes(best))
        rows.fill_slots(selection, row_index, row.length + lane_in_row, self.lanes, self.bits)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        selection = rows.narrow_arguments(ptx.named_arguments(TopKArguments, arguments))
        ptx.name_kernel(self.kernel, "top_k_lanes")
        grid = (Int64(selection.rows) * self.lanes + (THREADS - 1)) // THREADS
        self.kernel(selection).launch(
            grid=(Uint32(grid), 1, 1),
            block=(THREADS, 1, 1),
            use_pdl=dependent_launch.use_pdl(selection.follows),
            stream=stream,
        )
