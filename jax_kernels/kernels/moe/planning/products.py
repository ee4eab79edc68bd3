"""The `Tunable`s of the layer's four grouped products. The options name a call's inputs, with a and b first.

`a` is [1, rows, K] and `b` [groups, K, N] or its transpose. A gathered operand has a row for each token instead.

- UP gathers `a`. The layout says where the gate and up lie among the columns of `b` and of any `bias` [groups, N],
  unless up's are in `second_b` and `up_bias`. It gives the activation, [1, entries, n]. If it saves the
  pre-activations, it also gives the gate and any up, each [entries, n] in the order of the entries.
- DOWN gives `a @ b`, plus `second_a @ second_b` or a `bias` if it has those inputs.
- GATE_BACKWARD gathers `a`, the layer's cotangent, and its `b` is the down matrices. With the pre-activations and the
  routing weights, it gives the activation times those weights, the partial sums of the weights' gradients, and the
  pre-activations' gradients, in the layout of the first matrices.
- WEIGHT_GRADIENT gives each expert's `a.T @ b`, where both are [1, rows, any] and one is gathered.

For a few tokens, UP and DOWN take the `experts` [tokens, k] in place of the routing's maps (moe/few_tokens.py). Nothing
is gathered, their results have `entries * tokens` rows, and UP also gives each entry's row. It takes DOWN's matrices as
`next_b`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jax_kernels.expressions.activations import kernel_text
from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import heuristic, ragged_heuristic
from jax_kernels.kernels.gemm.planning.problem import EpilogueNeeds, Problem
from jax_kernels.kernels.gemm.planning.ragged_heuristic import RowDistributions
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import (
    COLUMNS_PER_SUM,
    TILE_HEIGHTS,
    ExpertGemmArguments,
    TrainingArguments,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.launch import Pointer, Scalar, Slot
from jax_kernels.runtime.shapes import Extent
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# Most of an epilogue runs during the next tile's steps, so it costs this share of a plain store.
_DEFERRED_EPILOGUE_COST = 0.5
_LARGEST_TILE_M, _LARGEST_TILE_N = 128, 256  # Hopper's largest tile
# With this many rows for each expert, the largest tile is some 3% faster, even if it pads the columns by this share.
_FEW_TILES_OF_ROWS, _MAX_PADDING = range(192, 448), 0.11


@dataclasses.dataclass(frozen=True)
class Options:
    inputs: tuple[str, ...]  # the names of the call's inputs, in order
    experts_per_token: int
    gathered: str | None = None  # "a" or "b", if that operand has a row for each token
    transpose_b: bool = False
    activation: str | None = None
    is_pair: bool = False  # whether the gate and up have an array each
    saves_pre_activations: bool = False
    layout: str = "halves"

    @property
    def arity(self) -> int:
        """The number of pre-activations."""
        return 1 if self.layout == "ungated" else 2


def _inputs_by_name(call: Call) -> dict[str, Array]:
    return dict(zip(call.options.inputs, call.inputs, strict=True))


def _is_weight_gradient(call: Call) -> bool:
    return "order" in call.options.inputs


def _is_sorted(call: Call) -> bool:
    return "experts" not in call.options.inputs


def _expert_count(call: Call) -> int:
    return routing.expert_count(_inputs_by_name(call)["tables"]) if _is_sorted(call) else int(call.inputs[1].shape[0])


def _entry_count(call: Call) -> Extent:
    if not _is_sorted(call):
        return math.prod(_inputs_by_name(call)["experts"].shape)
    return _inputs_by_name(call)["entries"].shape[0] if call.options.gathered else call.inputs[0].shape[1]


def _unsorted_tokens(call: Call) -> int:
    return 0 if _is_sorted(call) else int(_inputs_by_name(call)["experts"].shape[0])


def _as_dense_call(call: Call) -> Call:
    """The product of whole matrices that has the same kernel arguments."""
    options = dense_gemm.Options(
        call.inputs[0].dtype, _is_weight_gradient(call), call.options.transpose_b, call.options.activation
    )
    return Call(call.inputs[:2], options)


def _b_columns(call: Call) -> int:
    b = call.inputs[1].shape
    return int(b[1] if call.options.transpose_b else b[2])


def _rows_type(call: Call, width: int) -> Array:
    """The type of an array with a row for each entry, or in a layer that is not sorted, for each entry and token."""
    rows = _entry_count(call) if _is_sorted(call) else _entry_count(call) * _unsorted_tokens(call)
    return Array((1, rows, width), call.inputs[0].dtype)


def _up_results(call: Call) -> dict[str, Array]:
    out = _rows_type(call, _b_columns(call) // (1 if call.options.is_pair else call.options.arity))
    if not _is_sorted(call):
        return {"out": out, "rows": Array((_entry_count(call),), "int32")}
    saved = ("gate", "up")[: call.options.arity] if call.options.saves_pre_activations else ()
    return {"out": out, **dict.fromkeys(saved, Array(out.shape[1:], out.dtype))}


def _down_results(call: Call) -> dict[str, Array]:
    return {"out": _rows_type(call, _b_columns(call))}


def _gate_backward_results(call: Call) -> dict[str, Array]:
    n = _b_columns(call)
    sums = Array((_entry_count(call), -(-n // COLUMNS_PER_SUM)), "float32")
    results = {"out": _rows_type(call, n), "weight_gradient_sums": sums}
    if call.options.is_pair:
        return results | {"gate_gradient": _rows_type(call, n), "up_gradient": _rows_type(call, n)}
    return results | {"gate_gradient": _rows_type(call, call.options.arity * n)}


def _weight_gradient_results(call: Call) -> dict[str, Array]:
    return {"out": Array((_expert_count(call), call.inputs[0].shape[2], _b_columns(call)), call.inputs[0].dtype)}


def _examples(call: Call) -> dict[int, np.ndarray]:
    experts = routing.example_experts(_entry_count(call), _expert_count(call))
    if not _is_sorted(call):
        like = _inputs_by_name(call)["experts"]
        return {call.options.inputs.index("experts"): experts.reshape(like.shape).astype(like.dtype)}
    maps = routing.reference_maps(experts, _expert_count(call))
    named = maps._asdict() | {"slots": maps.entries}
    return {i: named[name] for i, name in enumerate(call.options.inputs) if name in named}


def _epilogue_needs(call: Call, *, is_gated: bool) -> EpilogueNeeds:
    """What a product asks of its tiling.

    Where groups divide the rows, a deferred epilogue holds one strip, and the routing has tables for only some heights.
    """
    buffers = 2 if "weights" in call.options.inputs else 1  # The gradients' epilogue fetches into a second.
    needs = EpilogueNeeds(_DEFERRED_EPILOGUE_COST, is_gated, max_consumers=2, buffers=buffers)
    if _is_weight_gradient(call):
        return needs
    return dataclasses.replace(needs, max_deferred_strips=1, cluster_heights=TILE_HEIGHTS)


def _suits_largest_tile(call: Call, even: Problem) -> bool:
    """Whether Hopper's largest tile is the fastest, for a reason that the cost model does not know.

    That tile hides a gather best. And where a matrix serves only a few tiles of rows, it gains more than padding costs.
    """
    if call.options.gathered == "a" and even.n % _LARGEST_TILE_N == 0 and even.m >= 2 * _LARGEST_TILE_M:
        return True
    rows = even.k if _is_weight_gradient(call) else even.m
    return rows in _FEW_TILES_OF_ROWS and -even.columns % _LARGEST_TILE_N <= _MAX_PADDING * even.columns


def training_arguments(buffers: Mapping[str, int]) -> TrainingArguments:
    """Points each training argument at the call's buffer of that name. Without passes, a slot is an entry."""
    pointers = TrainingArguments(*(Pointer(buffers.get(name)) for name in TrainingArguments._fields))
    return pointers if "slots" in buffers else pointers._replace(slots=Pointer(buffers.get("entries")))


def _expert_gemm(
    name: str,
    entry: str,
    results: Callable[[Call], dict[str, Array]],
    static: Callable[[Call], dict[str, Scalar]] = lambda call: {},
) -> Tunable[Config]:
    """Declares one product, from its entry class, its results by name, and any static arguments of its own."""

    def row_distributions(call: Call) -> RowDistributions:
        dense, options = dense_gemm.problem(_as_dense_call(call)), call.options
        n = results(call)["out"].shape[2]
        k = 2 * dense.k if "second_a" in options.inputs else dense.k
        needs = _epilogue_needs(call, is_gated=entry == "UpProjection" and options.arity == 2)
        dense = dataclasses.replace(dense, epilogue=needs, gathered=options.gathered, n=n, k=k)
        if not _is_sorted(call):
            used = ragged_heuristic.used_groups(_entry_count(call), _expert_count(call))
            few_tokens = dataclasses.replace(dense, batch=used, m=_unsorted_tokens(call), ragged="rows")
            return RowDistributions(few_tokens, few_tokens)
        ragged = "k" if _is_weight_gradient(call) else "rows"
        return ragged_heuristic.row_distributions(
            dense,
            ragged,
            dense_gemm.size_or_default(_entry_count(call)),
            _expert_count(call),
            options.experts_per_token,
        )

    def tilings(call: Call, target: Target) -> tuple[Config, ...]:
        configs = ragged_heuristic.tilings(row_distributions(call), target)
        return configs if _is_sorted(call) else tuple(config for config in configs if config.cluster == 1)

    def default(call: Call, target: Target) -> Config:
        distributions, configs = row_distributions(call), tilings(call, target)
        if target.has_wgmma and _suits_largest_tile(call, distributions.even):
            largest = tuple(x for x in configs if (x.tile_m, x.tile_n) == (_LARGEST_TILE_M, _LARGEST_TILE_N))
            configs = largest or configs
        return ragged_heuristic.best(distributions, configs, target)

    def candidates(call: Call, target: Target) -> Iterator[Config]:
        return heuristic.with_raster_groups(row_distributions(call).even, tilings(call, target))

    def all_static(call: Call, config: Config) -> dict[str, Scalar]:
        gathers = {f"gathers_{name}": call.options.gathered == name for name in "ab"}
        inputs = _inputs_by_name(call)
        shared = {
            "ragged": "k" if _is_weight_gradient(call) else "rows",
            "bias_dtype": inputs["bias"].dtype if "bias" in inputs else None,
            "index_bits": 0 if _is_sorted(call) else dtypes.bits(inputs["experts"].dtype),
        }
        return {**dense_gemm.static_traits(_as_dense_call(call), config), **gathers, **shared, **static(call)}

    def arguments(call: Call, config: Config, target: Target) -> ExpertGemmArguments:
        buffers = {name: i for i, name in enumerate((*call.options.inputs, *results(call)))}
        pointers: dict[str, Slot] = {name: Pointer(buffers.get(name)) for name in ExpertGemmArguments._fields}
        product = dense_gemm.arguments(_as_dense_call(call), config, target, out=buffers["out"])
        return ExpertGemmArguments(**pointers)._replace(
            product=product._replace(bias=dense_gemm.vector(buffers.get("bias"))),
            groups=_expert_count(call),
            training=training_arguments(buffers),
            experts_per_token=call.options.experts_per_token,
            tokens=_unsorted_tokens(call),
        )

    return Tunable(
        name=name,
        entry=f"jax_kernels.kernels.moe.entries:{entry}",
        results=lambda call: list(results(call).values()),
        default=default,
        candidates=candidates,
        static=all_static,
        arguments=arguments,
        refusal=lambda call, target: dense_gemm.refusal(_as_dense_call(call), target),
        examples=_examples,
    )


def _up_static(call: Call) -> dict[str, Scalar]:
    options = call.options
    function = kernel_text(options.activation, options.arity)
    return {"function": function, "layout": options.layout, "saves_pre_activations": options.saves_pre_activations}


def _gate_backward_static(call: Call) -> dict[str, Scalar]:
    options = call.options
    function = kernel_text(options.activation, options.arity, with_gradients=True)
    return {"function": function, "layout": options.layout, "weights_dtype": _inputs_by_name(call)["weights"].dtype}


UP = _expert_gemm("moe_up", "UpProjection", _up_results, _up_static)
DOWN = _expert_gemm(
    "moe_down", "DownProjection", _down_results, lambda call: {"sums_two_products": "second_a" in call.options.inputs}
)
GATE_BACKWARD = _expert_gemm("moe_gate_backward", "GateBackward", _gate_backward_results, _gate_backward_static)
WEIGHT_GRADIENT = _expert_gemm("moe_weight_gradient", "WeightGradient", _weight_gradient_results)
