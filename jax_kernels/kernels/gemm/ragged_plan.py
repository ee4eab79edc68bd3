"""The declaration of the ragged products. Rows are those of all sets of groups, one set after another.

With ragged "rows": lhs [1, rows, k], rhs [groups, k, n] and sizes [sets, groups] give [1, rows, n].
With ragged "k", the gradient of rhs: lhs [1, rows, k], [1, rows, n] and sizes give [sets * groups, k, n].
rhs may also have `sets * groups` matrices. Both k and n are multiples of 8.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kernels.kernels.gemm import heuristic, plan
from jax_kernels.kernels.gemm.arguments import RaggedProduct
from jax_kernels.kernels.gemm.heuristic import Config
from jax_kernels.kernels.gemm.layout import Layout, Steps
from jax_kernels.kernels.gemm.sm90.cost_model import Problem
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class Options:
    out_dtype: str
    ragged: str = "rows"
    transpose_rhs: bool = False


def lay_out(operands: Sequence[Array], result: tuple[Any, ...], options: Options) -> Layout:
    """For operands with batch axes, whose members become sets, and with any k and n. The result is left padded."""
    (lhs, rhs, sizes), is_outer = operands, options.ragged == "k"
    batch, (m, k), n, groups = result[: len(sizes.shape) - 1], lhs.shape[-2:], result[-1], sizes.shape[-1]
    sets, swap = math.prod(batch), is_outer and options.transpose_rhs
    pad_k, pad_n = (-size % ALIGNMENT if isinstance(size, int) else 0 for size in (k, n))
    k, n = k + pad_k, n + pad_n
    if is_outer:
        right = Steps(rhs.dtype, swap, pad_n, (*batch, m, n), (1, sets * m, n))
    else:
        own = rhs.shape[:-3] if math.prod(rhs.shape[:-3]) == 1 else batch  # All sets may share the matrices.
        pads, tail = ((pad_n, pad_k), (n, k)) if options.transpose_rhs else ((pad_k, pad_n), (k, n))
        right = Steps(rhs.dtype, False, pads[1], (*own, groups, *tail), (math.prod(own) * groups, *tail), pads[0])
    left = Steps(lhs.dtype, False, pad_k, (*batch, m, k), (1, sets * m, k))
    steps = left, right, Steps("int32", False, 0, (*batch, groups), (sets, groups))
    return Layout(steps, dataclasses.replace(options, transpose_rhs=options.transpose_rhs and not swap), result)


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


def problem(call: Call) -> Problem:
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
    default=lambda call, target: heuristic.default(problem(call), target),
    candidates=lambda call, target: heuristic.candidates(problem(call), target.sms),
    static=_static,
    arguments=_arguments,
    scratch=_scratch,
    refusal=lambda call, target: plan.refusal(_dense(call), target),
    examples=_examples,
)
