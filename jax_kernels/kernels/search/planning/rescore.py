"""The declaration of a search's second product.

It has the first pass's options and inputs, with the queries as [batch * m, 1, d], and then the numbers of each query's
k best chunks. It gives their scores. With runners-up it also takes those chunks' maxima and the table of runners-up,
scores only the chunks that may hold a second winner, and gives every chunk's column too. A tile of 8 rows serves one
query (rescore.py), and a taller one all the queries that need a chunk (sharing.py).
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jax_kernels.kernels.gemm.planning import dense as dense_gemm
from jax_kernels.kernels.gemm.planning.tiling import Config
from jax_kernels.kernels.search.planning import summaries as summaries_tunable
from jax_kernels.kernels.search.planning.arguments import Lists, RescoreArguments
from jax_kernels.runtime.launch import Pointer, Size
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Array, Call, Tunable

# A tile waits on its loads, so several blocks share an SM. Registers allow this many.
_MAX_RESIDENT = 4
# The producer holds the first row of each of a tile's chunks in a register.
_MAX_GATHERED = 16
# Sorting the pairs takes four more launches. Queries share chunks if, with all chosen chunks rescored, a chunk would
# have this many queries on average, and reading it for each would be this many bytes in all.
_SHARERS, _UNSHARED_BYTES = 4, 1e9


def _chosen(call: Call) -> int:
    """The input that numbers the chunks."""
    return len(call.options.inputs)


def _chunks(call: Call) -> int:
    return summaries_tunable.chunk_count(call.inputs[1].shape[1], call.options.chunk)


def _shares(config: Config) -> bool:
    return config.tile_m > 8


def _results(call: Call) -> list[Array]:
    chosen, options = call.inputs[_chosen(call)], call.options
    return [Array((chosen.shape[0], 1, chosen.shape[1] * options.chunk), "float32"), chosen][: 1 + options.runners_up]


def _scratch(call: Call, config: Config) -> list[Array]:
    (queries, k), chunks = call.inputs[_chosen(call)].shape, _chunks(call)
    pairs, tiles = (queries * k, queries * k // config.tile_m + chunks) if queries is not None else (None, None)
    return [Array(shape, "int32") for shape in [(chunks + 2,), (pairs,), (tiles, 4)]] if _shares(config) else []


def _candidates(call: Call, target: Target) -> Iterator[Config]:
    chunk = call.options.chunk
    most = chunk if call.options.runners_up else min(256, _MAX_GATHERED * chunk)
    for width in (chunk << i for i in range((most // chunk).bit_length())):
        configs = (Config(8, width, 1, max_stages=stages) for stages in (4, 8, 16))
        yield from (config for config in configs if config.stages == config.max_stages)
    if call.inputs[1].shape[0] == 1:
        yield from (
            Config(rows, chunk, 1, max_stages=stages) for rows, stages in itertools.product((64, 128), (3, 4, 6))
        )


def _default(call: Call, target: Target) -> Config:
    (queries, k), (databases, _, d), chunk = call.inputs[_chosen(call)].shape, call.inputs[1].shape, call.options.chunk
    pairs = dense_gemm.known(queries) * k
    if databases == 1 and pairs >= _SHARERS * _chunks(call) and pairs * chunk * d * 2 >= _UNSHARED_BYTES:
        return Config(64, chunk, 1, max_stages=4)
    width = chunk if call.options.runners_up else max(chunk, 32)
    return Config(8, width, 1, max_stages=16 if width < 32 else 8)


def _arguments(call: Call, config: Config, target: Target) -> RescoreArguments:
    chosen, out, has_runners_up = _chosen(call), len(call.inputs), call.options.runners_up
    shared_bytes = config.shared_bytes - config.epilogue_bytes * _shares(config)
    resident = target.sms * min(_MAX_RESIDENT, target.shared_bytes // shared_bytes)

    def optional(buffer: int) -> Pointer:
        return Pointer(buffer if has_runners_up else None, align=4)

    return RescoreArguments(
        product=dense_gemm.arguments(summaries_tunable.product(call), config, target, out=out)._replace(
            resident=resident
        ),
        bias=summaries_tunable.bias_table(call.options.inputs),
        chosen=Pointer(chosen, align=4),
        k=Size.of(chosen, 1),
        chunks=_chunks(call),
        lists=Lists(*(Pointer(out + 1 + has_runners_up + i if _shares(config) else None) for i in range(3))),
        maxima=optional(chosen + 1),
        columns=optional(out + 1),
        runners_up=optional(chosen + 2),
    )


def _examples(call: Call) -> dict[int, np.ndarray]:
    """With runners-up all chunks are rescored, so that every configuration writes all of its result."""
    first, chunks = _chosen(call), call.inputs[1].shape[1] // call.options.chunk
    queries, k = call.inputs[first].shape
    starts = np.random.default_rng(0).integers(chunks - k + 1, size=(queries, 1))
    rest = [np.zeros(x.shape, x.dtype) for x in call.inputs[first + 1 :]]
    return summaries_tunable.examples(call) | dict(enumerate([(starts + np.arange(k)).astype(np.int32), *rest], first))


RESCORE = Tunable(
    name="gemm_rescore",
    entry="jax_kernels.kernels.search.entries:Rescore",
    results=_results,
    default=_default,
    candidates=_candidates,
    static=lambda call, config: summaries_tunable.traits_of(call, config) | {"gathers_a": _shares(config)},
    arguments=_arguments,
    scratch=_scratch,
    examples=_examples,
    exact=True,
)
