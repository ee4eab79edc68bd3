"""The configurations that can serve a top-k problem, and the one to take by default.

The thresholds come from a sweep of every candidate on an H100, and scale with the target's SM count.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.runtime.target import Target

# A lane's list of keys must fit its registers, and an index 16 bits; long before that, chunks are faster.
LANES_MAX_K, LANES_MAX_N = 32, 8192
# By the width of the list: the most vectors in a row for which the networks beat a block's fixed cost.
LANES_FASTER_UP_TO = {1: 512, 2: 512, 4: 512, 8: 384, 16: 192, 32: 96}
# One SM reads about a sixtieth of the bandwidth, so with fewer rows than this share of the SMs, rows are shared.
ENOUGH_BLOCKS = 1 / 3
# One block reads a row of this many vectors in about the time that a cluster's barriers take.
WORTH_SHARING = 4096
# The most vectors for a block of a cluster, past which a second kernel that uses every SM is faster: when
# the clusters are too few to draw the full bandwidth, and when they are enough.
FEW_CLUSTERS_VECTORS, ENOUGH_CLUSTERS_VECTORS = 4096, 32768
# Past this many maxima, searching them in two levels beats searching them all.
DEEP_FROM = 8192
MAX_TABLE, MAX_STORED = 1 << 15, 1 << 17
# The largest k whose lists fit every card's shared memory. An unsorted result needs one list, and not two.
MAX_K, MAX_UNSORTED_K = 4096, 8192
# The filter's fixed cost is higher, and it rereads nothing. It is faster from these k on: where each SM has rows of its
# own that are long, where those are short, and where the rows are few.
FILTER_LONG_ROWS_FROM_K, FILTER_SHORT_ROWS_FROM_K, FILTER_FEW_ROWS_FROM_K = 256, 1024, 2048
FILTER_LONG_ROW = 16384
# The largest sample has too few winners to guess from in a row that is longer than this many times k.
FILTER_MOST_N_PER_K = 512
FILTER_SAMPLES = (1024, 2048, 4096, 8192)
# With `lengths`, one row may be far longer than the rest. From this many vectors on, a second kernel pays.
UNEVEN_VECTORS = 1 << 17


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int  # only a hint
    n: int
    k: int
    bits: int
    room: int  # bytes of shared memory that a block may have
    sorted: bool = True
    has_lengths: bool = False

    @property
    def vectors(self) -> int:
        return -(-self.n * self.bits // 128)

    @property
    def capacity(self) -> int:
        """Of a list. Normal data sends about 1.3 k elements to it, and an overflow costs only time."""
        fitting = (self.room - shared_memory.lists_offset(1024)) // 16
        return min(min(2 * self.k, self.k + max(1024, self.k // 2)) + 64, fitting) // 2 * 2


@dataclasses.dataclass(frozen=True)
class Config:
    method: str  # "lanes", "filter", or a method of chunks.py
    threads: int  # that share a row, in one block
    cluster: int = 1
    loads: int = 4  # vectors in flight for each thread
    table: int = 0  # maxima of a row in shared memory, or the filter's sample
    stored: int = 0  # maxima of a row in scratch, for "deep"
    float64: bool = False  # whether "lanes" compares 48-bit keys as doubles
    prefetches: bool = False  # for "filter"

    @property
    def first_maxima(self) -> int:
        return self.stored or self.table

    @property
    def has_scratch(self) -> bool:
        return self.method in ("split", "deep")


def power_of_two(least: float) -> int:
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()


def _floor_power(most: float) -> int:
    return 1 << max(1, int(most)).bit_length() - 1


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _with_margin(count: float) -> float:
    return count + shared_memory.DEVIATIONS * math.sqrt(count) + shared_memory.MARGIN


def _likely_survivors(problem: Problem, sample: int) -> int:
    """They scatter as the sample's winners do."""
    scale = problem.n / sample
    return int(max(min(problem.n, _with_margin(_with_margin(problem.k / scale)) * scale), problem.k + 8)) + 1


def filter_capacity(problem: Problem, config: Config) -> int:
    """Of the list of filter.py. An overflow costs only time."""
    fitting = (problem.room - shared_memory.lists_offset(config.threads)) // (8 + 8 * problem.sorted)
    return min(_likely_survivors(problem, config.table), fitting) // 2 * 2


def shared_bytes(problem: Problem, config: Config) -> int:
    if config.method == "filter":
        return shared_memory.filter_bytes(
            config.threads, filter_capacity(problem, config), config.table, problem.sorted
        )
    return shared_memory.shared_bytes(config.threads, problem.capacity, config.table)


def _lanes(problem: Problem, target: Target, lanes: int) -> Config:
    return Config("lanes", lanes, float64=problem.bits == 32 and target.has_fast_float64)


def _tables(problem: Problem) -> list[int]:
    """The table sizes that are of use and fit. With fewer than 4k chunks, too many are reread."""
    most = _clamp(power_of_two(problem.vectors + 1), 64, MAX_TABLE)
    sizes = [1 << bits for bits in range(6, most.bit_length())]
    sizes = [size for size in sizes if shared_memory.shared_bytes(1024, problem.capacity, size) <= problem.room]
    return [size for size in sizes if size >= min(4 * problem.k, sizes[-1])]


def _default_lanes(problem: Problem, target: Target) -> Config | None:
    width = power_of_two(problem.k)
    few_rows = problem.rows < 8 * target.sms
    if problem.vectors > LANES_FASTER_UP_TO.get(width, 0) or (width == LANES_MAX_K and few_rows):
        return None
    # Merging across lanes is extra work, so take only as many as fill the GPU and keep loads whole.
    lanes = power_of_two(max(256 * target.sms / problem.rows, problem.n / (32 * width), 4))
    return _lanes(problem, target, min(lanes, _most_lanes(problem)))


def _most_lanes(problem: Problem) -> int:
    return _clamp(power_of_two(problem.n / max(16, problem.k)), 2, 32)


def _cluster(problem: Problem, target: Target) -> int:
    """Clusters sit within a group of SMs, so only some three quarters of the SMs can be counted on."""
    return min(8, _floor_power(0.75 * target.sms / problem.rows)) if target.has_clusters else 1


def _is_uneven(problem: Problem, target: Target) -> bool:
    return problem.has_lengths and problem.vectors >= UNEVEN_VECTORS and problem.rows <= 8 * target.sms


def _filter_is_faster(problem: Problem, target: Target) -> bool:
    least = FILTER_LONG_ROWS_FROM_K if problem.n >= FILTER_LONG_ROW else FILTER_SHORT_ROWS_FROM_K
    least = least if problem.rows >= 0.75 * target.sms else FILTER_FEW_ROWS_FROM_K
    return problem.k >= least and problem.n <= FILTER_MOST_N_PER_K * problem.k and not _is_uneven(problem, target)


def _default_filter(problem: Problem, target: Target) -> Config | None:
    """Small blocks overlap their slow phases best, and small samples cost least, but the lists must then fit."""
    if problem.k <= MAX_K and not _filter_is_faster(problem, target):
        return None
    pair = 2 if target.has_clusters and 2 * problem.rows <= target.sms else 1
    cluster = min(max(_cluster(problem, target), pair), _floor_power(problem.vectors / (WORTH_SHARING // 2)))
    # Where most of a row is sorted, its keys have both signs, and crowd the bins of all but the largest block.
    most_blocks = 1 if problem.sorted and problem.k > problem.n / 4 else -(-problem.rows // target.sms)
    for (blocks, threads), sample in itertools.product(((3, 256), (2, 512), (1, 1024)), FILTER_SAMPLES):
        needed = shared_memory.filter_bytes(threads, _likely_survivors(problem, sample), sample, problem.sorted)
        if blocks <= most_blocks and blocks * (needed + 1024) <= problem.room + 1024:
            is_busy = problem.rows > 4 * target.sms and problem.n < 64 * problem.k
            return Config("filter", threads, cluster, table=sample, prefetches=is_busy)
    return Config("filter", 1024, cluster, table=FILTER_SAMPLES[-1]) if problem.k > MAX_K else None


def default(problem: Problem, target: Target) -> Config:
    return _default_lanes(problem, target) or _default_filter(problem, target) or _default_chunks(problem, target)


def _default_chunks(problem: Problem, target: Target) -> Config:
    rows, k, vectors = problem.rows, problem.k, problem.vectors
    tables = _tables(problem)
    # Searching the maxima and rereading k chunks cost the same at about this many.
    balanced = power_of_two(math.sqrt(problem.n * k) * 0.55)
    table = _clamp(balanced, tables[0], tables[-1])
    if rows >= ENOUGH_BLOCKS * target.sms and _is_uneven(problem, target):
        return Config("split", 1024 if rows <= 2 * target.sms else 512, table=table)
    if rows >= ENOUGH_BLOCKS * target.sms or vectors <= WORTH_SHARING:
        # Blocks that all fit at once end together; beyond that, small ones overlap their slow phases best.
        resident = _floor_power(1024 * target.sms / rows)
        threads = min(resident, power_of_two(max(vectors / 8, math.sqrt(problem.n * k) / 4, 128)))
        threads = max(threads, power_of_two(max(k / 4, min(vectors / 16, 256))))
        threads = _clamp(threads, 32, 1024)
        return Config("block", threads, loads=8 if vectors >= 8 * threads else 4, table=table)
    threads = _clamp(table // 4, 256, 1024)
    if balanced >= DEEP_FROM and problem.n >= 2048 * k:
        stored = min(4 * balanced, MAX_STORED // 2 if problem.n < 1 << 26 else MAX_STORED)
        table = _clamp(power_of_two(8 * k), 2048, tables[-1])
        return Config("deep", 1024, table=table, stored=max(stored, table))
    cluster = _cluster(problem, target)
    most = ENOUGH_CLUSTERS_VECTORS if rows * cluster >= ENOUGH_BLOCKS * target.sms else FEW_CLUSTERS_VECTORS
    if cluster > 1 and vectors <= most * cluster:
        return Config("cluster", 1024 if cluster < 8 else max(512, threads), cluster, table=table)
    return Config("split", threads, table=table)


def _filters(problem: Problem, target: Target) -> Iterator[Config]:
    clusters = (1, 2, 4, 8) if target.has_clusters and problem.rows <= target.sms else (1,)
    sizes = itertools.product((256, 512, 1024), clusters, FILTER_SAMPLES, (False, True))
    for threads, cluster, sample, prefetches in sizes if problem.k >= FILTER_LONG_ROWS_FROM_K else ():
        yield Config("filter", threads, cluster, table=sample, prefetches=prefetches)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    """An unsorted result must keep its order, and only the filter's differs from a sorted one's."""
    if problem.sorted:
        return itertools.chain(_others(problem, target), _filters(problem, target))
    return (_filters if default(problem, target).method == "filter" else _others)(problem, target)


def _others(problem: Problem, target: Target) -> Iterator[Config]:
    if problem.k <= LANES_MAX_K and problem.n <= LANES_MAX_N:
        yield from (_lanes(problem, target, 1 << bits) for bits in range(1, _most_lanes(problem).bit_length()))
    chosen = _default_lanes(problem, target) or _default_chunks(problem, target)
    tables = _tables(problem)
    near = [table for table in tables if table / 4 <= max(chosen.table, tables[0]) <= table * 4]
    sizes = [1 << bits for bits in range(5, 11) if problem.k / 16 <= 1 << bits <= max(128, problem.n)]
    for table, threads in itertools.product(near, sizes):
        yield from (Config("block", threads, loads=loads, table=table) for loads in (4, 8))
        if threads >= 256 and problem.vectors > WORTH_SHARING:
            yield Config("split", threads, table=table)
            yield from (Config("cluster", threads, size, table=table) for size in (2, 4, 8) if target.has_clusters)
        for stored in (1 << bits for bits in range(13, MAX_STORED.bit_length())) if threads == 1024 else ():
            if table <= stored <= max(chosen.stored, problem.vectors // 4):
                yield Config("deep", threads, table=table, stored=stored)
