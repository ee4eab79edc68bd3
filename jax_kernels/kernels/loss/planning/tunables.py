"""The declarations of these kernels.

MASSES takes x [batch, m, d], the table [batch or 1, n, d], int32 labels [batch, m], and perhaps float32 references
[batch, m]. It gives each token's shift, its total and its label's logit, [batch, m], and perhaps the masses in x's
dtype, [batch, m, n] with zeros up to a multiple of 8 columns. masses.py defines those. A label that is no row of the
table has the logit 0.

ACCUMULATING is the GEMM with one more input, its last. That holds float32 sums, to which it adds the product.
LABEL_ROWS takes the five arrays of `LabelRows`, and gives the first.
"""

import dataclasses
import math

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import heuristic
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.loss.planning.arguments import ExpLogitsArguments, LabelRowsArguments
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

ALIGNMENT = 8  # of d, and of the masses' rows
NARROWEST_TILE = 64
# In multiples of a plain store's time. They decide between ping-pong and the widest tile, which wins where d is large.
_EXPONENTIALS_COST, _STORE_COST, _TANH_COST = 1.0, 1.5, 3.5
# The table is read once for each band of tokens, so a band is twice as high if its x is no larger than this.
_RASTER_GROUP_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    transpose_table: bool  # whether it is [batch or 1, d, n]
    stores: bool  # whether the masses are a result
    is_capped: bool
    soft_cap: float


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _logits(call: Call) -> Call:
    """The same call as a plain product."""
    return Call(call.inputs[:2], dense_gemm.Options(call.inputs[0].dtype, transpose_b=not call.options.transpose_table))


def _results(call: Call) -> list[Array]:
    (logits,) = dense_gemm.results(_logits(call))
    batch, m, n = logits.shape
    return [Array((batch, m), "float32")] * 3 + [Array((batch, m, aligned(n)), logits.dtype)] * call.options.stores


def _problem(call: Call) -> Problem:
    """As in a search, one block sums all of K, and the chunks of a row that it sums up are its tiles."""
    cost = _EXPONENTIALS_COST + _STORE_COST * call.options.stores + _TANH_COST * call.options.is_capped
    return dense_gemm.problem(_logits(call)).with_needs(cost=cost, reduced_columns=NARROWEST_TILE)


def _default(call: Call, target: Target) -> Config:
    problem = _problem(call)
    config = heuristic.default(problem, target)
    group_bytes = config.raster_group * config.cluster_m * config.tile_m * problem.k * problem.item_bytes
    return (
        dataclasses.replace(config, raster_group=2 * config.raster_group)
        if 2 * group_bytes <= _RASTER_GROUP_BYTES
        else config
    )


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    own = {"is_capped": call.options.is_capped, "stores": call.options.stores, "has_references": len(call.inputs) > 3}
    return {**dense_gemm.GEMM.static(_logits(call), config), "aligned_out": True, **own}


def _scratch(call: Call, config: Config) -> list[Array]:
    batch, m, n = dense_gemm.results(_logits(call))[0].shape
    return [Array((batch, m, -(-n // config.tile_n), 2), "float32")]


def _arguments(call: Call, config: Config, target: Target) -> ExpLogitsArguments:
    first, options = len(call.inputs), call.options
    n, masses = Size.of(1, 1 + options.transpose_table), first + 3 if options.stores else None
    out = Matrix(Pointer(masses), Size.of(0, 0), Size.of(0, 1), Size.of(masses, 2) if masses else n)
    return ExpLogitsArguments(
        product=dense_gemm.arguments(_logits(call), config, target)._replace(out=out),
        n=n,
        soft_cap=options.soft_cap,
        labels=Pointer(2, align=4),
        references=Pointer(3 if first > 3 else None, align=4),
        shifts=Pointer(first),
        totals=Pointer(first + 1),
        picked=Pointer(first + 2),
        pairs=Pointer(first + 3 + options.stores),
    )


def _labels(shape: tuple[int, ...], n: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, n, shape, np.int32)


EXP_LOGITS = Tunable(
    name="loss_exp_logits",
    entry="jax_kernels.kernels.loss.entries:Logits",
    results=_results,
    default=_default,
    candidates=lambda call, target: heuristic.candidates(_problem(call), target),
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=lambda call, target: dense_gemm.refusal(_logits(call), target),
    untimed=("soft_cap",),
    examples=lambda call: {2: _labels(call.inputs[2].shape, dense_gemm.results(_logits(call))[0].shape[2])},
)

ACCUMULATING = Tunable(
    name="gemm_accumulating",
    entry="jax_kernels.kernels.loss.entries:AccumulatingGemm",
    results=dense_gemm.results,
    default=lambda call, target: heuristic.default(dense_gemm.problem(call), target),
    candidates=lambda call, target: heuristic.candidates(dense_gemm.problem(call), target),
    static=dense_gemm.GEMM.static,
    arguments=dense_gemm.arguments,
    refusal=dense_gemm.refusal,
    updates=-1,
)


def _label_rows_examples(call: Call) -> dict[int, np.ndarray]:
    rows = _labels(call.inputs[3].shape, math.prod(call.inputs[0].shape[:-1]))
    return {3: np.sort(rows), 4: np.argsort(rows).astype(np.int32)}


LABEL_ROWS = Tunable(
    name="loss_label_rows",
    entry="jax_kernels.kernels.loss.label_rows:AddLabelRows",
    results=lambda call: call.inputs[:1],
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=lambda call, config: {"dtype": call.inputs[1].dtype},
    arguments=lambda call, config, target: LabelRowsArguments(
        Pointer(5),
        Pointer(1),
        Pointer(2, align=4),
        Pointer(3, align=4),
        Pointer(4, align=4),
        Size.of(1, 0),
        Size.of(1, 1),
    ),
    examples=_label_rows_examples,
    exact=True,
    updates=0,
)
