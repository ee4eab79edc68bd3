"""The launch arguments of the top-k kernels. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.runtime.launch import Slot


class Order(NamedTuple):
    """key = (bits ^ (magnitude if the sign is set else 0)) * scale + offset, on top-aligned bits."""

    magnitude: Slot
    scale: Slot
    offset: Slot


class Selection(NamedTuple):
    """What every top-k kernel takes."""

    x: Slot  # These four are addresses.
    lengths: Slot  # It is null if every row has the length `limit`.
    values: Slot
    indices: Slot
    rows: Slot
    n: Slot
    k: Slot
    order: Order
    fill_bits: Slot
    fill_index: Slot
    index_bytes: Slot
    limit: Slot  # the most entries of a row that count
    follows: Slot  # whether the kernel before it is of the same operation (overlap.py)
    leads: Slot  # whether the kernel after it is


class ChunkedSelection(NamedTuple):
    """What the kernels of chunks.py take."""

    selection: Selection
    scratch: Slot  # the address of each row's maxima, or null
    stored: Slot  # the most maxima of a row in the first pass
    table: Slot  # the most maxima in shared memory
    capacity: Slot  # of a list
    shared_bytes: Slot
    most_parts: Slot  # Where an earlier kernel takes the maxima, these bound its blocks for each row, and in all.
    most_blocks: Slot


class FilteredSelection(NamedTuple):
    """What the kernel of filter.py takes."""

    selection: Selection
    sample: Slot  # its elements
    capacity: Slot  # of the list
    shared_bytes: Slot
    prefetches: Slot


class SampledSelection(NamedTuple):
    selection: Selection  # Its k is the length of a row's sample, which goes to its values.
    stride: Slot  # the length of a stretch, a power of two


class Buckets(NamedTuple):
    keys: Slot  # These two are the addresses of the sample's best, which has `selected` for each row.
    positions: Slot
    trees: Slot  # These three are scratch.
    counters: Slot
    ranks: Slot
    selected: Slot
    stride: Slot
    count: Slot  # of a row's buckets
    levels: Slot  # of a tree
    capacity: Slot  # of a bucket


class BucketedSelection(NamedTuple):
    """What the sample sort of buckets.py takes."""

    selection: Selection
    buckets: Buckets
    shared_bytes: Slot  # of a block that sorts
    most_parts: Slot  # as in ChunkedSelection
    most_blocks: Slot
