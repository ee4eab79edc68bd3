"""The ragged products of torch's plain version, which knows the groups' sizes on the host.

A CPU multiplies one group at a time. On an accelerator a launch for each would take longer than the products, so groups
of like sizes are padded with zeros to one height, and make one batched product. An empty group is never dequantised.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from jax_kernels.operations.quantized.operation import QuantizedView
from jax_kernels.operations.quantized.products import dequantized
from jax_kernels.operations.ragged_dot.definition import Operands, Options, is_outer
from jax_kernels.operations.ragged_dot.plain import ROWS_PER_MATRIX_READ, capacity
from jax_kernels.runtime import dtypes
from jax_kernels.torch.custom_op import TorchBackend
from jax_kernels.torch.matmul import bare_product

# The weights that are dequantised at once. torch holds about 20 bytes for each while it does so.
_DEQUANTIZED_ENTRIES = 1 << 25
# The outer products that are held in float32 at once.
_OUTER_ENTRIES = 1 << 27
# Padding a batch takes a dozen launches, so fewer groups than this are multiplied singly.
_MIN_PADDED_GROUPS = 8
# Each launch takes the host about as long as this many multiplications and additions take a GPU.
_WORK_PER_LAUNCH = 1 << 32

# For each group of a batch, by its number, the rows that the batch multiplies.
Batch = Mapping[int, range]


def _quantized_batches(groups: Sequence[range], entries: int) -> list[Batch]:
    """Batches the groups that have rows, largest first. Padding at most doubles a compute-bound product's work."""
    batches: list[dict[int, range]] = []
    height = 0
    for number, rows in sorted(enumerate(groups), key=lambda pair: -len(pair[1])):
        if not rows:
            break
        is_full = not batches or (len(batches[-1]) + 1) * entries > _DEQUANTIZED_ENTRIES
        if is_full or height > max(2 * len(rows), ROWS_PER_MATRIX_READ):
            batches.append({})
            height = len(rows)
        batches[-1][number] = rows
    return list(batches)


def _dense_batches(groups: Sequence[range], entries: int, per_batch: int) -> list[Batch]:
    """Batches neighbouring groups, whose matrices are read in place. A group that fits no batch is one by itself."""
    limit, batches = capacity(sum(map(len, groups)), len(groups)), []
    for first in range(0, len(groups), per_batch):
        run = dict(enumerate(groups[first : first + per_batch], first))
        fitting = {number: rows for number, rows in run.items() if 0 < len(rows) <= limit}
        sizes = list(map(len, fitting.values()))
        padded_work = len(run) * (max(sizes, default=0) + ROWS_PER_MATRIX_READ) * entries
        single_work = sum((size + ROWS_PER_MATRIX_READ) * entries + _WORK_PER_LAUNCH for size in sizes)
        if len(fitting) >= _MIN_PADDED_GROUPS and padded_work < single_work:
            batches.append({number: fitting.get(number, range(0)) for number in run})
        else:
            fitting = {}
        batches += [{number: rows} for number, rows in run.items() if rows and number not in fitting]
    return list(batches)


def _batches(xp: TorchBackend, x: Operands, groups: Sequence[range], entries: int) -> list[Batch]:
    """Divides the groups that have rows into batches, of which each is one product. A matrix has `entries` entries."""
    if xp.is_on_accelerator() and isinstance(x.rhs, QuantizedView):
        return _quantized_batches(groups, entries)
    dtype = dtypes.of(x.lhs)
    is_read_in_place = dtype == dtypes.of(x.rhs) and dtypes.is_inexact(dtype) and not dtypes.is_fp8(dtype)
    if xp.is_on_accelerator() and is_read_in_place and any(groups):
        per_batch = max(1, _OUTER_ENTRIES // max(1, entries)) if is_outer(x) else len(groups)
        return _dense_batches(groups, entries, per_batch)
    return [{number: rows} for number, rows in enumerate(groups) if rows]


def _products(xp: TorchBackend, x: Operands, options: Options, rows: Tensor, chosen: int | slice | Tensor) -> Tensor:
    """The products of rows [..., height, k] with the chosen groups' matrices, with their bias and not yet rounded."""
    if isinstance(x.rhs, QuantizedView):
        view = x.rhs.mapped(lambda leaf: _movable(leaf)[chosen].view(leaf.dtype))
        matrices, factor = dequantized(xp, view, dtypes.of(rows), (-2, -1))
    else:
        matrices, factor = x.rhs[chosen], None
    sums = bare_product(xp, rows, matrices.mT if options.transpose_rhs else matrices, options.out_dtype)
    sums = sums if factor is None else sums * factor
    return sums if x.bias is None else sums + x.bias[chosen].unsqueeze(-2)


def _movable(x: Tensor) -> Tensor:
    """Views a tensor of one-byte entries as uint8, since torch cannot gather or scatter fp8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _multiply_padded(xp: TorchBackend, x: Operands, options: Options, batch: Batch, out: Tensor) -> None:
    height, count = max(map(len, batch.values())), sum(map(len, batch.values()))
    table = torch.tensor([[number, rows.start, len(rows)] for number, rows in batch.items()]).to(xp.device)
    numbers, starts, sizes = table.unbind(1)
    # For each row of the batch: its group's place in the batch, and its own place in that group.
    tile = torch.repeat_interleave(sizes, output_size=count)
    offset = torch.arange(count, device=xp.device) - (sizes.cumsum(0) - sizes)[tile]
    rows, places = starts[tile] + offset, tile * height + offset
    chosen = numbers if isinstance(x.rhs, QuantizedView) else slice(min(batch), max(batch) + 1)

    def padded(operand: Tensor) -> Tensor:
        tiles = operand.new_zeros(len(batch) * height, operand.shape[1])
        return tiles.index_copy_(0, places, operand.index_select(0, rows)).unflatten(0, (len(batch), height))

    if is_outer(x):
        out[chosen] = bare_product(xp, padded(x.lhs).mT, padded(x.rhs), options.out_dtype)
    else:
        found = xp.cast(_products(xp, x, options, padded(x.lhs), chosen), options.out_dtype).flatten(0, 1)
        _movable(out)[rows] = _movable(found)[places]


def multiply(xp: TorchBackend, x: Operands, options: Options, out: Tensor) -> None:
    """Writes the result of a call that has no batch axes into `out`, which holds zeros."""
    m, first_row = x.lhs.shape[0], 0 if x.start is None else int(x.start)
    edges = (min(edge, m) for edge in itertools.accumulate(x.sizes.clamp(min=0).tolist(), initial=first_row))
    groups = list(itertools.starmap(range, itertools.pairwise(edges)))
    for batch in _batches(xp, x, groups, x.lhs.shape[1] * out.shape[-1]):
        if len(batch) > 1:
            _multiply_padded(xp, x, options, batch, out)
            continue
        ((group, span),) = batch.items()
        rows = slice(span.start, span.stop)
        if is_outer(x):
            out[group] = bare_product(xp, x.lhs[rows].mT, x.rhs[rows], options.out_dtype)
        else:
            out[rows] = _products(xp, x, options, x.lhs[rows], group)
