"""The declarations of the layer's four grouped products. The options name a call's inputs, with a and b first.

`a` is [1, rows, K] and `b` [groups, K, N] or its transpose. A gathered operand has a row for each token instead.

UP gathers `a`. `b` is the gate's matrices and then up's, which may be `second_b` instead. It gives the gated
activation, [1, entries, n], and if it saves them, the gate and up as [entries, n] in the order of the entries.
DOWN gives `a @ b`, plus `second_a @ second_b` if there are those.
GATE_BACKWARD gathers `a`, the layer's cotangent. From the second matrices, the pre-activations and the weights, it
gives the weighted activation, the sums that make the weights' gradients, and the pre-activations' gradients in one
array or two.
WEIGHT_GRADIENT gives each expert's `a.T @ b`, where both are [1, rows, any] and one is gathered.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import heuristic, ragged_heuristic
from jax_kernels.kernels.gemm.planning.problem import EpilogueNeeds
from jax_kernels.kernels.gemm.planning.ragged_heuristic import Spreads
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.moe.planning import routing
from jax_kernels.kernels.moe.planning.arguments import HEIGHTS, SUMMED_COLUMNS, ExpertGemmArguments
from jax_kernels.runtime.launch import Pointer, Scalar, Slot
from jax_kernels.runtime.shapes import Extent
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# Most of an epilogue runs during the next tile's steps, so it costs this share of a plain store.
_DEFERRED_EPILOGUE_COST = 0.5


@dataclasses.dataclass(frozen=True)
class Options:
    inputs: tuple[str, ...]
    experts_per_token: int
    gathered: str | None = None  # "a" or "b"
    transpose_b: bool = False
    activation: str | None = None
    is_pair: bool = False  # whether the gate and up have an array each
    saves_pre_activations: bool = False


def _named(call: Call) -> dict[str, Array]:
    return dict(zip(call.options.inputs, call.inputs, strict=True))


def _is_outer(call: Call) -> bool:
    return "order" in call.options.inputs


def _groups(call: Call) -> int:
    return int(_named(call)["tables"].shape[1] - 3)


def _entries(call: Call) -> Extent:
    return _named(call)["entries"].shape[0] if call.options.gathered else call.inputs[0].shape[1]


def _dense(call: Call) -> Call:
    """The product of whole matrices that has the same kernel arguments."""
    options = dense_gemm.Options(
        call.inputs[0].dtype, _is_outer(call), call.options.transpose_b, call.options.activation
    )
    return Call(call.inputs[:2], options)


def _columns(call: Call) -> int:
    return int(call.inputs[1].shape[2 - call.options.transpose_b])


def _rows_of(call: Call, width: int) -> Array:
    return Array((1, _entries(call), width), call.inputs[0].dtype)


def _up_results(call: Call) -> dict[str, Array]:
    out = _rows_of(call, _columns(call) // (1 if call.options.is_pair else 2))
    return {"out": out} | dict.fromkeys(
        ("gate", "up") * call.options.saves_pre_activations, Array(out.shape[1:], out.dtype)
    )


def _down_results(call: Call) -> dict[str, Array]:
    return {"out": _rows_of(call, _columns(call))}


def _gate_backward_results(call: Call) -> dict[str, Array]:
    n, names = _columns(call), ("gate_gradient", "up_gradient")[: 1 + call.options.is_pair]
    sums = Array((_entries(call), -(-n // SUMMED_COLUMNS)), "float32")
    return {"out": _rows_of(call, n), "sums": sums} | dict.fromkeys(names, _rows_of(call, 2 * n // len(names)))


def _weight_gradient_results(call: Call) -> dict[str, Array]:
    return {"out": Array((_groups(call), call.inputs[0].shape[2], _columns(call)), call.inputs[0].dtype)}


def _examples(call: Call) -> dict[int, np.ndarray]:
    maps = routing.maps_of(routing.example_experts(_entries(call), _groups(call)), _groups(call))
    return {i: getattr(maps, name) for i, name in enumerate(call.options.inputs) if name in maps._fields}


def _needs(call: Call, *, is_gated: bool) -> EpilogueNeeds:
    """Where groups divide the rows, the epilogues hold one strip, and the routing has tables for only some heights."""
    needs = EpilogueNeeds(_DEFERRED_EPILOGUE_COST, is_gated, max_consumers=2)
    return needs if _is_outer(call) else dataclasses.replace(needs, max_strips=1, cluster_heights=HEIGHTS)


def _product(
    name: str,
    entry: str,
    results: Callable[[Call], dict[str, Array]],
    static: Callable[[Call], dict[str, Scalar]] = lambda call: {},
) -> Tunable[Config]:
    def spreads(call: Call) -> Spreads:
        dense, options = dense_gemm.problem(_dense(call)), call.options
        sizes = {"n": results(call)["out"].shape[2], "k": dense.k * (1 + ("second_a" in options.inputs))}
        needs = _needs(call, is_gated=entry == "Up")
        dense = dataclasses.replace(dense, epilogue=needs, gathered=options.gathered, **sizes)
        kind = "k" if _is_outer(call) else "rows"
        return ragged_heuristic.spreads(
            dense, kind, dense_gemm.known(_entries(call)), _groups(call), options.experts_per_token
        )

    def tilings(call: Call, target: Target) -> tuple[Config, ...]:
        return ragged_heuristic.tilings(spreads(call), target)

    def default(call: Call, target: Target) -> Config:
        """The cost model leaves out the gathers, which the largest tile hides best."""
        both, among = spreads(call), tilings(call, target)
        if call.options.gathered == "a" and both.even.n % 256 == 0 and both.even.m >= 256:
            among = tuple(c for c in among if (c.tile_m, c.tile_n) == (128, 256))
        return ragged_heuristic.best(both, among, target)

    def candidates(call: Call, target: Target) -> Iterator[Config]:
        return heuristic.with_raster_groups(spreads(call).even, tilings(call, target))

    def all_static(call: Call, config: Config) -> dict[str, Scalar]:
        own = {f"gathers_{name}": call.options.gathered == name for name in "ab"}
        shared = {"ragged": "k" if _is_outer(call) else "rows", "activation": call.options.activation}
        return {**dense_gemm.traits_of(_dense(call), config), **own, **shared, **static(call)}

    def arguments(call: Call, config: Config, target: Target) -> ExpertGemmArguments:
        buffers = {name: i for i, name in enumerate((*call.options.inputs, *results(call)))}
        pointers: dict[str, Slot] = {name: Pointer(buffers.get(name)) for name in ExpertGemmArguments._fields}
        product = dense_gemm.arguments(_dense(call), config, target, out=buffers["out"])
        return ExpertGemmArguments(**pointers)._replace(
            product=product, groups=_groups(call), experts_per_token=call.options.experts_per_token
        )

    return Tunable(
        name=name,
        entry=f"jax_kernels.kernels.moe.entries:{entry}",
        results=lambda call: list(results(call).values()),
        default=default,
        candidates=candidates,
        static=all_static,
        arguments=arguments,
        refusal=lambda call, target: dense_gemm.refusal(_dense(call), target),
        examples=_examples,
    )


UP = _product("moe_up", "Up", _up_results, lambda call: {"saves_pre_activations": call.options.saves_pre_activations})
DOWN = _product("moe_down", "Down", _down_results, lambda call: {"is_sum": "second_a" in call.options.inputs})
GATE_BACKWARD = _product(
    "moe_gate_backward",
    "GateBackward",
    _gate_backward_results,
    lambda call: {"weights_dtype": _named(call)["weights"].dtype},
)
WEIGHT_GRADIENT = _product("moe_weight_gradient", "WeightGradient", _weight_gradient_results)
