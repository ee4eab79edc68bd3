"""A selection in parts of each row: every part gives its own k candidates, and the best of those win."""

import functools
from collections.abc import Callable

from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.top_k.definition import TOP_K, Operands, Options, within
from jax_kernels.runtime.shapes import Tensor

Select = Callable[[Operands, Options], Results]


def best_of_part(select: Select, part: Operands, start: Tensor, options: Options) -> Results:
    """Gives the candidates from the part of each row that begins at `start`, with their indices in the whole row."""
    lengths = None if part.lengths is None else part.lengths.clip(0) - start
    values, indices = select(Operands(part.x, lengths), options._replace(k=min(options.k, part.x.shape[-1])))
    return values, indices + start[..., None]


def best_of_candidates(
    xp: Backend, select: Select, candidates: Results, lengths: Tensor | None, size: int, options: Options
) -> Results:
    """Gives the best of the candidates, side by side, that were found in parts of `size` entries.

    Among equal values, position follows index, so ties fall as in the whole row. The parts before a row's
    length are full and those after it empty, so the real candidates come first, and a length counts them.
    """
    (values, indices), per_part, real = candidates, min(options.k, size), None
    if lengths is not None:
        real = lengths.clip(0) // size * per_part + (lengths.clip(0) % size).clip(max=per_part)
    values, positions = select(Operands(values, real), options._replace(fill_index=0))
    indices = xp.take(indices, positions, -1)
    return values, indices if lengths is None else xp.where(within(xp, lengths, options.k), indices, options.fill_index)


def merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    """Each device selects in its own part of the rows, and only its k candidates travel."""
    select, size = functools.partial(xp.call, TOP_K), part.x.shape[-1]
    start = (shard.index("n") * size)[(None,) * (len(part.x.shape) - 1)]
    candidates = [shard.gather(x, "n") for x in best_of_part(select, part, start, options)]
    return best_of_candidates(xp, select, candidates, part.lengths, size, options)
