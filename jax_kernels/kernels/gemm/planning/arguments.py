"""The launch arguments of the GEMM kernels. A plan fills them in, and the kernel reads them, by these names."""

from typing import NamedTuple

from jax_kernels.runtime.launch import Slot


class Matrix(NamedTuple):
    """A row-major [batch, rows, columns] array."""

    address: Slot
    batch: Slot
    rows: Slot
    columns: Slot


class Vector(NamedTuple):
    """A [batch, length] array. Either size may be 1, and is then broadcast."""

    address: Slot
    batch: Slot
    length: Slot
    value: Slot  # the bits of a float32 that was passed by value, in which case the address is null


class GemmArguments(NamedTuple):
    a: Matrix
    b: Matrix
    out: Matrix
    up: Slot  # the address of a second matrix of b's shape, in a gated product
    a_scale: Vector
    b_scale: Vector
    bias: Vector
    raster_group: Slot  # the number of rows of tiles in a raster group (schedulers/dense.py)
    resident_clusters: Slot  # how many clusters fit on the GPU at once


class SlicedGemmArguments(NamedTuple):
    product: GemmArguments
    sums: Slot  # the address of float32 scratch, [batch, slices, m, n]
    slices: Slot  # the number of slices that K is cut into


class RaggedGemmArguments(NamedTuple):
    product: GemmArguments
    sizes: Slot  # the address of the groups' sizes, int32 [sets, groups]
    starts: Slot  # the address of int32 [sets], the rows before each set's first group; or null
    sets: Slot  # the number of independent lists of groups, one for each member of a `vmap`
    groups: Slot  # the number of groups in each set
    table: Slot  # the address of scratch for the table of groups (schedulers/groups.py)
