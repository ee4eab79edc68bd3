"""The launch arguments of the search's kernels. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.kernels.gemm.arguments import Product
from jax_kernels.kernels.top_k.arguments import Selection
from jax_kernels.runtime.launch import Slot

# The most rows of the database in a chunk. It is a power of two, because a column is kept in the low bits of a word.
MAX_CHUNK = 128


class Summarizing(NamedTuple):
    product: Product  # Its result holds the maxima.
    runners_up: Slot  # the address of a table of the same shape, or null


class Rescoring(NamedTuple):
    product: Product  # Each query is a batch of one row.
    chosen: Slot  # the address of the chunks' numbers, [queries, k]
    k: Slot
    # The rest are null or zero without runners-up.
    maxima: Slot  # the address of those chunks' maxima, [queries, k]
    columns: Slot  # the address of the second result, [queries, k]
    runners_up: Slot  # the address of [queries, chunks]
    chunks: Slot


class Finishing(NamedTuple):
    selection: Selection  # Its `x` is the scores, and its `n` the number of rows in the database.
    maxima: Slot  # These three are the addresses of [queries, k].
    chosen: Slot
    columns: Slot  # or null, if every chunk was rescored
    shift: Slot  # A chunk has 2**shift vectors.
    capacity: Slot
    shared_bytes: Slot
