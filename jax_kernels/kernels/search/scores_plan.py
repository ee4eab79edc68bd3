"""The declarations of a search's two products.

SUMMARIES takes queries [batch, m, d], database [batch or 1, n, d] and, optionally, bias [batch or 1, n]. It gives
the maxima of chunks of scores, [batch, m, chunks], and optionally their runners-up (summaries.py).

RESCORE takes the same, with the queries as [batch * m, 1, d], and then the numbers of each query's k best chunks.
It gives their scores. With runners-up it also takes those chunks' maxima and the table of runners-up, scores
only the chunks that may hold a second winner, and gives every chunk's column too (rescore.py).
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_kernels.kernels.gemm import heuristic, plan
from jax_kernels.kernels.gemm.heuristic import Config
from jax_kernels.kernels.gemm.sm90.cost_model import Problem
from jax_kernels.kernels.search.arguments import Rescoring, Summarizing
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# A row of maxima is padded to whole vectors.
_PADDING = 4
# A tile of one query waits on its loads, so several blocks share an SM. Registers allow this many.
_MAX_RESIDENT = 4
# The producer holds the first row of each of a tile's chunks in a register.
_MAX_GATHERED = 16


@dataclasses.dataclass(frozen=True)
class Options:
    chunk: int
    has_bias: bool
    runners_up: bool


def _dense(call: Call) -> Call:
    extras = ("bias",) * call.options.has_bias
    return Call(call.inputs[: 2 + len(extras)], plan.Options("float32", transpose_b=True, extras=extras))


def chunk_count(n: int, chunk: int) -> int:
    return -(-n // (chunk * _PADDING)) * _PADDING


def _static(call: Call, config: Config) -> dict[str, Scalar]:
    return plan.variant(_dense(call), config) | {"chunk": call.options.chunk, "runners_up": call.options.runners_up}


def _summaries(call: Call) -> list[Array]:
    *rows, n = plan.results(_dense(call))[0].shape
    shape = (*rows, chunk_count(n, call.options.chunk))
    return [Array(shape, "float32"), Array(shape, "int32")][: 1 + call.options.runners_up]


def summaries_problem(call: Call) -> Problem:
    options = call.options
    epilogue = (1 + 8 / options.chunk) * (1 if options.runners_up else 0.3)
    return dataclasses.replace(plan.problem(_dense(call)), epilogue=epilogue, chunk=options.chunk)


def _summaries_arguments(call: Call, config: Config, target: Target) -> Summarizing:
    runners_up = Pointer(len(call.inputs) + 1 if call.options.runners_up else None)
    return Summarizing(plan.arguments(_dense(call), config, target), runners_up)


SUMMARIES = Tunable(
    name="gemm_summaries",
    entry="jax_kernels.kernels.search.entries:Summaries",
    results=_summaries,
    default=lambda call, target: heuristic.default(summaries_problem(call), target),
    candidates=lambda call, target: heuristic.candidates(summaries_problem(call), target.sms),
    static=_static,
    arguments=_summaries_arguments,
    refusal=lambda call, target: plan.refusal(_dense(call), target),
    exact=True,
)


def _chosen(call: Call) -> int:
    """The input that numbers the chunks."""
    return 2 + call.options.has_bias


def _rescored(call: Call) -> list[Array]:
    chosen, options = call.inputs[_chosen(call)], call.options
    return [Array((chosen.shape[0], 1, chosen.shape[1] * options.chunk), "float32"), chosen][: 1 + options.runners_up]


def _rescore_candidates(call: Call, target: Target) -> Iterator[Config]:
    chunk = call.options.chunk
    most = chunk if call.options.runners_up else min(256, _MAX_GATHERED * chunk)
    for width in (chunk << i for i in range((most // chunk).bit_length())):
        configs = (Config(8, width, 1, max_stages=stages) for stages in (4, 8, 16))
        yield from (config for config in configs if config.stages == config.max_stages)


def _rescore_default(call: Call, target: Target) -> Config:
    chunk = call.options.chunk
    width = chunk if call.options.runners_up else max(chunk, 32)
    return Config(8, width, 1, max_stages=16 if width < 32 else 8)


def _rescore_arguments(call: Call, config: Config, target: Target) -> Rescoring:
    chosen, out, has_runners_up = _chosen(call), len(call.inputs), call.options.runners_up
    resident = target.sms * min(_MAX_RESIDENT, target.shared_bytes // config.shared_bytes)

    def optional(buffer: int) -> Pointer:
        return Pointer(buffer if has_runners_up else None, align=4)

    return Rescoring(
        product=plan.arguments(_dense(call), config, target, out=out)._replace(resident=resident),
        chosen=Pointer(chosen, align=4),
        k=Size.of(chosen, 1),
        maxima=optional(chosen + 1),
        columns=optional(out + 1),
        runners_up=optional(chosen + 2),
        chunks=Size.of(chosen + 2, 1) if has_runners_up else 0,
    )


def _rescore_examples(call: Call) -> dict[int, np.ndarray]:
    """With runners-up all chunks are rescored, so that every configuration writes all of its result."""
    first, chunks = _chosen(call), call.inputs[1].shape[1] // call.options.chunk
    queries, k = call.inputs[first].shape
    starts = np.random.default_rng(0).integers(chunks - k + 1, size=(queries, 1))
    rest = [np.zeros(x.shape, x.dtype) for x in call.inputs[first + 1 :]]
    return dict(enumerate([(starts + np.arange(k)).astype(np.int32), *rest], first))


RESCORE = Tunable(
    name="gemm_rescore",
    entry="jax_kernels.kernels.search.entries:Rescore",
    results=_rescored,
    default=_rescore_default,
    candidates=_rescore_candidates,
    static=_static,
    arguments=_rescore_arguments,
    examples=_rescore_examples,
    exact=True,
)
