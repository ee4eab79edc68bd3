"""The exhaustive search, which scores every row exactly, with all SMs.

It serves the queries for which the filter rules out too little, which verify.py and nearest.py list (query_list.py).
Its kernels follow theirs in every call, and end at once if the lists are empty. It also serves all queries, with no
filter, where rows are very narrow or the first pass cannot read them in place.

One kernel scores the rows (tiled_scores.py or narrow_scores.py), and keeps a summary of each chunk
(exact_summaries.py). A second finds the winners from those (exact_winners.py). Every score has the bits that exact.py
gives it, so a query's results do not depend on which way it took.
"""

import dataclasses
from typing import Any

from cutlass import Int32, Uint32, const_expr, cute

from jax_kernels.kernels import dependent_launch, ptx
from jax_kernels.kernels.search import query_list
from jax_kernels.kernels.search.exact import Scorer, ScorerTraits
from jax_kernels.kernels.search.exact_winners import ExactWinners
from jax_kernels.kernels.search.narrow_scores import NarrowScores
from jax_kernels.kernels.search.planning.arguments import (
    ExhaustiveArguments,
    ScoreArguments,
    UnfilteredArguments,
    VerifyArguments,
    Winners,
)
from jax_kernels.kernels.search.planning.verify_memory import RESIDENT_THREADS
from jax_kernels.kernels.search.tiled_scores import TiledScores

# Each database of a batch gets blocks enough to fill the GPU, up to this many in all, as most may have nothing to do.
_MAX_BLOCKS = 4096


@dataclasses.dataclass(frozen=True)
class ExhaustiveTraits(ScorerTraits):
    """The static arguments of the exhaustive search's two kernels."""

    selecting_threads: int  # the threads of a block in exact_winners.py
    narrow_width: int  # the rows' width if narrow_scores.py serves them, and otherwise 0


def _launch(stream: Any, call: Any, blocks: Uint32, threads: int, blocks_per_sm: int, shared_bytes: Int32) -> None:
    call.launch(
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        smem=shared_bytes,
        min_blocks_per_mp=blocks_per_sm,
        preferred_smem_carveout=-1,
        use_pdl=dependent_launch.use_pdl(),
        stream=stream,
    )


def _search_listed(
    stream: Any, traits: ExhaustiveTraits, scoring: ScoreArguments, winners: Winners, arguments: ExhaustiveArguments
) -> None:
    """On the host: launches the kernel that scores the listed queries, and then the one that finds their winners."""
    scorer, databases = Scorer.of(scoring, traits), Uint32(scoring.database.batch)
    max_blocks = ptx.larger(_MAX_BLOCKS // databases, Uint32(1))
    has_factors = scorer.metric == "cosine" or scorer.item_bytes == 1
    scores = NarrowScores(traits.narrow_width) if traits.narrow_width else TiledScores(has_factors)
    ptx.name_kernel(scores.kernel, f"search_exhaustive_{traits.metric}")
    blocks = ptx.smaller(Uint32(arguments.sms) * scores.blocks_per_sm, max_blocks)
    call = scores.kernel(scorer, arguments, blocks)
    _launch(stream, call, blocks * databases, scores.threads, scores.blocks_per_sm, Int32(scores.shared_bytes))

    selection = ExactWinners(traits.selecting_threads)
    blocks_per_sm = RESIDENT_THREADS // selection.threads
    ptx.name_kernel(selection.kernel, f"search_exhaustive_winners_{traits.metric}")
    blocks = ptx.smaller(scorer.queries_per_database, ptx.smaller(Uint32(arguments.sms) * blocks_per_sm, max_blocks))
    call = selection.kernel(scorer, arguments, winners, blocks)
    _launch(stream, call, blocks * databases, selection.threads, blocks_per_sm, Int32(arguments.shared_bytes))


@dataclasses.dataclass(frozen=True)
class AfterFilter(ExhaustiveTraits):
    """An entry point that ends a filtered search with a subclass's kernel, and serves the queries that it gives up."""

    threads: int  # the threads of a block of that kernel
    may_give_up: bool  # whether the exhaustive search follows it

    def launch(self, stream: Any, scorer: Scorer, arguments: VerifyArguments) -> None:
        """On the host: launches the subclass's kernel."""
        raise NotImplementedError

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        named = ptx.named_arguments(VerifyArguments, arguments)
        scorer = Scorer.of(named.scoring, self)
        if const_expr(self.may_give_up):
            query_list.Kernels().clear(stream, named.scoring, named.exhaustive)
        self.launch(stream, scorer, named)
        if const_expr(self.may_give_up):
            _search_listed(stream, self, named.scoring, named.winners, named.exhaustive)


class Unfiltered(ExhaustiveTraits):
    """The entry point of a search that has no filter, and so lists all queries."""

    @cute.jit
    def __call__(self, stream: Any, *arguments: Any) -> None:
        scoring, winners, exhaustive = ptx.named_arguments(UnfilteredArguments, arguments)
        query_list.Kernels().fill(stream, Scorer.of(scoring, self), scoring, exhaustive)
        _search_listed(stream, self, scoring, winners, exhaustive)
