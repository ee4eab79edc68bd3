"""The `Tunable` of the ragged products.

The groups come in sets, one for each member of a `vmap`, and `rows` counts the rows of all sets, one after another.

- With ragged "rows", the inputs lhs [1, rows, k], rhs [groups, k, n] and sizes [sets, groups] give [1, rows, n].
  rhs may also have `sets * groups` matrices.
- With ragged "k", which is the gradient of rhs, the inputs lhs [1, rows, k], a cotangent [1, rows, n] and sizes give
  [sets * groups, k, n].

Both k and n are multiples of 8. The options' extras name any further inputs: `start` [sets], the number of rows before
each set's first group, and `bias` [the number of matrices in rhs, n].
"""

import dataclasses

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning import framework, heuristic, ragged_heuristic
from jax_kernels.kernels.gemm.planning.arguments import RaggedGemmArguments
from jax_kernels.kernels.gemm.planning.ragged_heuristic import RowDistributions
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

ALIGNMENT = 8  # k and n must be multiples of this
_SAVED_BYTES = 4  # The plain version writes each 16-bit result in padded tiles, and reads it back.


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    ragged: str = "rows"
    transpose_rhs: bool = False
    extras: tuple[str, ...] = ()


def _as_dense_call(call: Call) -> Call:
    """The product of whole matrices that has the same kernel arguments."""
    options = call.options
    return Call(call.inputs[:2], dense_gemm.Options(options.out_dtype, options.ragged == "k", options.transpose_rhs))


def _total_groups(call: Call) -> int:
    sets, groups_per_set = (dense_gemm.size_or_default(size) for size in call.inputs[2].shape)
    return sets * groups_per_set


def _results(call: Call) -> list[Array]:
    (out,), (sets, groups_per_set) = dense_gemm.results(_as_dense_call(call)), call.inputs[2].shape
    if call.options.ragged == "rows":
        batch = 1
    elif sets is None or groups_per_set is None:
        batch = None
    else:
        batch = sets * groups_per_set
    return [Array((batch, *out.shape[1:]), out.dtype)]


def row_distributions(call: Call) -> RowDistributions:
    """The problems that a call amounts to if its rows are spread evenly over the groups, and if they are skewed."""
    rows = dense_gemm.size_or_default(call.inputs[0].shape[1])
    sets = dense_gemm.size_or_default(call.inputs[2].shape[0])
    return ragged_heuristic.row_distributions(
        dense_gemm.problem(_as_dense_call(call)), call.options.ragged, rows, _total_groups(call), sets
    )


def _tilings(call: Call, target: Target) -> tuple[Config, ...]:
    return ragged_heuristic.tilings(row_distributions(call), target)


def _extra_buffers(call: Call) -> dict[str, int]:
    """The buffer index of each input after the sizes, by its name."""
    return {name: buffer for buffer, name in enumerate(call.options.extras, 3)}


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    static = dense_gemm.static_traits(_as_dense_call(call), config)
    static |= {"out_dtype": call.options.out_dtype, "ragged": call.options.ragged}
    if (bias := _extra_buffers(call).get("bias")) is not None:
        static["bias_dtype"] = call.inputs[bias].dtype
    return static


def _arguments(call: Call, config: Config, target: Target) -> RaggedGemmArguments:
    extras, out = _extra_buffers(call), len(call.inputs)
    product = dense_gemm.arguments(_as_dense_call(call), config, target, out)
    return RaggedGemmArguments(
        product._replace(bias=dense_gemm.vector(extras.get("bias"))),
        sizes=Pointer(2, align=4),
        starts=Pointer(extras.get("start"), align=4),
        sets=Size.of(2, 0),
        groups=Size.of(2, 1),
        table=Pointer(out + 1),
    )


def group_table_type(sizes: Array) -> Array:
    """The type of the scratch for the table of groups (schedulers/groups.py)."""
    sets, groups_per_set = sizes.shape
    return Array((sets * (groups_per_set + 2) + 1, 2), "uint32")


def example_sizes(sizes: Array, rows: int) -> np.ndarray:
    """Sizes for the tuner to time a kernel on, with rows that fall into groups at random."""
    sets, groups_per_set = sizes.shape
    probabilities = [1 / groups_per_set] * groups_per_set
    return np.random.default_rng(0).multinomial(rows // sets, probabilities, sets).astype(np.int32)


def _examples(call: Call) -> dict[int, np.ndarray]:
    sizes = example_sizes(call.inputs[2], call.inputs[0].shape[1])
    return {2: sizes} | ({3: np.zeros(len(sizes), np.int32)} if "start" in _extra_buffers(call) else {})


RAGGED = Tunable(
    name="gemm_ragged",
    entry="jax_kernels.kernels.gemm.entries:RaggedGemm",
    results=_results,
    default=lambda call, target: ragged_heuristic.best(row_distributions(call), _tilings(call, target), target),
    candidates=lambda call, target: heuristic.with_raster_groups(row_distributions(call).even, _tilings(call, target)),
    static=_static,
    arguments=_arguments,
    scratch=lambda call, config: [group_table_type(call.inputs[2])],
    refusal=lambda call, target: dense_gemm.refusal(_as_dense_call(call), target),
    slower=lambda call, target: framework.layer_is_slower(
        framework.Work.of(row_distributions(call).even, _SAVED_BYTES), target
    ),
    examples=_examples,
)
