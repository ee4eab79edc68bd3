"""The `Tunable`s of the loss's kernels.

EXP_LOGITS takes x [batch, m, d], the table [batch or 1, n, d], int32 labels [batch, m], and perhaps float32 references
[batch, m]. It gives each token's shift, its sum of exponentials and its label's logit, each [batch, m]. It may also
give the exponentials in x's dtype, [batch, m, n] with zeros up to a multiple of 8 columns. loss/exp_logits.py defines
all those. A label that is no row of the table has the logit 0.

ACCUMULATING_GEMM is the GEMM with one more input, its last. That holds float32 sums, to which it adds the product.

LABEL_ROWS takes the five arrays of `LabelRowsArguments`, and gives the first with the tokens added to it.
"""

import dataclasses
import math

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import framework, heuristic
from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.gemm.planning.problem import Problem
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.loss.planning.arguments import ExpLogitsArguments, LabelRowsArguments
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

ALIGNMENT = 8  # d, and the length of a row of stored exponentials, must be multiples of this
NARROWEST_TILE = 64  # the smallest tile_n, which needs the most scratch
# The costs of the epilogue's steps, in multiples of a plain store's time. They decide between ping-pong and the widest
# tile, which wins where d is large.
_EXPONENTIALS_COST, _STORE_COST, _TANH_COST = 1.0, 1.5, 3.5
# The table is read once for each raster group of tokens. So a group's height is doubled if its x then fits in this.
_RASTER_GROUP_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    transpose_table: bool  # whether the table is [batch or 1, d, n]
    stores: bool  # whether the exponentials are a result
    is_capped: bool  # whether the logits are `soft_cap * tanh(product / soft_cap)`
    soft_cap: float


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _as_dense_call(call: Call) -> Call:
    """The call of the dense GEMM that would give the logits."""
    return Call(call.inputs[:2], dense_gemm.Options(call.inputs[0].dtype, transpose_b=not call.options.transpose_table))


def _results(call: Call) -> list[Array]:
    (logits,) = dense_gemm.results(_as_dense_call(call))
    batch, m, n = logits.shape
    results = [Array((batch, m), "float32")] * 3
    if call.options.stores:
        results.append(Array((batch, m, aligned(n)), logits.dtype))
    return results


def _problem(call: Call) -> Problem:
    """The product as the heuristics see it. The epilogue reduces each tile's columns, so K is never split."""
    cost = _EXPONENTIALS_COST
    if call.options.stores:
        cost += _STORE_COST
    if call.options.is_capped:
        cost += _TANH_COST
    return dense_gemm.problem(_as_dense_call(call)).with_needs(cost=cost, reduced_columns=NARROWEST_TILE, buffers=1)


def _default(call: Call, target: Target) -> Config:
    problem = _problem(call)
    config = heuristic.default(problem, target)
    group_bytes = config.raster_group * config.cluster_m * config.tile_m * problem.k * problem.item_bytes
    if 2 * group_bytes <= _RASTER_GROUP_BYTES:
        return dataclasses.replace(config, raster_group=2 * config.raster_group)
    return config


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    return {
        **dense_gemm.GEMM.static(_as_dense_call(call), config),
        "aligned_out": True,
        "is_capped": call.options.is_capped,
        "stores_exp_logits": call.options.stores,
        "has_references": len(call.inputs) > 3,
    }


def _scratch(call: Call, config: Config) -> list[Array]:
    batch, m, n = dense_gemm.results(_as_dense_call(call))[0].shape
    return [Array((batch, m, -(-n // config.tile_n), 2), "float32")]


def _arguments(call: Call, config: Config, target: Target) -> ExpLogitsArguments:
    first_result, options = len(call.inputs), call.options
    n = Size.of(1, 2 if options.transpose_table else 1)
    if options.stores:
        exp_logits, scratch = first_result + 3, first_result + 4
        out = Matrix(Pointer(exp_logits), Size.of(0, 0), Size.of(0, 1), Size.of(exp_logits, 2))
    else:
        scratch = first_result + 3
        out = Matrix(Pointer(None), Size.of(0, 0), Size.of(0, 1), n)
    return ExpLogitsArguments(
        product=dense_gemm.arguments(_as_dense_call(call), config, target)._replace(out=out),
        n=n,
        soft_cap=options.soft_cap,
        labels=Pointer(2, align=4),
        references=Pointer(3 if len(call.inputs) > 3 else None, align=4),
        shifts=Pointer(first_result),
        exp_sums=Pointer(first_result + 1),
        label_logits=Pointer(first_result + 2),
        tile_sums=Pointer(scratch),
    )


def _random_labels(shape: tuple[int, ...], n: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, n, shape, np.int32)


EXP_LOGITS = Tunable(
    name="loss_exp_logits",
    entry="jax_kernels.kernels.loss.entries:ExpLogitsGemm",
    results=_results,
    default=_default,
    candidates=lambda call, target: heuristic.candidates(_problem(call), target),
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=lambda call, target: dense_gemm.refusal(_as_dense_call(call), target),
    slower=lambda call, target: framework.reduction_is_slower(_problem(call), target),
    untimed=("soft_cap",),
    examples=lambda call: {
        2: _random_labels(call.inputs[2].shape, dense_gemm.results(_as_dense_call(call))[0].shape[2])
    },
)

ACCUMULATING_GEMM = Tunable(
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
    rows = _random_labels(call.inputs[3].shape, math.prod(call.inputs[0].shape[:-1]))
    return {3: np.sort(rows), 4: np.argsort(rows).astype(np.int32)}


LABEL_ROWS = Tunable(
    name="loss_label_rows",
    entry="jax_kernels.kernels.loss.label_rows:AddLabelRows",
    results=lambda call: call.inputs[:1],
    default=lambda call, target: Fixed(),
    candidates=lambda call, target: [Fixed()],
    static=lambda call, config: {"dtype": call.inputs[1].dtype},
    arguments=lambda call, config, target: LabelRowsArguments(
        sums=Pointer(5),
        x=Pointer(1),
        factors=Pointer(2, align=4),
        rows=Pointer(3, align=4),
        order=Pointer(4, align=4),
        tokens=Size.of(1, 0),
        width=Size.of(1, 1),
    ),
    examples=_label_rows_examples,
    exact=True,
    updates=0,
)
