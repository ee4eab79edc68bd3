"""The `Tunable`s of the loss's kernels.

EXP_LOGITS takes x [batch, m, d], the table [batch or 1, n, d], perhaps a bias [batch or 1, n], int32 labels [batch, m],
and then those of `TokenInputs` that its options name. `result_names` lists its results. They are [batch, m], except the
exponentials, which are in x's dtype, [batch, m, n] with zeros up to a multiple of 8 columns. loss/exp_logits.py defines
all those. A label that is no row of the table has the logit 0.

A count is int32 [1], the number of first tokens that are not ignored (loss/counted.py). Results for the others are
undefined. EXP_LOGITS may have one as its last input.

TOKENS_GRADIENT and TABLE_GRADIENT are the GEMM with a count as their last input, whose result is float32. The first
gives its result in the first member of a batch. ACCUMULATING_GEMM is the second with one more input, which holds sums
that it adds the product to.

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
from jax_kernels.kernels.loss.planning.arguments import (
    CountedGemmArguments,
    ExpLogitsArguments,
    LabelRowsArguments,
    Statistics,
    TokenInputs,
)
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Fixed, Tunable

ALIGNMENT = 8  # d, and the length of a row of stored exponentials, must be multiples of this
NARROWEST_TILE = 64  # the smallest tile_n, which needs the most scratch
_INVARIANT_TILE = 128  # the widest tile_n that every architecture has for every number of tokens
# The costs of the epilogue's steps, in multiples of a plain store's time. They decide between ping-pong and the widest
# tile, which wins where d is large.
_EXPONENTIALS_COST, _STORE_COST, _TANH_COST = 1.0, 1.5, 3.5
# A bias, the entropy, the best column and the slopes take two or three instructions each, and each adds this cost.
_FURTHER_STEP_COST = 0.5
# The table is read once for each raster group of tokens. So a group's height is doubled if its x then fits in this.
_RASTER_GROUP_BYTES = 32 << 20
# The slices of x's gradient are at most so many, and so large together. A larger gradient has tiles enough.
_MAX_SLICES, _SLICES_BYTES = 8, 64 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    transpose_table: bool  # whether the table is [batch or 1, d, n]
    stores: bool  # whether the exponentials are a result
    is_capped: bool  # whether the logits are `soft_cap * tanh(product / soft_cap)`
    soft_cap: float
    has_bias: bool = False
    token_inputs: tuple[str, ...] = ()  # the fields of `TokenInputs` that follow the labels
    gives_entropy: bool = False
    gives_best: bool = False
    is_counted: bool = False


def result_names(options: Options) -> list[str]:
    names = ["shifts", "exp_sums", "label_logits"]
    if options.stores:
        names.append("exp_logits")
    if options.gives_entropy:
        names.append("exponent_sums")
    if options.gives_best:
        names += ["best_logits", "best_columns"]
    return names


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _as_dense_call(call: Call) -> Call:
    """The call of the dense GEMM that would give the logits."""
    extras = ("bias",) if call.options.has_bias else ()
    options = dense_gemm.Options(call.inputs[0].dtype, transpose_b=not call.options.transpose_table, extras=extras)
    return Call(call.inputs[: 2 + len(extras)], options)


def _labels_buffer(call: Call) -> int:
    return len(_as_dense_call(call).inputs)


def _results(call: Call) -> list[Array]:
    (logits,) = dense_gemm.results(_as_dense_call(call))
    batch, m, n = logits.shape
    others = {"exp_logits": Array((batch, m, aligned(n)), logits.dtype), "best_columns": Array((batch, m), "int32")}
    return [others.get(name, Array((batch, m), "float32")) for name in result_names(call.options)]


def _problem(call: Call) -> Problem:
    """The product as the heuristics see it. The epilogue reduces each tile's columns, so K is never split."""
    options = call.options
    further_steps = options.has_bias, options.gives_entropy, options.gives_best, "slopes" in options.token_inputs
    cost = _EXPONENTIALS_COST + sum(further_steps) * _FURTHER_STEP_COST
    if options.stores:
        cost += _STORE_COST
    if options.is_capped:
        cost += _TANH_COST
    return dense_gemm.problem(_as_dense_call(call)).with_needs(
        cost=cost, reduced_columns=NARROWEST_TILE, buffers=1, invariant_width=_INVARIANT_TILE
    )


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
        "token_inputs": " ".join(call.options.token_inputs),
        "gives_entropy": call.options.gives_entropy,
        "gives_best": call.options.gives_best,
        "is_counted": call.options.is_counted,
    }


def _scratch_by_name(call: Call, config: Config) -> dict[str, Array]:
    batch, m, n = dense_gemm.results(_as_dense_call(call))[0].shape
    tiles = -(-n // config.tile_n)
    scratch = {"tile_sums": Array((batch, m, tiles, 2), "float32")}
    if call.options.gives_entropy or call.options.gives_best:
        scratch["tile_records"] = Array((batch, m, tiles, 4), "float32")
    return scratch


def _arguments(call: Call, config: Config, target: Target) -> ExpLogitsArguments:
    options = call.options
    names = ["labels", *options.token_inputs]
    if options.is_counted:
        names.append("count")
    names += [*result_names(options), *_scratch_by_name(call, config)]
    buffers = {name: buffer for buffer, name in enumerate(names, _labels_buffer(call))}
    n = Size.of(1, 2 if options.transpose_table else 1)
    columns = Size.of(buffers["exp_logits"], 2) if options.stores else n
    out = Matrix(Pointer(buffers.get("exp_logits")), Size.of(0, 0), Size.of(0, 1), columns)
    return ExpLogitsArguments(
        product=dense_gemm.arguments(_as_dense_call(call), config, target)._replace(out=out),
        n=n,
        soft_cap=options.soft_cap,
        inputs=TokenInputs(*(Pointer(buffers.get(name), align=4) for name in TokenInputs._fields)),
        labels=Pointer(buffers["labels"], align=4),
        shifts=Pointer(buffers["shifts"]),
        exp_sums=Pointer(buffers["exp_sums"]),
        label_logits=Pointer(buffers["label_logits"]),
        tile_sums=Pointer(buffers["tile_sums"]),
        statistics=Statistics(*(Pointer(buffers.get(name)) for name in Statistics._fields)),
        count=Pointer(buffers.get("count"), align=4),
    )


def _random_labels(shape: tuple[int, ...], n: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, n, shape, np.int32)


def _examples(call: Call) -> dict[int, np.ndarray]:
    labels, (logits,) = _labels_buffer(call), dense_gemm.results(_as_dense_call(call))
    examples = {labels: _random_labels(call.inputs[labels].shape, logits.shape[2])}
    if "inverse_temperatures" in (names := call.options.token_inputs):
        examples[labels + 1 + names.index("inverse_temperatures")] = np.ones(call.inputs[labels].shape, np.float32)
    if call.options.is_counted:
        examples[len(call.inputs) - 1] = np.array([logits.shape[1]], np.int32)
    return examples


def _without_count(call: Call) -> Call:
    """The call of EXP_LOGITS whose tuning results this one shares."""
    if not call.options.is_counted:
        return call
    return Call(call.inputs[:-1], dataclasses.replace(call.options, is_counted=False))


EXP_LOGITS = Tunable(
    name="loss_exp_logits",
    entry="jax_kernels.kernels.loss.entries:ExpLogitsGemm",
    results=_results,
    default=_default,
    candidates=lambda call, target: heuristic.candidates(_problem(call), target),
    static=_static,
    arguments=_arguments,
    scratch=lambda call, config: list(_scratch_by_name(call, config).values()),
    refusal=lambda call, target: dense_gemm.refusal(_as_dense_call(call), target),
    slower=lambda call, target: framework.reduction_is_slower(_problem(call), target),
    untimed=("soft_cap", "token_inputs"),
    tuned_as=_without_count,
    examples=_examples,
)


def _count_buffer(call: Call) -> int:
    return 2 + len(call.options.extras)


def _counted_problem(call: Call) -> Problem:
    """A block may find that it has no tile, so no blocks share one's K."""
    return dense_gemm.problem(call).with_needs(splits_k=False)


def _counted_arguments(call: Call, config: Config, target: Target) -> CountedGemmArguments:
    return CountedGemmArguments(dense_gemm.arguments(call, config, target), Pointer(_count_buffer(call), align=4))


def _as_uncounted_gemm(call: Call) -> Call:
    """The call without its count, which has the same tuning results."""
    count = _count_buffer(call)
    return Call(call.inputs[:count] + call.inputs[count + 1 :], call.options)


def _slices_type(call: Call) -> Array:
    _, m, d = dense_gemm.results(call)[0].shape
    slice_bytes = 4 * dense_gemm.size_or_default(m) * d
    return Array((max(1, min(_MAX_SLICES, _SLICES_BYTES // slice_bytes)), m, d), "float32")


def _sliced_problem(call: Call) -> Problem:
    problem, slices = _counted_problem(call), _slices_type(call).shape[0]
    return dataclasses.replace(problem, batch=slices, k=-(-problem.k // slices))


TABLE_GRADIENT = Tunable(
    name="loss_table_gradient",
    entry="jax_kernels.kernels.loss.entries:TableGradientGemm",
    results=dense_gemm.results,
    default=lambda call, target: heuristic.default(_counted_problem(call), target),
    candidates=lambda call, target: heuristic.candidates(_counted_problem(call), target),
    static=lambda call, config: {**dense_gemm.GEMM.static(call, config), "adds": False},
    arguments=_counted_arguments,
    refusal=dense_gemm.refusal,
    tuned_as=_as_uncounted_gemm,
    tuned_under=dense_gemm.GEMM.name,
    examples=lambda call: {_count_buffer(call): np.array([call.inputs[0].shape[1]], np.int32)},
)
TOKENS_GRADIENT = dataclasses.replace(
    TABLE_GRADIENT,
    name="loss_tokens_gradient",
    entry="jax_kernels.kernels.loss.entries:TokensGradientGemm",
    results=lambda call: [_slices_type(call)],
    default=lambda call, target: heuristic.default(_sliced_problem(call), target),
    candidates=lambda call, target: heuristic.candidates(_sliced_problem(call), target),
    static=lambda call, config: {**dense_gemm.GEMM.static(call, config), "max_slices": _slices_type(call).shape[0]},
)
ACCUMULATING_GEMM = dataclasses.replace(
    TABLE_GRADIENT,
    name="gemm_accumulating",
    static=lambda call, config: {**dense_gemm.GEMM.static(call, config), "adds": True},
    tuned_under=None,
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
