"""The declaration of the kernel that selects a search's winners after rescoring (search/finalists.py).

Its inputs are the scores in each query's k best chunks, [queries, 1, k * chunk], and then those chunks' maxima, their
numbers and, optionally, the columns of the maxima, each [queries, k].
"""

import dataclasses

import numpy as np

from jax_kernels.kernels.gemm.planning.dense import size_or_default
from jax_kernels.kernels.search.planning.arguments import FinalistsArguments
from jax_kernels.kernels.top_k.planning import heuristic, order, shared_memory
from jax_kernels.kernels.top_k.planning.arguments import Order, TopKArguments
from jax_kernels.runtime.launch import Pointer, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

_THREADS = (32, 64, 128, 256, 512, 1024)
# By default a block has a thread for each vector of scores, but no more than the first of these. Where there are many
# queries it has fewer, so that an SM would have the second number of threads if all blocks were resident at once.
_MAX_DEFAULT_THREADS, _RESIDENT_THREADS = 512, 480


@dataclasses.dataclass(frozen=True)
class Options:
    n: int  # the number of rows in the database
    index_dtype: str


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int


def _problem(call: Call, target: Target) -> heuristic.Problem:
    (queries, _, width), k = call.inputs[0].shape, call.inputs[1].shape[1]
    return heuristic.Problem(size_or_default(queries), width, k, 32, target.shared_bytes)


def _default(call: Call, target: Target) -> Config:
    problem = _problem(call, target)
    useful_threads = min(problem.vectors, _MAX_DEFAULT_THREADS, _RESIDENT_THREADS * target.sms / problem.rows)
    return Config(heuristic.next_power_of_two(max(useful_threads, problem.k / 4, 64)))


def _arguments(call: Call, config: Config, target: Target) -> FinalistsArguments:
    problem, input_count = _problem(call, target), len(call.inputs)
    selection = TopKArguments(
        x=Pointer(0),
        lengths=Pointer(None),
        values=Pointer(input_count, align=4),
        indices=Pointer(input_count + 1, align=4),
        rows=Size.of(0, 0),
        n=call.options.n,
        limit=call.options.n,
        k=problem.k,
        order=Order(*order.order_constants("float32", True, "by sign")),
        fill_bits=0,
        fill_index=0,
        index_bytes=np.dtype(call.options.index_dtype).itemsize,
        follows=1,
        leads=0,
    )
    return FinalistsArguments(
        selection=selection,
        maxima=Pointer(1, align=4),
        chosen=Pointer(2, align=4),
        columns=Pointer(3 if input_count > 3 else None, align=4),
        shift=(problem.vectors // problem.k).bit_length() - 1,
        capacity=problem.capacity,
        shared_bytes=shared_memory.shared_bytes(config.threads, problem.capacity, 0),
    )


def _examples(call: Call) -> dict[int, np.ndarray]:
    """Inputs for tuning, in which the maxima agree with the scores."""
    queries, k = call.inputs[1].shape
    scores = np.random.default_rng(0).standard_normal(call.inputs[0].shape, np.float32).reshape(queries, k, -1)
    maxima = np.sort(scores.max(-1))[:, ::-1]
    # As in a search, few scores but the maxima reach the threshold.
    scores -= scores.max() - scores.min()
    scores[..., 0] = maxima
    tables = [maxima, np.tile(np.arange(k, dtype=np.int32), (queries, 1)), np.zeros((queries, k), np.int32)]
    return dict(enumerate([scores.reshape(queries, 1, -1), *tables][: len(call.inputs)]))


FINALISTS = Tunable(
    name="top_k_finalists",
    entry="jax_kernels.kernels.search.finalists:Finalists",
    results=lambda call: [call.inputs[1], Array(call.inputs[1].shape, call.options.index_dtype)],
    default=_default,
    candidates=lambda call, target: map(Config, _THREADS),
    static=lambda call, config: {"threads": config.threads},
    arguments=_arguments,
    untimed=("n", "index_dtype"),
    examples=_examples,
    exact=True,
)
