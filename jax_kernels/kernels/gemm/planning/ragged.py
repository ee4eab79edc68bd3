"""The declaration of the ragged products. Rows are those of all sets of groups, one set after another.

With ragged "rows": lhs [1, rows, k], rhs [groups, k, n] and sizes [sets, groups] give [1, rows, n].
With ragged "k", the gradient of rhs: lhs [1, rows, k], [1, rows, n] and sizes give [sets * groups, k, n].
rhs may also have `sets * groups` matrices. Both k and n are multiples of 8. Then come those that the options name of
`start` [sets], the rows before each set's first group, and `bias` [rhs's matrices, n].
"""

import dataclasses

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import heuristic, ragged_heuristic
from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.kernels.gemm.planning.ragged_heuristic import Spreads
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    ragged: str = "rows"
    transpose_rhs: bool = False
    extras: tuple[str, ...] = ()


def _dense(call: Call) -> Call:
    """The product of whole matrices that has the same kernel arguments."""
    options = call.options
    return Call(call.inputs[:2], dense_gemm.Options(options.out_dtype, options.ragged == "k", options.transpose_rhs))


def _groups(call: Call) -> int:
    sets, each = (dense_gemm.known(size) for size in call.inputs[2].shape)
    return sets * each


def _results(call: Call) -> list[Array]:
    (out,), (sets, each) = dense_gemm.results(_dense(call)), call.inputs[2].shape
    count = 1 if call.options.ragged == "rows" else None if sets is None or each is None else sets * each
    return [Array((count, *out.shape[1:]), out.dtype)]


def spreads(call: Call) -> Spreads:
    rows, sets = dense_gemm.known(call.inputs[0].shape[1]), dense_gemm.known(call.inputs[2].shape[0])
    return ragged_heuristic.spreads(dense_gemm.problem(_dense(call)), call.options.ragged, rows, _groups(call), sets)


def _tilings(call: Call, target: Target) -> tuple[Config, ...]:
    return ragged_heuristic.tilings(spreads(call), target)


def _extras(call: Call) -> dict[str, int]:
    """The buffer of each input after the sizes."""
    return {name: buffer for buffer, name in enumerate(call.options.extras, 3)}


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    own = {"out_dtype": call.options.out_dtype, "ragged": call.options.ragged}
    bias = {"bias_dtype": call.inputs[-1].dtype} if "bias" in _extras(call) else {}
    return dense_gemm.traits_of(_dense(call), config) | own | bias


def _arguments(call: Call, config: Config, target: Target) -> RaggedGemmArguments:
    extras, out = _extras(call), len(call.inputs)
    return RaggedGemmArguments(
        dense_gemm.arguments(_dense(call), config, target, out)._replace(bias=dense_gemm.vector(extras.get("bias"))),
        sizes=Pointer(2, align=4),
        starts=Pointer(extras.get("start"), align=4),
        sets=Size.of(2, 0),
        groups=Size.of(2, 1),
        table=Pointer(out + 1),
    )


def table_for(sizes: Array) -> Array:
    sets, each = sizes.shape
    return Array((sets * (each + 2) + 1, 2), "uint32")


def example_sizes(sizes: Array, rows: int) -> np.ndarray:
    sets, each = sizes.shape
    return np.random.default_rng(0).multinomial(rows // sets, [1 / each] * each, sets).astype(np.int32)


def _examples(call: Call) -> dict[int, np.ndarray]:
    sizes = example_sizes(call.inputs[2], call.inputs[0].shape[1])
    return {2: sizes} | ({3: np.zeros(len(sizes), np.int32)} if "start" in _extras(call) else {})


RAGGED = Tunable(
    name="gemm_ragged",
    entry="jax_kernels.kernels.gemm.entries:Ragged",
    results=_results,
    default=lambda call, target: ragged_heuristic.best(spreads(call), _tilings(call, target), target),
    candidates=lambda call, target: heuristic.with_raster_groups(spreads(call).even, _tilings(call, target)),
    static=_static,
    arguments=_arguments,
    scratch=lambda call, config: [table_for(call.inputs[2])],
    refusal=lambda call, target: dense_gemm.refusal(_dense(call), target),
    examples=_examples,
)
