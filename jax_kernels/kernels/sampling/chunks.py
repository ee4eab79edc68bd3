"""The passes over a row, which keep a table with each chunk's largest logit and the sum of its exponentials.

An entry's exponential is `exp((logit - max_logit) / temperature)`, its probability before normalisation. In the table,
`max_logit` is the chunk's own largest logit, so one read gives both numbers, as in an online softmax. A warp takes a
group of four consecutive chunks at a time. It sums each in a fixed order, and writes to the table of every block in the
cluster.
"""

import functools
from typing import NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.ptx import sm90
from jax_kernels.kernels.sampling import logits
from jax_kernels.kernels.sampling.planning.shared_memory import CHUNKS_PER_GROUP
from jax_kernels.kernels.top_k import sources

# The lowest finite float32. It stands in for a largest logit of -inf, which would make the exponentials NaN.
LOWEST_FINITE = -3.4028234663852886e38


class ChunkTable(NamedTuple):
    """A table in shared memory: the key of each chunk's largest logit, and then each chunk's sum of exponentials."""

    keys: Uint32  # the address of the keys
    count: Uint32  # the number of chunks
    shift: Uint32  # A chunk is 2**shift vectors.

    @property
    def sums(self) -> Uint32:
        """The address of the float32 sums."""
        return self.keys + self.count * 4


def exp_logit(logit: Float32, max_logit: Float32, log2_scale: Float32) -> Float32:
    """Gives `exp((logit - max_logit) / temperature)`, where `log2_scale` is log2(e) / temperature.

    The subtraction comes before the scaling, so that large logits lose no precision.
    """
    return ptx.exp2((logit - max_logit) * log2_scale)


def _pairwise_sum(terms: list[Float32]) -> Float32:
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]


def _select_for_lane(values: list[Uint32]) -> Uint32:
    """Of one value for each chunk of a group, gives lane i the value of chunk i % 4."""
    return functools.reduce(
        lambda selected, i: ptx.select(ptx.lane() % CHUNKS_PER_GROUP == i, values[i], selected),
        range(1, CHUNKS_PER_GROUP),
        values[0],
    )


def _warp_sums(sums: list[Float32]) -> Float32:
    """Sums each of a group's four chunks across the warp, and gives lane i the total of chunk i % 4.

    In each of the first two steps, a lane hands half of its sums to another lane, and keeps the other half.
    """
    for bit in (1, 2):
        is_odd = (ptx.lane() & bit) != 0
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [ptx.select(is_odd, b, a) + ptx.shuffle_xor(ptx.select(is_odd, a, b), bit) for a, b in pairs]
    return functools.reduce(lambda total, bit: total + ptx.shuffle_xor(total, bit), (4, 8, 16), sums[0])


def _store_in_all_blocks(array: Uint32, first_chunk: Uint32, value: Uint32 | Float32, cluster: int) -> None:
    """Stores a group's values in an array of every block's table. Lane i stores that of chunk i % 4 in block i // 4."""
    address, block = array + (first_chunk + ptx.lane() % CHUNKS_PER_GROUP) * 4, ptx.lane() // CHUNKS_PER_GROUP
    if cluster == 1:
        ptx.store("shared", address, value, when=block == 0)
    else:
        ptx.store("shared::cluster", sm90.map_to_block(address, block % cluster), value, when=block < cluster)


def _sync(cluster: int, order: str = "release") -> None:
    if cluster == 1:
        ptx.sync_block()
    else:
        sm90.cluster_arrive(order)
        sm90.cluster_wait()


def _first_chunk(cluster: int) -> Uint32:
    """The first chunk of this warp's first group. The groups are dealt in turn to all the warps of the cluster."""
    return (ptx.warp() * cluster + ptx.block() % cluster) * CHUNKS_PER_GROUP


def _group_vectors(table: ChunkTable, first_chunk: Uint32, offset: Uint32) -> list[Uint32]:
    """This lane's vector in each chunk of a group, when the warp reads from `offset` vectors into the chunks."""
    return [((first_chunk + i) << table.shift) + offset + ptx.lane() for i in range(CHUNKS_PER_GROUP)]


def _accumulate(values: list[Float32], key: Uint32, total: Float32, log2_scale: Float32) -> tuple[Uint32, Float32]:
    """Adds one vector to a chunk's online softmax, and gives the new `key` and `total`.

    `key` is that of the chunk's largest logit so far, and `total` is this lane's sum of exponentials relative to that
    logit.
    """
    new_key = ptx.larger(key, ptx.warp_reduce("max", ptx.key_of(functools.reduce(ptx.float_maximum, values))))
    max_logit = ptx.float_maximum(ptx.value_of(new_key), Float32(LOWEST_FINITE))
    added = _pairwise_sum([exp_logit(x, max_logit, log2_scale) for x in values])
    return new_key, ptx.fma(total, exp_logit(ptx.value_of(key), max_logit, log2_scale), added)


def _prefetch(row: logits.Row, table: ChunkTable, first_chunk: Uint32, when: Boolean) -> None:
    """Prefetches the first 32 vectors of each chunk of a group into L2. Each of 16 lanes asks for 128 bytes."""
    vector = ((first_chunk + ptx.lane() // 4) << table.shift) + ptx.lane() % 4 * 8
    is_wanted = when & (ptx.lane() < 4 * CHUNKS_PER_GROUP) & (vector < row.items)
    ptx.predicated("prefetch.global.L2 [$0];", is_wanted, row.address + Int64(vector) * 16)


@cute.jit
def fill_table(row: logits.Row, table: ChunkTable, log2_scale: Float32, threads: int, cluster: int) -> None:
    """Reads the whole row, and writes each chunk's key and sum to the table of every block in the cluster."""
    first_chunk, stride = _first_chunk(cluster), threads // 32 * cluster * CHUNKS_PER_GROUP
    if const_expr(cluster > 1):
        _prefetch(row, table, first_chunk, first_chunk < table.count)
        _sync(cluster, "relaxed")  # A block must have started before another writes to it.
    while first_chunk < table.count:
        keys = [ptx.key_of(Float32(float("-inf"))) for _ in range(CHUNKS_PER_GROUP)]
        sums = [Float32(0) for _ in range(CHUNKS_PER_GROUP)]
        offset = Uint32(0)
        while offset >> table.shift == 0:
            loaded = logits.load(row, _group_vectors(table, first_chunk, offset))
            updated = [
                _accumulate(logits.widened(row, loaded[i]), keys[i], sums[i], log2_scale)
                for i in range(CHUNKS_PER_GROUP)
            ]
            keys, sums = [pair[0] for pair in updated], [pair[1] for pair in updated]
            offset += 32
        _store_in_all_blocks(table.keys, first_chunk, _select_for_lane(keys), cluster)
        _store_in_all_blocks(table.sums, first_chunk, _warp_sums(sums), cluster)
        first_chunk += stride
    _sync(cluster)


def _sum_where(values: list[Float32], flags: list[Boolean], max_key: Uint32, log2_scale: Float32) -> Float32:
    """Sums the exponentials of the flagged logits, relative to the logit whose key is `max_key`."""
    max_logit = ptx.float_maximum(ptx.value_of(max_key), Float32(LOWEST_FINITE))
    return _pairwise_sum(
        [ptx.select(flag, exp_logit(x, max_logit, log2_scale), 0.0) for x, flag in zip(values, flags, strict=True)]
    )


def _reach_by_rank(values: list[Float32], first_index: Uint32, key: Uint32, index: Uint32) -> list[Boolean]:
    """Says which of a vector's logits have a key above `key`, or have that key and an index no later than `index`."""
    return [ptx.key_of(x) >= key + Uint32(first_index + i > index) for i, x in enumerate(values)]


def _reach_by_value(values: list[Float32], first_index: Uint32, key: Uint32, index: Uint32) -> list[Boolean]:
    """Says which of a vector's logits reach the rank of `key` and `index`, with one float comparison for each.

    It is valid only if `index` is not in the vector, and `key` is not that of a zero, since -0 and +0 compare as equal.
    """
    min_logit = ptx.float_maximum(ptx.value_of(key + Uint32(first_index > index)), Float32(LOWEST_FINITE))
    return [x >= min_logit for x in values]


@cute.jit
def _restricted_sums(
    row: logits.Row, vectors: list[Uint32], keys: list[Uint32], low: Uint64, log2_scale: Float32
) -> list[Float32]:
    """For each vector, sums the exponentials of the entries whose rank reaches `low`, relative to its chunk's key."""
    ranking, loaded, size = sources.ranking_for(row.length), logits.load(row, vectors), row.elements_per_vector
    key, index, sums = ranking.key_of(low), ranking.index_of(low), []
    for i in range_constexpr(CHUNKS_PER_GROUP):
        values, first_index, total = logits.widened(row, loaded[i]), vectors[i] * size, Float32(0)
        if (index - first_index < size) | (ptx.value_of(key) == 0):
            total = _sum_where(values, _reach_by_rank(values, first_index, key, index), keys[i], log2_scale)
        else:
            total = _sum_where(values, _reach_by_value(values, first_index, key, index), keys[i], log2_scale)
        sums.append(total)
    return sums


@cute.jit
def restrict_sums(
    row: logits.Row, table: ChunkTable, low: Uint64, log2_scale: Float32, threads: int, cluster: int
) -> None:
    """Recomputes the table's sums over only the entries whose rank reaches `low`.

    It rereads only the groups whose largest key reaches the key of `low`.
    """
    first_chunk, stride = _first_chunk(cluster), threads // 32 * cluster * CHUNKS_PER_GROUP
    low_key = sources.ranking_for(row.length).key_of(low)
    while first_chunk < table.count:
        highest = functools.reduce(ptx.larger, ptx.load_vector("shared", table.keys + first_chunk * 4))
        _prefetch(row, table, first_chunk, highest >= low_key)
        first_chunk += stride
    _sync(cluster)
    first_chunk = _first_chunk(cluster)
    while first_chunk < table.count:
        keys = ptx.load_vector("shared", table.keys + first_chunk * 4)
        sums = [Float32(0) for _ in range(CHUNKS_PER_GROUP)]
        offset = ptx.select(functools.reduce(ptx.larger, keys) >= low_key, 0, Uint32(1) << table.shift)
        while offset >> table.shift == 0:
            added = _restricted_sums(row, _group_vectors(table, first_chunk, offset), keys, low, log2_scale)
            sums = [sums[i] + added[i] for i in range(CHUNKS_PER_GROUP)]
            offset += 32
        _store_in_all_blocks(table.sums, first_chunk, _warp_sums(sums), cluster)
        first_chunk += stride
    _sync(cluster)
