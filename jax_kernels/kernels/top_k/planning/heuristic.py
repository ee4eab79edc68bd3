"""The configurations that can serve a top-k problem, and the choice of a default among them.

The thresholds come from a sweep of every candidate on an H100, and scale with the target's SM count.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jax_kernels.kernels.top_k.planning import shared_memory
from jax_kernels.runtime.architectures import RESERVED_SHARED_BYTES
from jax_kernels.runtime.target import Target

# In lanes.py, a lane's k best keys must fit its registers, and an index must fit 16 bits. chunks.py is faster long
# before a row reaches that second limit.
LANES_MAX_K, LANES_MAX_N = 32, 8192
# For each k, rounded up to a power of two: the most vectors in a row for which the sorting networks of lanes.py beat
# the fixed cost of giving the row a whole block.
LANES_FASTER_UP_TO = {1: 512, 2: 512, 4: 512, 8: 384, 16: 192, 32: 96}
# One SM draws about a sixtieth of the memory bandwidth. So with fewer blocks than this for each SM, a row is split
# among several blocks.
ENOUGH_BLOCKS_PER_SM = 1 / 3
# A row of up to this many vectors is not split: one block reads it in about the time that a cluster's barriers take.
MAX_UNSPLIT_VECTORS = 4096
# The most vectors for each block of a cluster, past which a separate kernel that uses every SM reads the row faster.
# The first applies when the clusters are too few to draw the full bandwidth, and the second when they are enough.
FEW_CLUSTERS_MAX_VECTORS, ENOUGH_CLUSTERS_MAX_VECTORS = 4096, 32768
# From this many chunk maxima on, searching them in two levels (the method "deep") beats searching them all.
DEEP_FROM_MAXIMA = 8192
# The most chunk maxima of one row in shared memory, and in global scratch.
MAX_SHARED_MAXIMA, MAX_SCRATCH_MAXIMA = 1 << 15, 1 << 17
# The largest k whose lists fit every GPU's shared memory. An unsorted result needs one list, and not two.
MAX_K, MAX_UNSORTED_K = 4096, 8192
# filter.py has a higher fixed cost than chunks.py, but rereads nothing. It is faster from these k on: where there are
# rows for all SMs and they are long, where there are as many and they are short, and where the rows are few.
FILTER_LONG_ROWS_FROM_K, FILTER_SHORT_ROWS_FROM_K, FILTER_FEW_ROWS_FROM_K = 256, 1024, 2048
FILTER_LONG_ROW = 16384  # in elements
# In a row longer than this many times k, even the largest sample holds too few winners to estimate a threshold.
FILTER_MAX_N_PER_K = 512
FILTER_SAMPLE_SIZES = (1024, 2048, 4096, 8192)
# With `lengths`, one row may be far longer than the rest. From this many vectors on, it pays to spread the reading of
# each row over all SMs, in a separate kernel.
UNEVEN_FROM_VECTORS = 1 << 17
# A cluster must lie within one GPC, so clusters can count on only about this share of the SMs.
CLUSTER_SM_SHARE = 0.75
# Searching the maxima and rereading k chunks cost the same with about this many times sqrt(n k) chunks.
BALANCED_CHUNKS_FACTOR = 0.55


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int  # It only guides the choice: every configuration is correct for any number of rows.
    n: int
    k: int
    bits: int  # the width of an element, 16 or 32
    shared_limit: int  # the most bytes of shared memory that a block may have
    sorted: bool = True
    has_lengths: bool = False

    @property
    def vectors(self) -> int:
        """The number of 16-byte vectors in a row."""
        return -(-self.n * self.bits // 128)

    @property
    def capacity(self) -> int:
        """The most ranks that a list of chunks.py holds.

        Normally distributed data sends about 1.3 k elements to the list, and an overflow costs only time.
        """
        max_fitting = (self.shared_limit - shared_memory.lists_offset(1024)) // 16
        return min(min(2 * self.k, self.k + max(1024, self.k // 2)) + 64, max_fitting) // 2 * 2


@dataclasses.dataclass(frozen=True)
class Config:
    method: str  # "lanes" (lanes.py), "filter" (filter.py), or "block", "cluster", "split" or "deep" (chunks.py)
    threads: int  # the threads of one block that work on the same row
    cluster: int = 1
    loads: int = 4  # the vector loads that each thread has in flight
    table: int = 0  # the most chunk maxima of a row in shared memory; for "filter", the size of the sample
    stored: int = 0  # for "deep", the most chunk maxima of a row in global scratch
    float64: bool = False  # whether "lanes" compares 48-bit keys as doubles
    prefetches: bool = False  # whether "filter" prefetches its next vectors into L2

    @property
    def max_chunks(self) -> int:
        """The most chunks that the first pass of chunks.py may cut a row into."""
        return self.stored or self.table

    @property
    def has_scratch(self) -> bool:
        return self.method in ("split", "deep")


def next_power_of_two(minimum: float) -> int:
    """Rounds up to a power of two, which is at least 1."""
    return 1 << (max(1, math.ceil(minimum)) - 1).bit_length()


def _floor_power_of_two(maximum: float) -> int:
    return 1 << max(1, int(maximum)).bit_length() - 1


def _clamp(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)


def _with_margin(count: float) -> float:
    """Adds a few standard deviations to the mean of a count that is about Poisson distributed."""
    return count + shared_memory.DEVIATIONS * math.sqrt(count) + shared_memory.MARGIN


def _likely_survivors(problem: Problem, sample_size: int) -> int:
    """A bound that the number of filter.py's survivors rarely passes.

    The margin is added twice: the kernel adds it when it picks the threshold, and the number of survivors then varies
    as the number of winners in the sample does.
    """
    elements_per_sample = problem.n / sample_size
    sample_survivors = _with_margin(_with_margin(problem.k / elements_per_sample))
    row_survivors = min(problem.n, sample_survivors * elements_per_sample)
    return int(max(row_survivors, problem.k + 8)) + 1


def filter_capacity(problem: Problem, config: Config) -> int:
    """The most ranks that the list of filter.py holds. An overflow costs only time."""
    lists = 2 if problem.sorted else 1
    max_fitting = (problem.shared_limit - shared_memory.lists_offset(config.threads)) // (8 * lists)
    return min(_likely_survivors(problem, config.table), max_fitting) // 2 * 2


def shared_bytes(problem: Problem, config: Config) -> int:
    if config.method == "filter":
        return shared_memory.filter_bytes(
            config.threads, filter_capacity(problem, config), config.table, problem.sorted
        )
    return shared_memory.shared_bytes(config.threads, problem.capacity, config.table)


def _lanes_config(problem: Problem, target: Target, lanes: int) -> Config:
    return Config("lanes", lanes, float64=problem.bits == 32 and target.has_fast_float64)


def _table_sizes(problem: Problem) -> list[int]:
    """The sizes for the table of chunk maxima that are useful and fit in shared memory, in ascending order.

    With fewer than 4 k chunks, too much of the row is reread.
    """
    largest = _clamp(next_power_of_two(problem.vectors + 1), 64, MAX_SHARED_MAXIMA)
    sizes = [1 << bits for bits in range(6, largest.bit_length())]
    sizes = [size for size in sizes if shared_memory.shared_bytes(1024, problem.capacity, size) <= problem.shared_limit]
    return [size for size in sizes if size >= min(4 * problem.k, sizes[-1])]


def _default_lanes(problem: Problem, target: Target) -> Config | None:
    padded_k = next_power_of_two(problem.k)
    has_few_rows = problem.rows < 8 * target.sms
    if problem.vectors > LANES_FASTER_UP_TO.get(padded_k, 0) or (padded_k == LANES_MAX_K and has_few_rows):
        return None
    # Merging across lanes is extra work, so a row gets only enough lanes to fill the GPU and to coalesce its loads.
    lanes = next_power_of_two(max(256 * target.sms / problem.rows, problem.n / (32 * padded_k), 4))
    return _lanes_config(problem, target, min(lanes, _max_lanes(problem)))


def _max_lanes(problem: Problem) -> int:
    return _clamp(next_power_of_two(problem.n / max(16, problem.k)), 2, 32)


def _max_cluster_size(problem: Problem, target: Target) -> int:
    """The largest cluster size with which the clusters of all rows run at once."""
    return min(8, _floor_power_of_two(CLUSTER_SM_SHARE * target.sms / problem.rows)) if target.has_clusters else 1


def _has_uneven_rows(problem: Problem, target: Target) -> bool:
    """Says whether `lengths` may leave a few blocks reading long rows while the other SMs are idle."""
    return problem.has_lengths and problem.vectors >= UNEVEN_FROM_VECTORS and problem.rows <= 8 * target.sms


def _filter_is_faster(problem: Problem, target: Target) -> bool:
    if problem.rows < 0.75 * target.sms:
        min_k = FILTER_FEW_ROWS_FROM_K
    elif problem.n >= FILTER_LONG_ROW:
        min_k = FILTER_LONG_ROWS_FROM_K
    else:
        min_k = FILTER_SHORT_ROWS_FROM_K
    return problem.k >= min_k and problem.n <= FILTER_MAX_N_PER_K * problem.k and not _has_uneven_rows(problem, target)


def _default_filter(problem: Problem, target: Target) -> Config | None:
    """Gives a configuration of filter.py, or None where chunks.py is the better choice.

    It takes the smallest block, and then the smallest sample, with which the lists fit: small blocks best overlap the
    slow phases of one row with the reading of another, and small samples cost least.
    """
    if problem.k <= MAX_K and not _filter_is_faster(problem, target):
        return None
    min_cluster = 2 if target.has_clusters and 2 * problem.rows <= target.sms else 1
    cluster = min(
        max(_max_cluster_size(problem, target), min_cluster),
        _floor_power_of_two(problem.vectors / (MAX_UNSPLIT_VECTORS // 2)),
    )
    # Where much of a row is selected, the winners have both signs. Their keys then span a wide range, and crowd into
    # few bins of the counting sort, unless the block is the largest and so has the most bins.
    max_blocks_per_sm = 1 if problem.sorted and problem.k > problem.n / 4 else -(-problem.rows // target.sms)
    for (blocks_per_sm, threads), sample_size in itertools.product(
        ((3, 256), (2, 512), (1, 1024)), FILTER_SAMPLE_SIZES
    ):
        needed_bytes = shared_memory.filter_bytes(
            threads, _likely_survivors(problem, sample_size), sample_size, problem.sorted
        )
        fits = blocks_per_sm * (needed_bytes + RESERVED_SHARED_BYTES) <= problem.shared_limit + RESERVED_SHARED_BYTES
        if blocks_per_sm <= max_blocks_per_sm and fits:
            prefetches = problem.rows > 4 * target.sms and problem.n < 64 * problem.k
            return Config("filter", threads, cluster, table=sample_size, prefetches=prefetches)
    return Config("filter", 1024, cluster, table=FILTER_SAMPLE_SIZES[-1]) if problem.k > MAX_K else None


def default(problem: Problem, target: Target) -> Config:
    return _default_lanes(problem, target) or _default_filter(problem, target) or _default_chunks(problem, target)


def _default_chunks(problem: Problem, target: Target) -> Config:
    rows, k, vectors = problem.rows, problem.k, problem.vectors
    table_sizes = _table_sizes(problem)
    balanced_chunks = next_power_of_two(math.sqrt(problem.n * k) * BALANCED_CHUNKS_FACTOR)
    table = _clamp(balanced_chunks, table_sizes[0], table_sizes[-1])
    if rows >= ENOUGH_BLOCKS_PER_SM * target.sms and _has_uneven_rows(problem, target):
        return Config("split", 1024 if rows <= 2 * target.sms else 512, table=table)
    if rows >= ENOUGH_BLOCKS_PER_SM * target.sms or vectors <= MAX_UNSPLIT_VECTORS:
        # Blocks that are all resident at once end together. If there are more, small ones best overlap the slow
        # phases of one row with the reading of another.
        resident_threads = _floor_power_of_two(1024 * target.sms / rows)
        threads = min(resident_threads, next_power_of_two(max(vectors / 8, math.sqrt(problem.n * k) / 4, 128)))
        threads = max(threads, next_power_of_two(max(k / 4, min(vectors / 16, 256))))
        threads = _clamp(threads, 32, 1024)
        return Config("block", threads, loads=8 if vectors >= 8 * threads else 4, table=table)
    threads = _clamp(table // 4, 256, 1024)
    if balanced_chunks >= DEEP_FROM_MAXIMA and problem.n >= 2048 * k:
        stored = min(4 * balanced_chunks, MAX_SCRATCH_MAXIMA // 2 if problem.n < 1 << 26 else MAX_SCRATCH_MAXIMA)
        table = _clamp(next_power_of_two(8 * k), 2048, table_sizes[-1])
        return Config("deep", 1024, table=table, stored=max(stored, table))
    cluster = _max_cluster_size(problem, target)
    max_vectors = (
        ENOUGH_CLUSTERS_MAX_VECTORS if rows * cluster >= ENOUGH_BLOCKS_PER_SM * target.sms else FEW_CLUSTERS_MAX_VECTORS
    )
    if cluster > 1 and vectors <= max_vectors * cluster:
        return Config("cluster", 1024 if cluster < 8 else max(512, threads), cluster, table=table)
    return Config("split", threads, table=table)


def _filter_candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if problem.k < FILTER_LONG_ROWS_FROM_K:
        return
    clusters = (1, 2, 4, 8) if target.has_clusters and problem.rows <= target.sms else (1,)
    combinations = itertools.product((256, 512, 1024), clusters, FILTER_SAMPLE_SIZES, (False, True))
    for threads, cluster, sample_size, prefetches in combinations:
        yield Config("filter", threads, cluster, table=sample_size, prefetches=prefetches)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    """Gives the configurations for the tuner to try, all of which give the same result.

    With `sorted=False`, filter.py writes the winners in the order of their indices, while the other methods still sort
    them. So the candidates are then only those that give the same order as the default.
    """
    if problem.sorted:
        return itertools.chain(_lanes_and_chunks_candidates(problem, target), _filter_candidates(problem, target))
    if default(problem, target).method == "filter":
        return _filter_candidates(problem, target)
    return _lanes_and_chunks_candidates(problem, target)


def _lanes_and_chunks_candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if problem.k <= LANES_MAX_K and problem.n <= LANES_MAX_N:
        yield from (_lanes_config(problem, target, 1 << bits) for bits in range(1, _max_lanes(problem).bit_length()))
    baseline = _default_lanes(problem, target) or _default_chunks(problem, target)
    table_sizes = _table_sizes(problem)
    nearby_sizes = [table for table in table_sizes if table / 4 <= max(baseline.table, table_sizes[0]) <= table * 4]
    block_sizes = [1 << bits for bits in range(5, 11) if problem.k / 16 <= 1 << bits <= max(128, problem.n)]
    for table, threads in itertools.product(nearby_sizes, block_sizes):
        yield from (Config("block", threads, loads=loads, table=table) for loads in (4, 8))
        if threads >= 256 and problem.vectors > MAX_UNSPLIT_VECTORS:
            yield Config("split", threads, table=table)
            if target.has_clusters:
                yield from (Config("cluster", threads, size, table=table) for size in (2, 4, 8))
        if threads == 1024:
            for stored in (1 << bits for bits in range(13, MAX_SCRATCH_MAXIMA.bit_length())):
                if table <= stored <= max(baseline.stored, problem.vectors // 4):
                    yield Config("deep", threads, table=table, stored=stored)
