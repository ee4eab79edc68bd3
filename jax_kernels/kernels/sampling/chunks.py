"""The passes over a row, which keep a table with each chunk's largest logit and the sum of its masses.

An entry's mass is `exp((logit - top) / temperature)`. In the table, `top` is the chunk's own largest logit, so one read
gives both numbers. One warp sums a chunk, in a fixed order, and writes to the table of every block in the cluster.
"""

import functools
from typing import NamedTuple

from cutlass import Boolean, Float32, Int64, Uint32, Uint64, const_expr, cute, range_constexpr

from jax_kernels.kernels import ptx
from jax_kernels.kernels.ptx import sm90
from jax_kernels.kernels.sampling import logits
from jax_kernels.kernels.sampling.planning.shared_memory import GROUP
from jax_kernels.kernels.top_k import sources

LOWEST = -3.4028234663852886e38  # It stands in for a top of -inf, which would make the masses NaN.


class Table(NamedTuple):
    """`count` keys in shared memory, and then as many sums."""

    keys: Uint32
    count: Uint32
    shift: Uint32  # A chunk is 2**shift vectors.

    @property
    def sums(self) -> Uint32:
        return self.keys + self.count * 4


def mass(logit: Float32, top: Float32, slope: Float32) -> Float32:
    """`slope` is log2(e) over the temperature. The difference comes first, so that large logits lose nothing."""
    return ptx.exp2((logit - top) * slope)


def _pairwise_sum(terms: list[Float32]) -> Float32:
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]


def _own(values: list[Uint32]) -> Uint32:
    """Lane i takes that of chunk i % 4."""
    return functools.reduce(
        lambda own, i: ptx.select(ptx.lane() % GROUP == i, values[i], own), range(1, GROUP), values[0]
    )


def _warp_sums(sums: list[Float32]) -> Float32:
    """Lane i gets the total of chunk i % 4. In the first two steps, each lane hands half of its sums over."""
    for bit in (1, 2):
        is_odd = (ptx.lane() & bit) != 0
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [ptx.select(is_odd, b, a) + ptx.shuffle_xor(ptx.select(is_odd, a, b), bit) for a, b in pairs]
    return functools.reduce(lambda total, bit: total + ptx.shuffle_xor(total, bit), (4, 8, 16), sums[0])


def _publish(array: Uint32, first: Uint32, value: Uint32 | Float32, cluster: int) -> None:
    address, block = array + (first + ptx.lane() % GROUP) * 4, ptx.lane() // GROUP
    if cluster == 1:
        ptx.store("shared", address, value, when=block == 0)
    else:
        ptx.store("shared::cluster", sm90.in_block(address, block % cluster), value, when=block < cluster)


def _sync(cluster: int, order: str = "release") -> None:
    if cluster == 1:
        ptx.sync_block()
    else:
        sm90.cluster_arrive(order)
        sm90.cluster_wait()


def _first_chunk(cluster: int) -> Uint32:
    return (ptx.warp() * cluster + ptx.block() % cluster) * GROUP


def _vectors(table: Table, first: Uint32, step: Uint32) -> list[Uint32]:
    return [((first + i) << table.shift) + step + ptx.lane() for i in range(GROUP)]


def _joined(values: list[Float32], key: Uint32, total: Float32, slope: Float32) -> tuple[Uint32, Float32]:
    """A chunk's largest key so far, and this lane's sum of masses against that, with one more vector."""
    new_key = ptx.larger(key, ptx.warp_reduce("max", ptx.key_of(functools.reduce(ptx.float_maximum, values))))
    top = ptx.float_maximum(logits.value_of(new_key), Float32(LOWEST))
    added = _pairwise_sum([mass(x, top, slope) for x in values])
    return new_key, ptx.fma(total, mass(logits.value_of(key), top, slope), added)


def _prefetch(row: logits.Row, table: Table, first: Uint32, when: Boolean) -> None:
    """Asks L2 for the first vectors of a group, a line of 128 bytes for each of 16 lanes."""
    vector = ((first + ptx.lane() // 4) << table.shift) + ptx.lane() % 4 * 8
    is_wanted = when & (ptx.lane() < 4 * GROUP) & (vector < row.items)
    ptx.guarded("prefetch.global.L2 [$0];", is_wanted, row.address + Int64(vector) * 16)


@cute.jit
def fill(row: logits.Row, table: Table, slope: Float32, threads: int, cluster: int) -> None:
    first, stride = _first_chunk(cluster), threads // 32 * cluster * GROUP
    if const_expr(cluster > 1):
        _prefetch(row, table, first, first < table.count)
        _sync(cluster, "relaxed")  # A block must have started before another writes to it.
    while first < table.count:
        keys, sums = [ptx.key_of(Float32(float("-inf"))) for _ in range(GROUP)], [Float32(0) for _ in range(GROUP)]
        step = Uint32(0)
        while step >> table.shift == 0:
            loaded = logits.load(row, _vectors(table, first, step))
            joined = [_joined(logits.widened(row, loaded[i]), keys[i], sums[i], slope) for i in range(GROUP)]
            keys, sums = [each[0] for each in joined], [each[1] for each in joined]
            step += 32
        _publish(table.keys, first, _own(keys), cluster)
        _publish(table.sums, first, _warp_sums(sums), cluster)
        first += stride
    _sync(cluster)


def _sum_where(values: list[Float32], flags: list[Boolean], top_key: Uint32, slope: Float32) -> Float32:
    top = ptx.float_maximum(logits.value_of(top_key), Float32(LOWEST))
    return _pairwise_sum([ptx.select(flag, mass(x, top, slope), 0.0) for x, flag in zip(values, flags, strict=True)])


def _by_ranks(values: list[Float32], first: Uint32, key: Uint32, index: Uint32) -> list[Boolean]:
    """Which of a vector's entries are above a key, or have that key and come no later than the index."""
    return [ptx.key_of(x) >= key + Uint32(first + i > index) for i, x in enumerate(values)]


def _by_values(values: list[Float32], first: Uint32, key: Uint32, index: Uint32) -> list[Boolean]:
    """The same with one comparison each, if the index is not in the vector and the key is not that of a zero."""
    least = ptx.float_maximum(logits.value_of(key + Uint32(first > index)), Float32(LOWEST))
    return [x >= least for x in values]


@cute.jit
def _sums_from(
    row: logits.Row, vectors: list[Uint32], keys: list[Uint32], low: Uint64, slope: Float32
) -> list[Float32]:
    """For each vector, the masses of its ranks from `low` up, against its chunk's key."""
    ranking, loaded, size = sources.ranking_for(row.length), logits.load(row, vectors), row.per_vector
    key, index, sums = ranking.key_of(low), ranking.index_of(low), []
    for i in range_constexpr(GROUP):
        values, first, total = logits.widened(row, loaded[i]), vectors[i] * size, Float32(0)
        if (index - first < size) | (logits.value_of(key) == 0):
            total = _sum_where(values, _by_ranks(values, first, key, index), keys[i], slope)
        else:
            total = _sum_where(values, _by_values(values, first, key, index), keys[i], slope)
        sums.append(total)
    return sums


@cute.jit
def narrow(row: logits.Row, table: Table, low: Uint64, slope: Float32, threads: int, cluster: int) -> None:
    """Makes the sums count only the ranks from `low` up. It reads only the groups that have such a rank."""
    first, stride = _first_chunk(cluster), threads // 32 * cluster * GROUP
    low_key = sources.ranking_for(row.length).key_of(low)
    while first < table.count:
        highest = functools.reduce(ptx.larger, ptx.load_vector("shared", table.keys + first * 4))
        _prefetch(row, table, first, highest >= low_key)
        first += stride
    _sync(cluster)
    first = _first_chunk(cluster)
    while first < table.count:
        keys, sums = ptx.load_vector("shared", table.keys + first * 4), [Float32(0) for _ in range(GROUP)]
        step = ptx.select(functools.reduce(ptx.larger, keys) >= low_key, 0, Uint32(1) << table.shift)
        while step >> table.shift == 0:
            added = _sums_from(row, _vectors(table, first, step), keys, low, slope)
            sums = [sums[i] + added[i] for i in range(GROUP)]
            step += 32
        _publish(table.sums, first, _warp_sums(sums), cluster)
        first += stride
    _sync(cluster)
