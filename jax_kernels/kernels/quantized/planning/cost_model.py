"""A model of a quantised product's time, by which the default tiling is picked. benchmarks/cost_model.py fits it."""

import dataclasses
import functools
import math
import statistics

from jax_kernels.kernels.gemm import arch
from jax_kernels.kernels.gemm.planning.problem import soft_maximum
from jax_kernels.kernels.gemm.planning.tiling import Tiling
from jax_kernels.kernels.quantized.planning.traits import TILE_K, QuantizedTraits
from jax_kernels.runtime.target import Target


def _tiles_of_group(mean: int, height: int) -> float:
    """On average, where rows fall into groups at random."""
    sizes = (mean + deviations * math.sqrt(mean) for deviations in (-1.3, -0.5, 0, 0.5, 1.3))
    return statistics.fmean(max(1, math.ceil(size / height)) for size in sizes)


@dataclasses.dataclass(frozen=True)
class Problem:
    variant: QuantizedTraits  # but for its tiling
    batch: int
    m: int
    n: int
    k: int
    groups: int  # of a ragged product
    is_routed: bool
    is_aligned: bool  # whether the result's rows are

    @functools.lru_cache(maxsize=16384)  # noqa: B019  (Both are small values.)
    def tiled(self, c: Tiling) -> QuantizedTraits:
        return dataclasses.replace(self.variant, **{x.name: getattr(c, x.name) for x in dataclasses.fields(Tiling)})

    def tiles(self, c: Tiling) -> float:
        down = _tiles_of_group(self.m, c.tile_m) if self.groups and self.batch > 1 else math.ceil(self.m / c.tile_m)
        return self.batch * down * math.ceil(self.n * (1 + self.variant.gated) / c.tile_n)


@dataclasses.dataclass(frozen=True)
class Costs:
    """Times are in microseconds. A strip's work is that for one step, and tokens are counted in hundreds."""

    multiply: float = 0.126  # a strip of 16-bit numbers
    int4: float = 0.105  # to widen a strip
    fp4: float = 0.124
    bytes: float = 0.157
    scale: float = 0.0691  # a strip's accumulators, once
    by_token: float = 0.158  # the same, where each token has its own scale
    wait: float = 0.074  # for a group's last wgmma
    fill: float = 0.0103  # for a kilobyte to enter shared memory
    l2_read: float = 0.00727  # for a kilobyte to leave L2, while all SMs read
    epilogue: float = 0.339  # of a strip
    tile_start: float = 0.341
    launch: float = 3.2
    split_start: float = 0.209
    split_sum: float = 0.916
    steps_sum: float = 0.359
    # The rest are factors.
    exposed: float = 0.434  # the share of a consumer's multiplying that its own other work does not hide
    shared_pipes: float = 0.894  # the share of that other work which holds up another consumer's multiplying
    crowding: float = 0.093  # Clusters are placed unevenly where an SM holds several blocks.
    uneven: float = 0.102  # The memory is this much slower in a last wave that is nearly empty.


COSTS = Costs()


def _step(p: Problem, traits: QuantizedTraits, blocks: int, busy: float, costs: Costs) -> float:
    """For each of `blocks` on an SM to take a step. `busy` is the share of the SMs that are at work."""
    tokens = 2 * traits.accumulators / 100
    multiply = costs.multiply * tokens / (1 if traits.widens else 2)
    if traits.widens:
        other = {"int4": costs.int4, "float4_e2m1fn": costs.fp4}.get(traits.b_dtype, costs.bytes)
        other += costs.scale * tokens * traits.groups * traits.promotes
    else:
        other = (costs.by_token if traits.swapped or traits.b_span == 1 else costs.scale) * tokens
    alone = costs.wait * traits.groups + traits.strips * (other + costs.exposed * multiply)
    kilobytes = blocks * (traits.stage_bytes - traits.a_bytes * (1 - min(1, p.m / traits.tile_m))) / 1024
    strips = blocks * traits.tile_consumers * traits.strips
    times = (
        strips * (multiply + costs.shared_pipes * other),
        strips * other,
        costs.fill * kilobytes,
        costs.l2_read * busy * kilobytes,
    )
    return soft_maximum(alone / traits.split_steps, *times)


def microseconds(p: Problem, c: Tiling, target: Target, costs: Costs = COSTS) -> float:
    traits, blocks = p.tiled(c), p.tiles(c) * c.split_k
    turns = math.ceil(blocks / (arch.resident_clusters(c, target) * c.cluster))
    together = min(turns, c.blocks)
    tile = math.ceil(p.k / TILE_K / c.split_k) * _step(p, traits, together, min(1, blocks / target.sms), costs)
    area = c.strips * c.tile_consumers * 2 * c.accumulators / 100
    tile += costs.epilogue * area + (costs.split_start + costs.split_sum * area) * (c.split_k > 1)
    tile += costs.tile_start + costs.steps_sum * (c.split_steps > 1)
    tile *= 1 + costs.crowding * (c.blocks > 1 and c.cluster > 1)
    memory = p.batch * p.k * (p.n * (1 + traits.gated) * traits.b_row_bytes / TILE_K + 2 * p.m) / target.rates.bytes
    waves = blocks / (target.sms * together)
    memory *= 1 + costs.uneven * (1 - waves / math.ceil(waves))
    return costs.launch + soft_maximum(turns / together * tile, memory)
