"""Draws a token from each row, with no sort of the row. A block, or a cluster of blocks, serves one row.

1. One read gives a table with each chunk's largest logit and the sum of its masses (chunks.py), and so the logprobs.
2. With a small top_k, the block lists the best entries as top_k/chunks.py does, sorts them, cuts the list and draws
   from it. A greedy row has a top_k of 1.
3. Otherwise it draws a chunk from the table, and an entry from that chunk. Each filter keeps the start of one order, so
   the entry is kept if the mass before it is small enough. The table often bounds that mass well enough. If not, a
   second pass sums it for each chunk. Should the entry then fail, so would all after it, and the next draw is among
   those before it, whose sums are now in the table. Every draw is in proportion within a set that holds all that is
   kept, so the first one that is kept has the right distribution. The set shrinks each time, so the draws end.

A large top_k first finds the k-th rank by radix selection, and narrows the table to that. All blocks of a cluster make
the same draws from their own copies of the table. Nothing that is rounded depends on the configuration.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.sampling import chunks, draws, logits
from jax_kernels.kernels.sampling.planning import shared_memory
from jax_kernels.kernels.sampling.planning.arguments import Parameter, Sampling
from jax_kernels.kernels.top_k import ranks, sources, threshold
from jax_kernels.kernels.top_k.planning import shared_memory as top_k_layout

_INFINITY = math.inf
# top_p is lowered by one rounding, so that a share of exactly 0.1 reaches the float32 nearest to 0.1.
_TOP_P_SCALE = 2.0**64 * (1 - 2.0**-23)


class _Request(NamedTuple):
    """A row's parameters. Where one is NaN, the row is greedy or has no such filter."""

    seed: list[Uint32]
    offset: list[Uint32]
    slope: Float32  # as in chunks.mass
    top_k: Uint32  # from 1 to n
    top_p: Float32
    min_p: Float32


class _Masses(NamedTuple):
    """Gives masses as integers. That of `top` is `unit`, which is so small that n of them fit in 63 bits."""

    top: Float32
    slope: Float32
    unit: Float32


def _words(parameter: Parameter, number: Uint32) -> list[Uint32]:
    """A row's number, low word first."""
    address, is_stored = parameter.address + Int64(number) * parameter.stride, parameter.address != 0
    low = ptx.load("global.nc", address, when=is_stored, otherwise=parameter.value)
    return [low, ptx.load("global.nc", address + 4, when=is_stored & (parameter.is_wide != 0))]


def _real(parameter: Parameter, number: Uint32) -> Float32:
    return ptx.reinterpreted(_words(parameter, number)[0], Float32)


def _request(job: Sampling, number: Uint32) -> _Request:
    temperature, (top_k, high) = _real(job.temperature, number), _words(job.top_k, number)
    top_k = ptx.select(high == 0, top_k, 0)
    is_warm = temperature > 0
    slope = ptx.select(is_warm, Float32(math.log2(math.e)) / temperature, math.log2(math.e))
    return _Request(
        seed=_words(job.seeds, number),
        offset=_words(job.offsets, number),
        slope=ptx.smaller(ptx.larger(slope, Float32(2.0**-126)), Float32(-chunks.LOWEST)),
        top_k=ptx.select(is_warm, ptx.smaller(top_k - 1, job.n - 1) + 1, 1),
        top_p=_real(job.top_p, number),
        min_p=_real(job.min_p, number),
    )


def _log2(x: Float32) -> Float32:
    return ptx.compute("lg2.approx.f32 $0, $1;", Float32, x)


def _weight(masses: _Masses, key: Uint32, times: Float32 | float = 1.0) -> Uint64:
    logit = logits.value_of(key)
    mass = ptx.select(logit == masses.top, 1.0, chunks.mass(logit, masses.top, masses.slope))
    return ptx.compute("cvt.rni.u64.f32 $0, $1;", Uint64, mass * times * masses.unit)


def _chunk_weight(table: chunks.Table, masses: _Masses, least_key: Uint32, chunk: Uint32) -> Uint64:
    key, total = ptx.load("shared", table.keys + chunk * 4), ptx.load("shared", table.sums + chunk * 4, Float32)
    return ptx.select(key >= least_key, _weight(masses, key, total), 0)


def _rank_weight(masses: _Masses, ranking: sources.Ranking, low: Uint64, rank: Uint64) -> Uint64:
    return ptx.select(rank >= low, _weight(masses, ranking.key_of(rank)), 0)


def _rank_in(row: logits.Row, index: Uint32) -> Uint64:
    """Past the row, it is some rank of -inf."""
    ranking = sources.ranking_for(row.length)
    return ranking.rank(ptx.key_of(logits.entry(row, index)), ptx.smaller(index, ranking.last))


def _entry_weight(row: logits.Row, masses: _Masses, low: Uint64, first: Uint32, position: Uint32) -> Uint64:
    return _rank_weight(masses, sources.ranking_for(row.length), low, _rank_in(row, first + position))


def _listed_weight(masses: _Masses, ranking: sources.Ranking, low: Uint64, address: Uint32, slot: Uint32) -> Uint64:
    return _rank_weight(masses, ranking, low, ptx.load("shared", address + slot * 8, Uint64))


def _put(address: Uint32, k: Uint32, rank: Uint64, slot: Uint32) -> None:
    ptx.store("shared", address + slot * 8, rank, when=slot < k)


def _least_rank(request: _Request, masses: _Masses, ranking: sources.Ranking) -> Uint64:
    """That min_p keeps."""
    gap = _log2(ptx.smaller(request.min_p, Float32(1))) / request.slope
    least = ptx.compute("add.rp.f32 $0, $1, $2;", Float32, masses.top, ptx.float_maximum(gap, Float32(chunks.LOWEST)))
    key = ptx.select(least == 0, Uint32(0x7FFFFFFF), ptx.key_of(least))  # -0 is as likely as +0.
    return ptx.select(request.min_p > 0, ranking.lowest(key), 0)


def _most_before(request: _Request, total: Uint64) -> Uint64:
    """The most weight that may come before an entry which top_p keeps."""
    fraction = ptx.compute("cvt.rzi.u64.f32 $0, $1;", Uint64, request.top_p * _TOP_P_SCALE)
    return ptx.select(request.top_p < 1, draws.part_of(total, fraction), total - 1)


@dataclasses.dataclass(frozen=True)
class Sampler:
    dtype: str
    threads: int
    cluster: int

    def _sort_best(
        self, row: logits.Row, table: chunks.Table, k: Uint32, bounds: Any, capacity: Uint32
    ) -> sources.Ranks:
        """The best k entries that are above -inf, or all of them."""
        address, space, ranking = table.sums + table.count * 4, threshold.workspace(), sources.ranking_for(row.length)
        spare, of_chunks, high = address + capacity * 8, sources.ranking_for(table.count), ranking.highest(bounds[1])
        best = threshold.list_maxima(sources.Table(table.keys, table.count), k, *bounds, spare, capacity, self.threads)
        low_key = ptx.larger(of_chunks.key_of(best.low), ptx.key_of(Float32(chunks.LOWEST)))
        keep = sources.Keep(
            ranking, ranking.lowest(low_key), ptx.shared_base() + top_k_layout.COUNTERS + 4, address, capacity
        )
        source = sources.Chunks(row, table.shift, spare, best.count, of_chunks)
        listed = threshold.list_best(source, keep, high, k, space, self.threads, 32)
        found, result = ranks.Candidates(address, spare, listed.count, ranking, listed.low, high), spare + capacity * 8
        ranks.sort(found, k, functools.partial(_put, result, k), space, self.threads)
        ptx.sync_block()
        return sources.Ranks(result, ptx.smaller(k, listed.count))

    @cute.jit
    def _draw_from_list(self, best: sources.Ranks, request: _Request, masses: _Masses, n: Uint32) -> Uint64:
        ranking = sources.ranking_for(n)
        weight = functools.partial(_listed_weight, masses, ranking, Uint64(0), best.address)
        sums = draws.add_up(best.count, weight, self.threads)
        kept = sums.total
        if request.top_p < 1:
            kept = draws.find(sums, weight, _most_before(request, sums.total), self.threads).through
        if request.min_p > 0:
            likely = functools.partial(
                _listed_weight, masses, ranking, _least_rank(request, masses, ranking), best.address
            )
            kept = ptx.smaller(kept, draws.add_up(best.count, likely, self.threads).total)
        target = draws.part_of(kept, draws.random_pair(request.seed, request.offset, Uint32(0))[0])
        return ptx.load("shared", best.address + draws.find(sums, weight, target, self.threads).position * 8, Uint64)

    def _add_chunks(self, table: chunks.Table, masses: _Masses, least_key: Uint32 | int = 0) -> draws.Sums:
        return draws.add_up(
            table.count, functools.partial(_chunk_weight, table, masses, Uint32(least_key)), self.threads
        )

    def _draw_from_table(
        self,
        row: logits.Row,
        table: chunks.Table,
        masses: _Masses,
        sums: draws.Sums,
        low: Uint64,
        fractions: list[Uint64],
    ) -> Uint64:
        """The table's sums are of the ranks from `low` up."""
        weight, size = functools.partial(_chunk_weight, table, masses, Uint32(0)), Uint32(row.per_vector) << table.shift
        chunk = draws.find(sums, weight, draws.part_of(sums.total, fractions[0]), self.threads).position
        own = masses._replace(top=logits.value_of(ptx.load("shared", table.keys + chunk * 4)))
        weight = functools.partial(_entry_weight, row, own, low, chunk * size)
        sums = draws.add_up(size, weight, self.threads)
        found = draws.find(sums, weight, draws.part_of(sums.total, fractions[1]), self.threads)
        return _rank_in(row, chunk * size + found.position)

    @cute.jit
    def _draw_until_kept(
        self, row: logits.Row, table: chunks.Table, request: _Request, masses: _Masses, sums: draws.Sums
    ) -> Uint64:
        ranking, k, low = sources.ranking_for(row.length), request.top_k, Uint64(0)
        if k < row.length:
            high = ranking.highest(ptx.key_of(masses.top))
            low = threshold.raise_threshold(row, ranking, low, high, k, k, threshold.workspace(), self.threads, 32)
            chunks.narrow(row, table, low, masses.slope, self.threads, self.cluster)
            sums = self._add_chunks(table, masses)
        most, least = _most_before(request, sums.total), _least_rank(request, masses, ranking)
        rank, attempt, is_kept = Uint64(0), Uint32(0), Boolean(False)
        while ~is_kept:
            fractions = draws.random_pair(request.seed, request.offset, attempt)
            rank = self._draw_from_table(row, table, masses, sums, low, fractions)
            is_kept = rank >= least
            if is_kept & (request.top_p < 1):
                key = ranking.key_of(rank)
                is_kept = self._add_chunks(table, masses, key).total <= most + _weight(masses, key)
            if ~is_kept:
                low = ptx.larger(rank + 1, least)
                chunks.narrow(row, table, low, masses.slope, self.threads, self.cluster)
                sums = self._add_chunks(table, masses)
                is_kept = (rank >= least) & (sums.total <= most)
            attempt += 1
        return rank

    @cute.kernel
    def sample(self, job: Sampling) -> None:
        number, is_first = ptx.block() // self.cluster, ptx.block() % self.cluster == 0
        row = logits.Row(
            job.logits + Int64(number) * Int64(job.n) * (logits.bits_of(self.dtype) // 8), job.n, self.dtype
        )
        request, ranking = _request(job, number), sources.ranking_for(job.n)
        table = chunks.Table(ptx.shared_base() + shared_memory.keys_offset(self.threads), job.chunks, job.shift)
        threshold.cleared_workspace()
        chunks.fill(row, table, request.slope, self.threads, self.cluster)
        bounds = threshold.bounds(sources.Table(table.keys, table.count), request.top_k, self.threads)
        unit = ptx.reinterpreted((127 + 62 - ranking.index_bits) << 23, Float32)
        masses = _Masses(logits.value_of(bounds[1]), request.slope, unit)
        sums = self._add_chunks(table, masses)
        k = ptx.select(masses.top == _INFINITY, 1, request.top_k)
        rank = ranking.highest(bounds[1])
        if masses.top > -_INFINITY:
            if (k == 1) | ((k <= shared_memory.LISTED_K) & (k < job.n)):
                if is_first:
                    best = self._sort_best(row, table, k, bounds, job.capacity)
                    rank = self._draw_from_list(best, request, masses, job.n)
            else:
                rank = self._draw_until_kept(row, table, request, masses, sums)
        below_top = (logits.value_of(ranking.key_of(rank)) - masses.top) * masses.slope
        logprob = (below_top - _log2(Float32(sums.total) / unit)) * math.log(2)
        logprob = ptx.select(masses.top == _INFINITY, 0.0, ptx.select(masses.top == -_INFINITY, masses.top, logprob))
        writes, address = is_first & (ptx.thread() == 0), job.tokens + Int64(number) * job.token_bytes
        ptx.store("global", job.logprobs + Int64(number) * 4, logprob, when=writes)
        ptx.store("global", address, ranking.index_of(rank), when=writes)
        ptx.store("global", address + 4, Uint32(0), when=writes & (job.token_bytes == 8))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        given = ptx.named(Sampling, arguments)
        job = given._replace(**{name: Uint32(getattr(given, name)) for name in ("n", "shift", "chunks", "capacity")})
        ptx.name_kernel(self.sample, f"sample_{self.dtype}")
        self.sample(job).launch(
            grid=(Uint32(job.rows) * self.cluster, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster, 1, 1) if self.cluster > 1 else None,
            smem=Int32(given.shared_bytes),
            min_blocks_per_mp=1024 // self.threads,
            preferred_smem_carveout=-1,  # as in top_k/chunks.py
            stream=stream,
        )
