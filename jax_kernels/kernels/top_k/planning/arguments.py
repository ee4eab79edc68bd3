"""The launch arguments of the top-k kernels. The planning code fills them in, and the kernels read them, by name."""

from typing import NamedTuple

from jax_kernels.runtime.launch import Slot


class Order(NamedTuple):
    """The constants that map an element's bits to its key, which order.py computes.

    With the bits at the top of a 32-bit word, key = (bits ^ (magnitude if the sign is set else 0)) * scale + offset.
    """

    magnitude: Slot
    scale: Slot
    offset: Slot


class TopKArguments(NamedTuple):
    """The arguments that every top-k kernel takes."""

    x: Slot  # the address of the input, [rows, n]
    lengths: Slot  # the address of the int32 row lengths, or null if every row has the length `limit`
    values: Slot  # the address of the selected values, [rows, k]
    indices: Slot  # the address of the selected indices, [rows, k]
    rows: Slot
    n: Slot
    k: Slot
    order: Order
    fill_bits: Slot  # the bits of the value that pads the result of a row shorter than k
    fill_index: Slot  # the index that pads the result of a row shorter than k
    index_bytes: Slot  # 4 for int32 indices, or 8 for int64
    limit: Slot  # an upper limit on every row's length; later elements are ignored
    follows: Slot  # whether the previous kernel belongs to the same operation (kernels/dependent_launch.py)
    leads: Slot  # whether the next kernel belongs to the same operation


class ChunksArguments(NamedTuple):
    """The arguments of the kernels of chunks.py."""

    selection: TopKArguments
    scratch: Slot  # the address of the chunk maxima in global memory, [rows, max_chunks], or null
    max_chunks: Slot  # the most chunks that the first pass may cut a row into
    table_capacity: Slot  # the most chunk maxima that shared memory holds
    capacity: Slot  # the most ranks that a list in shared memory holds
    shared_bytes: Slot
    max_blocks_per_row: Slot  # limits the grid of the separate kernel that writes the maxima, if there is one
    max_blocks: Slot  # limits that grid over all rows, though each row gets at least one block


class FilterArguments(NamedTuple):
    """The arguments of the kernel of filter.py."""

    selection: TopKArguments
    sample_size: Slot  # in elements
    capacity: Slot  # the most ranks that the list of survivors holds
    shared_bytes: Slot
    prefetches: Slot  # whether a block prefetches its next vectors into L2


class RowSamplerArguments(NamedTuple):
    """The arguments of the kernel of buckets.py that draws a sample from each row."""

    selection: TopKArguments  # Its `k` is the size of a row's sample, and its `values` receives the sample's keys.
    stride: Slot  # One element is drawn from each segment of this many elements, which is a power of two.


class Buckets(NamedTuple):
    """The buffers and sizes with which the sample sort partitions each row into buckets."""

    sample_keys: Slot  # the address of each sample's best keys, [rows, selected_samples], best first
    sample_positions: Slot  # the address of those keys' positions in the sample
    trees: Slot  # the address of scratch for each row's search tree of splitters
    counters: Slot  # the address of scratch for each bucket's count
    ranks: Slot  # the address of scratch for each bucket's contents
    selected_samples: Slot
    stride: Slot  # the elements of a row for each element of its sample
    count: Slot  # the number of buckets in a row
    tree_levels: Slot
    capacity: Slot  # the most ranks that a bucket holds


class SampleSortArguments(NamedTuple):
    """The arguments of the sample sort of buckets.py."""

    selection: TopKArguments
    buckets: Buckets
    shared_bytes: Slot  # the shared memory of a block that sorts a bucket
    max_blocks_per_row: Slot  # limits the grid of the kernel that partitions the rows
    max_blocks: Slot  # limits that grid over all rows, though each row gets at least one block
