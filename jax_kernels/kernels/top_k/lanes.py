"""Top-k of short rows, in registers.

A few lanes of a warp share a row, and read its vectors in turn. Each element becomes one integer: its
order key, then its complemented index. No two are equal, so ties cannot arise. A lane sorts its elements
`width` at a time with a network, and merges each run into the best `width` that it has seen. At the end
the lanes merge their lists by shuffles. There is no shared memory, and no branch depends on the data.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from cutlass import Boolean, Float64, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import overlap, ptx
from jax_kernels.kernels.top_k import rows
from jax_kernels.kernels.top_k.planning.arguments import Selection

THREADS = 128
# Indices count down from here, so that only the key of a missing element is zero.
_LAST_INDEX = 0xFFFF


def _sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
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
    """Sorts a bitonic sequence."""
    for gap in (size >> level for level in range(1, size.bit_length())):
        yield from ((i, i + gap) for i in range(size) if not i & gap)


def _exchange(a: Any, b: Any, turn: int) -> tuple[Any, Any]:
    """The larger and the smaller.

    A key of 48 bits is also a denormal double, on which sums are exact. Taking turns between selecting
    and summing keeps both the integer and the float64 pipes busy.
    """
    if a.dtype is Float64 and turn % 2:
        gap = a - b
        twice = gap + ptx.compute("abs.f64 $0, $1;", Float64, gap)
        return ptx.fma(twice, Float64(0.5), b), ptx.fma(twice, Float64(-0.5), a)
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


def _apply(network: Iterator[tuple[int, int]], keys: list[Any]) -> list[Any]:
    keys = list(keys)
    for turn, (i, j) in enumerate(network):
        keys[i], keys[j] = _exchange(keys[i], keys[j], turn)
    return keys


def _merge(a: list[Any], b: list[Any]) -> list[Any]:
    """The better half of two descending lists, descending."""
    bitonic = [_exchange(x, y, 0)[0] for x, y in zip(a, reversed(b), strict=True)]
    return _apply(_merging_network(len(a)), bitonic)


@dataclasses.dataclass(frozen=True)
class Lanes:
    bits: int
    width: int  # k, rounded up to a power of two
    lanes: int  # that share a row
    float64: bool

    @property
    def key_type(self) -> Any:
        return Uint32 if self.bits == 16 else Float64 if self.float64 else Uint64

    @property
    def step(self) -> int:
        """Vectors that a lane reads at a time."""
        return max(16, self.width) // rows.per_vector(self.bits)

    def _load(self, row: rows.Row, start: Uint32) -> list[list[Uint32]]:
        return rows.load_vectors(row, [start + i * self.lanes for i in range(self.step)], self.bits, "global.nc")

    def _indices(self, row: rows.Row, start: Uint32) -> list[Uint32]:
        first, size = rows.first_index(row, start, self.bits), rows.per_vector(self.bits)
        return [first + (i * self.lanes * size + j) for i in range(self.step) for j in range(size)]

    def _keys(self, row: rows.Row, start: Uint32, loaded: list[list[Uint32]]) -> list[Any]:
        orders = [key for words in loaded for key in rows.top_aligned_keys(words, row.order, self.bits)]
        pairs = zip(orders, (_LAST_INDEX - index for index in self._indices(row, start)), strict=True)
        if self.bits == 16:
            return [ptx.compute("prmt.b32 $0, $1, $2, 0x3254;", Uint32, *pair) for pair in pairs]
        join = "{ .reg .b32 l, h; prmt.b32 l, $1, $2, 0x1054; shr.u32 h, $1, 16; mov.b64 $0, {l, h}; }"
        join = join if self.float64 else "mov.b64 $0, {$2, $1};"
        return [ptx.compute(join, self.key_type, *pair) for pair in pairs]

    def _split(self, key: Any) -> tuple[Uint32, Uint32]:
        """A key's order key and index."""
        whole = key if self.bits == 16 else ptx.compute("mov.b64 $0, $1;", Uint64, key)
        order = Uint32(whole >> (32 if self.key_type is Uint64 else 16))
        return order, _LAST_INDEX - (Uint32(whole) & _LAST_INDEX)

    def _masked(self, row: rows.Row, start: Uint32, keys: list[Any]) -> list[Any]:
        indices = self._indices(row, start)
        return [ptx.select(index < row.length, key, 0) for index, key in zip(indices, keys, strict=True)]

    def _best(self, keys: list[Any]) -> list[Any]:
        runs = [keys[i : i + self.width] for i in range(0, len(keys), self.width)]
        return functools.reduce(_merge, [_apply(_sorting_network(self.width), run) for run in runs])

    def _merge_lanes(self, best: list[Any]) -> list[Any]:
        for level in range(self.lanes.bit_length() - 1):
            best = _merge(best, [ptx.shuffle_xor(key, 1 << level) for key in best])
        return best

    def _write(self, job: Selection, number: Uint32, row: rows.Row, member: Uint32, best: list[Any]) -> None:
        for first in range(0, self.width, self.lanes):
            key = best[first]
            for other in range(1, min(self.lanes, self.width)):
                key = ptx.select(member == other, best[first + other], key)
            slot = member + first
            rows.write_result(job, number, slot, *self._split(key), self.bits, slot < ptx.smaller(job.k, row.length))

    def _is_inside(self, row: rows.Row, start: Uint32) -> Boolean:
        last = start + (self.step - 1) * self.lanes
        return rows.is_whole(row, start, self.bits) & rows.is_whole(row, last, self.bits)

    @cute.kernel
    def kernel(self, job: Selection) -> None:
        overlap.follow(leads=job.leads != 0)
        number = ptx.block() * (THREADS // self.lanes) + ptx.thread() // self.lanes
        member = ptx.thread() % self.lanes
        row = rows.input_row(job, number, self.bits)
        best = [self.key_type(0) for _ in range(self.width)]
        start = member
        loaded = self._load(row, start)
        while start < row.vectors:
            keys = self._keys(row, start, loaded)
            loaded = self._load(row, start + self.step * self.lanes)
            if ~self._is_inside(row, start):
                keys = self._masked(row, start, keys)
            run = self._best(keys)
            if start == member:
                best = run
            else:
                best = _merge(best, run)
            start += self.step * self.lanes
        self._write(job, number, row, member, self._merge_lanes(best))
        rows.fill_slots(job, number, row.length + member, self.lanes, self.bits)

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        job = rows.make_job(ptx.named(Selection, arguments))
        ptx.name_kernel(self.kernel, "top_k_lanes")
        grid = (Int64(job.rows) * self.lanes + (THREADS - 1)) // THREADS
        self.kernel(job).launch(
            grid=(Uint32(grid), 1, 1), block=(THREADS, 1, 1), use_pdl=overlap.allowed(job.follows), stream=stream
        )
