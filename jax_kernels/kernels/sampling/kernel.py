"""Draws a token from each row of logits, without sorting the row. A block, or a cluster of blocks, serves one row.

1. One read of the row gives a table with each chunk's largest logit and the sum of its exponentials (chunks.py). That
   also gives the softmax's denominator, for the logprobs.
2. With a small top_k, the block lists the best entries as top_k/chunks.py does, sorts them, cuts the list by top_p and
   min_p, and draws from it. A greedy row has a top_k of 1.
3. Otherwise it samples by rejection: it draws a chunk from the table, and an entry from that chunk. Every filter keeps
   a prefix of the same descending order, so top_p keeps the entry if the probability before it is small enough. The
   table often bounds that probability well enough. If not, a second pass sums it for each chunk. If the entry is
   rejected, so would be all that come after it, and the next draw is among those before it, whose sums are now in the
   table. Every draw is in proportion to probability, within a set that holds all the kept entries, so the first one
   that is kept has the right distribution. The set shrinks each time, so the draws end.

With a large top_k, the block first finds the k-th rank by radix selection, and restricts the table's sums to the ranks
that reach it. All blocks of a cluster make the same draws from their own copies of the table. Nothing that is rounded
depends on the configuration.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64, cute

from jax_kernels.kernels import ptx
from jax_kernels.kernels.sampling import chunks, draws, logits
from jax_kernels.kernels.sampling.planning import shared_memory
from jax_kernels.kernels.sampling.planning.arguments import Parameter, SamplerArguments
from jax_kernels.kernels.top_k import ranks, sources, threshold
from jax_kernels.kernels.top_k.planning import shared_memory as top_k_shared_memory
from jax_kernels.runtime import dtypes

# top_p is lowered by one rounding, so that a cumulative probability of exactly 0.1 reaches the float32 nearest to 0.1.
_TOP_P_SCALE = 2.0**64 * (1 - 2.0**-23)


class _RowParameters(NamedTuple):
    """One row's sampling parameters. A temperature of NaN makes it greedy, and a top_p or min_p of NaN is no filter."""

    seed: list[Uint32]
    offset: list[Uint32]
    log2_scale: Float32  # log2(e) / temperature
    top_k: Uint32  # from 1 to n
    top_p: Float32
    min_p: Float32


class _WeightScale(NamedTuple):
    """The constants that convert a logit's exponential to an integer weight, for draws.py.

    `max_logit` has the weight `unit`, which is small enough for the sum of n such weights to fit in 63 bits.
    """

    max_logit: Float32
    log2_scale: Float32
    unit: Float32


def _load_words(parameter: Parameter, row_index: Uint32) -> list[Uint32]:
    """Loads a row's value of a parameter as two words, with the low one first. A 32-bit value's high word is 0."""
    address, is_stored = parameter.address + Int64(row_index) * parameter.stride, parameter.address != 0
    low = ptx.load("global.nc", address, when=is_stored, otherwise=parameter.value)
    return [low, ptx.load("global.nc", address + 4, when=is_stored & (parameter.is_wide != 0))]


def _load_float(parameter: Parameter, row_index: Uint32) -> Float32:
    return ptx.bitcast(_load_words(parameter, row_index)[0], Float32)


def _row_parameters(sampling: SamplerArguments, row_index: Uint32) -> _RowParameters:
    temperature = _load_float(sampling.temperature, row_index)
    top_k, top_k_high_word = _load_words(sampling.top_k, row_index)
    top_k = ptx.select(top_k_high_word == 0, top_k, 0)
    is_random = temperature > 0
    log2_scale = ptx.select(is_random, Float32(math.log2(math.e)) / temperature, math.log2(math.e))
    return _RowParameters(
        seed=_load_words(sampling.seeds, row_index),
        offset=_load_words(sampling.offsets, row_index),
        log2_scale=ptx.smaller(ptx.larger(log2_scale, Float32(2.0**-126)), Float32(-chunks.LOWEST_FINITE)),
        top_k=ptx.select(is_random, ptx.smaller(top_k - 1, sampling.n - 1) + 1, 1),
        top_p=_load_float(sampling.top_p, row_index),
        min_p=_load_float(sampling.min_p, row_index),
    )


def _log2(x: Float32) -> Float32:
    return ptx.compute("lg2.approx.f32 $0, $1;", Float32, x)


def _weight(scale: _WeightScale, key: Uint32, factor: Float32 | float = 1.0) -> Uint64:
    """Gives the integer weight of the logit that has this key, multiplied by `factor` before it is rounded."""
    logit = ptx.value_of(key)
    exponential = ptx.select(logit == scale.max_logit, 1.0, chunks.exp_logit(logit, scale.max_logit, scale.log2_scale))
    return ptx.compute("cvt.rni.u64.f32 $0, $1;", Uint64, exponential * factor * scale.unit)


def _chunk_weight(table: chunks.ChunkTable, scale: _WeightScale, min_key: Uint32, chunk: Uint32) -> Uint64:
    """Gives the total weight of a chunk, or 0 if its largest key is below `min_key`."""
    key, total = ptx.load("shared", table.keys + chunk * 4), ptx.load("shared", table.sums + chunk * 4, Float32)
    return ptx.select(key >= min_key, _weight(scale, key, total), 0)


def _rank_weight(scale: _WeightScale, ranking: sources.Ranking, low: Uint64, rank: Uint64) -> Uint64:
    """Gives the weight of the entry that has this rank, or 0 if the rank is below `low`."""
    return ptx.select(rank >= low, _weight(scale, ranking.key_of(rank)), 0)


def _load_rank(row: logits.Row, index: Uint32) -> Uint64:
    """Loads an entry of the row, and gives its rank. An index past the row's end gives some rank of -inf."""
    ranking = sources.ranking_for(row.length)
    return ranking.rank(ptx.key_of(logits.load_entry(row, index)), ptx.smaller(index, ranking.max_index))


def _entry_weight(row: logits.Row, scale: _WeightScale, low: Uint64, first: Uint32, position: Uint32) -> Uint64:
    return _rank_weight(scale, sources.ranking_for(row.length), low, _load_rank(row, first + position))


def _listed_weight(scale: _WeightScale, ranking: sources.Ranking, low: Uint64, address: Uint32, slot: Uint32) -> Uint64:
    return _rank_weight(scale, ranking, low, ptx.load("shared", address + slot * 8, Uint64))


def _store_sorted(address: Uint32, k: Uint32, rank: Uint64, slot: Uint32) -> None:
    ptx.store("shared", address + slot * 8, rank, when=slot < k)


def _min_p_threshold(parameters: _RowParameters, scale: _WeightScale, ranking: sources.Ranking) -> Uint64:
    """Gives the lowest rank that min_p keeps."""
    gap = _log2(ptx.smaller(parameters.min_p, Float32(1))) / parameters.log2_scale
    min_logit = ptx.compute(
        "add.rp.f32 $0, $1, $2;", Float32, scale.max_logit, ptx.float_maximum(gap, Float32(chunks.LOWEST_FINITE))
    )
    key = ptx.select(min_logit == 0, Uint32(0x7FFFFFFF), ptx.key_of(min_logit))  # -0 is as likely as +0.
    return ptx.select(parameters.min_p > 0, ranking.lowest(key), 0)


def _top_p_limit(parameters: _RowParameters, total: Uint64) -> Uint64:
    """Gives the most weight that may come before an entry which top_p keeps, out of a `total` weight."""
    fraction = ptx.compute("cvt.rzi.u64.f32 $0, $1;", Uint64, parameters.top_p * _TOP_P_SCALE)
    return ptx.select(parameters.top_p < 1, draws.fraction_of(total, fraction), total - 1)


@dataclasses.dataclass(frozen=True)
class Sampler:
    dtype: str
    threads: int
    cluster: int

    def _sort_best(
        self, row: logits.Row, table: chunks.ChunkTable, k: Uint32, bounds: tuple[Uint32, Uint32], capacity: Uint32
    ) -> sources.RankList:
        """Lists the row's best k entries in shared memory, in descending order. Entries of -inf are left out.

        `bounds` is the table's `threshold.key_bounds`.
        """
        address, smem, ranking = table.sums + table.count * 4, threshold.workspace(), sources.ranking_for(row.length)
        spare = address + capacity * 8
        chunk_ranking = sources.ranking_for(table.count)
        high = ranking.highest(bounds[1])
        best_chunks = threshold.list_maxima(
            sources.KeyTable(table.keys, table.count), k, *bounds, spare, capacity, self.threads
        )
        low_key = ptx.larger(chunk_ranking.key_of(best_chunks.low), ptx.key_of(Float32(chunks.LOWEST_FINITE)))
        keep = sources.ListAppender(
            ranking, ranking.lowest(low_key), ptx.shared_base() + top_k_shared_memory.COUNTERS + 4, address, capacity
        )
        source = sources.ListedChunks(row, table.shift, spare, best_chunks.count, chunk_ranking)
        listed = threshold.list_best(source, keep, high, k, smem, self.threads, 32)
        candidates = ranks.Candidates(address, spare, listed.count, ranking, listed.low, high)
        sorted_address = spare + capacity * 8
        ranks.sort(candidates, k, functools.partial(_store_sorted, sorted_address, k), smem, self.threads)
        ptx.sync_block()
        return sources.RankList(sorted_address, ptx.smaller(k, listed.count))

    @cute.jit
    def _draw_from_list(
        self, best: sources.RankList, parameters: _RowParameters, scale: _WeightScale, n: Uint32
    ) -> Uint64:
        """Draws from the prefix of a sorted list that top_p and min_p keep, and gives the drawn entry's rank."""
        ranking = sources.ranking_for(n)
        weight = functools.partial(_listed_weight, scale, ranking, Uint64(0), best.address)
        sums = draws.prefix_sums(best.count, weight, self.threads)
        kept_weight = sums.total
        if parameters.top_p < 1:
            kept_weight = draws.find(sums, weight, _top_p_limit(parameters, sums.total), self.threads).inclusive
        if parameters.min_p > 0:
            min_p_weight = functools.partial(
                _listed_weight, scale, ranking, _min_p_threshold(parameters, scale, ranking), best.address
            )
            kept_weight = ptx.smaller(kept_weight, draws.prefix_sums(best.count, min_p_weight, self.threads).total)
        target = draws.fraction_of(kept_weight, draws.random_pair(parameters.seed, parameters.offset, Uint32(0))[0])
        return ptx.load("shared", best.address + draws.find(sums, weight, target, self.threads).position * 8, Uint64)

    def _sum_chunks(self, table: chunks.ChunkTable, scale: _WeightScale, min_key: Uint32 | int = 0) -> draws.PrefixSums:
        """Gives the prefix sums of the chunks' weights, without the chunks whose largest key is below `min_key`."""
        return draws.prefix_sums(
            table.count, functools.partial(_chunk_weight, table, scale, Uint32(min_key)), self.threads
        )

    def _draw_from_table(
        self,
        row: logits.Row,
        table: chunks.ChunkTable,
        scale: _WeightScale,
        sums: draws.PrefixSums,
        low: Uint64,
        fractions: list[Uint64],
    ) -> Uint64:
        """Draws a chunk and then one of its entries, with one random fraction each, and gives that entry's rank.

        The table's sums, and so `sums`, must cover exactly the ranks from `low` up.
        """
        weight = functools.partial(_chunk_weight, table, scale, Uint32(0))
        chunk_size = Uint32(row.elements_per_vector) << table.shift
        chunk = draws.find(sums, weight, draws.fraction_of(sums.total, fractions[0]), self.threads).position
        chunk_scale = scale._replace(max_logit=ptx.value_of(ptx.load("shared", table.keys + chunk * 4)))
        weight = functools.partial(_entry_weight, row, chunk_scale, low, chunk * chunk_size)
        sums = draws.prefix_sums(chunk_size, weight, self.threads)
        found = draws.find(sums, weight, draws.fraction_of(sums.total, fractions[1]), self.threads)
        return _load_rank(row, chunk * chunk_size + found.position)

    @cute.jit
    def _draw_until_kept(
        self,
        row: logits.Row,
        table: chunks.ChunkTable,
        parameters: _RowParameters,
        scale: _WeightScale,
        sums: draws.PrefixSums,
    ) -> Uint64:
        """Draws entries until one passes all the filters, and gives its rank. This is the algorithm's step 3."""
        ranking, k, low = sources.ranking_for(row.length), parameters.top_k, Uint64(0)
        if k < row.length:
            high = ranking.highest(ptx.key_of(scale.max_logit))
            low = threshold.raise_threshold(row, ranking, low, high, k, k, threshold.workspace(), self.threads, 32)
            chunks.restrict_sums(row, table, low, scale.log2_scale, self.threads, self.cluster)
            sums = self._sum_chunks(table, scale)
        top_p_limit = _top_p_limit(parameters, sums.total)
        min_p_threshold = _min_p_threshold(parameters, scale, ranking)
        rank, attempt, is_kept = Uint64(0), Uint32(0), Boolean(False)
        while ~is_kept:
            fractions = draws.random_pair(parameters.seed, parameters.offset, attempt)
            rank = self._draw_from_table(row, table, scale, sums, low, fractions)
            is_kept = rank >= min_p_threshold
            if is_kept & (parameters.top_p < 1):
                key = ranking.key_of(rank)
                is_kept = self._sum_chunks(table, scale, key).total <= top_p_limit + _weight(scale, key)
            if ~is_kept:
                low = ptx.larger(rank + 1, min_p_threshold)
                chunks.restrict_sums(row, table, low, scale.log2_scale, self.threads, self.cluster)
                sums = self._sum_chunks(table, scale)
                is_kept = (rank >= min_p_threshold) & (sums.total <= top_p_limit)
            attempt += 1
        return rank

    @cute.kernel
    def sample(self, sampling: SamplerArguments) -> None:
        row_index, is_first_block = ptx.block() // self.cluster, ptx.block() % self.cluster == 0
        row = logits.Row(
            sampling.logits + Int64(row_index) * Int64(sampling.n) * (dtypes.bits(self.dtype) // 8),
            sampling.n,
            self.dtype,
        )
        parameters, ranking = _row_parameters(sampling, row_index), sources.ranking_for(sampling.n)
        table = chunks.ChunkTable(
            ptx.shared_base() + shared_memory.keys_offset(self.threads), sampling.chunks, sampling.shift
        )
        threshold.cleared_workspace()
        chunks.fill_table(row, table, parameters.log2_scale, self.threads, self.cluster)
        bounds = threshold.key_bounds(sources.KeyTable(table.keys, table.count), parameters.top_k, self.threads)
        unit = ptx.bitcast((127 + 62 - ranking.index_bits) << 23, Float32)  # 2**(62 - index_bits)
        scale = _WeightScale(ptx.value_of(bounds[1]), parameters.log2_scale, unit)
        sums = self._sum_chunks(table, scale)
        k = ptx.select(scale.max_logit == math.inf, 1, parameters.top_k)
        rank = ranking.highest(bounds[1])
        if scale.max_logit > -math.inf:
            if (k == 1) | ((k <= shared_memory.MAX_SORTED_K) & (k < sampling.n)):
                if is_first_block:
                    best = self._sort_best(row, table, k, bounds, sampling.capacity)
                    rank = self._draw_from_list(best, parameters, scale, sampling.n)
            else:
                rank = self._draw_until_kept(row, table, parameters, scale, sums)
        log2_ratio = (ptx.value_of(ranking.key_of(rank)) - scale.max_logit) * scale.log2_scale
        logprob = (log2_ratio - _log2(Float32(sums.total) / unit)) * math.log(2)
        logprob = ptx.select(
            scale.max_logit == math.inf, 0.0, ptx.select(scale.max_logit == -math.inf, scale.max_logit, logprob)
        )
        is_writer = is_first_block & (ptx.thread() == 0)
        address = sampling.tokens + Int64(row_index) * sampling.token_bytes
        ptx.store("global", sampling.logprobs + Int64(row_index) * 4, logprob, when=is_writer)
        ptx.store("global", address, ranking.index_of(rank), when=is_writer)
        ptx.store("global", address + 4, Uint32(0), when=is_writer & (sampling.token_bytes == 8))

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        launch_args = ptx.named_arguments(SamplerArguments, arguments)
        sampling = launch_args._replace(
            **{name: Uint32(getattr(launch_args, name)) for name in ("n", "shift", "chunks", "capacity")}
        )
        ptx.name_kernel(self.sample, f"sample_{self.dtype}")
        self.sample(sampling).launch(
            grid=(Uint32(sampling.rows) * self.cluster, 1, 1),
            block=(self.threads, 1, 1),
            cluster=(self.cluster, 1, 1) if self.cluster > 1 else None,
            smem=Int32(launch_args.shared_bytes),
            min_blocks_per_mp=1024 // self.threads,
            preferred_smem_carveout=-1,  # The driver chooses. If this is unset, the compiler queries the host's GPU.
            stream=stream,
        )
