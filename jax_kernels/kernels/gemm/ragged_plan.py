"""The declaration of the ragged products. Rows are those of all sets of groups, one set after another.

With ragged "rows": lhs [1, rows, k], rhs [groups, k, n] and sizes [sets, groups] give [1, rows, n].
With ragged "k", the gradient of rhs: lhs [1, rows, k], [1, rows, n] and sizes give [sets * groups, k, n].
rhs may also have `sets * groups` matrices. Both k and n are multiples of 8.
"""

import dataclasses

import numpy as np

from jax_kernels.kernels.gemm import heuristic, plan
from jax_kernels.kernels.gemm.arguments import RaggedProduct
from jax_kernels.kernels.gemm.heuristic import Config, Problem
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    ragged: str = "rows"
    transpose_rhs: bool = False


def _dense(call: Call) -> Call:
    """The product of whole matrices that has the same kernel arguments."""
    options = call.options
    return Call(call.inputs[:2], plan.Options(options.out_dtype, options.ragged == "k", options.transpose_rhs))


def _groups(call: Call) -> int:
    sets, each = (plan.known(size) for size in call.inputs[2].shape)
    return sets * each


def _results(call: Call) -> list[Array]:
    (out,), (sets, each) = plan.results(_dense(call)), call.inputs[2].shape
    count = 1 if call.options.ragged == "rows" else None if sets is None or each is None else sets * each
    return [Array((count, *out.shape[1:]), out.dtype)]


def _problem(call: Call) -> Problem:
    dense, rows = plan.problem(_dense(call)), plan.known(call.inputs[0].shape[1])
    if call.options.ragged == "k":
        return dataclasses.replace(dense, batch=_groups(call), k=-(-rows // _groups(call)), ragged="k")
    used = min(_groups(call), rows)
    return dataclasses.replace(dense, batch=used, m=rows // used, ragged="rows")


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    return plan.variant(_dense(call), config) | {"out_dtype": call.options.out_dtype, "ragged": call.options.ragged}


def _arguments(call: Call, config: Config, target: Target) -> RaggedProduct:
    product = plan.arguments(_dense(call), config, target, out=3)
    return RaggedProduct(product, sizes=Pointer(2, align=4), sets=Size.of(2, 0), groups=Size.of(2, 1), table=Pointer(4))


def _scratch(call: Call, config: Config) -> list[Array]:
    sets, each = call.inputs[2].shape
    return [Array((sets * (each + 1) + 1, 2), "uint32")]


def _examples(call: Call) -> dict[int, np.ndarray]:
    (sets, each), rows = call.inputs[2].shape, call.inputs[0].shape[1]
    return {2: np.random.default_rng(0).multinomial(rows // sets, [1 / each] * each, sets).astype(np.int32)}


RAGGED = Tunable(
    name="gemm_ragged",
    entry="jax_kernels.kernels.gemm.entries:Ragged",
    results=_results,
    default=lambda call, target: heuristic.default(_problem(call), target.sms),
    candidates=lambda call, target: heuristic.candidates(_problem(call), target.sms),
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=lambda call, target: plan.refusal(_dense(call), target),
    examples=_examples,
)
