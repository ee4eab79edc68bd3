"""top_k as launches: one kernel, or the three steps of a sample sort."""

import functools
from collections.abc import Sequence

from jax_kernels.kernels.top_k.planning import sample_sort, tunables
from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results, present
from jax_kernels.operations.core.rules import Plan
from jax_kernels.operations.top_k import sharding
from jax_kernels.operations.top_k.definition import Operands, Options
from jax_kernels.runtime.shapes import Tensor, broadcast
from jax_kernels.runtime.tunable import call_of

# Under automatic partitioning, a row is selected in parts only if that leaves at most this share of it.
_WORTH_SPLITTING = 1 / 4


def launch_sample_sort(xp: Backend, inputs: Sequence[Tensor], options: tunables.Options) -> Results:
    (sample,) = xp.launch(sample_sort.ROW_SAMPLES, inputs, options)
    splitters = tunables.Options(sample_sort.selected_samples(call_of(inputs, options)), follows=True, leads=True)
    return xp.launch(sample_sort.BUCKETS, [*inputs, *_launch(xp, [sample], splitters)], options)


def _launch(xp: Backend, inputs: Sequence[Tensor], options: tunables.Options) -> Results:
    if sample_sort.serves(call_of(inputs, options)):
        return launch_sample_sort(xp, inputs, options)
    return xp.launch(tunables.TOP_K, inputs, options)


def _select(xp: Backend, operands: Operands, options: Options) -> Results:
    """Launches the kernels, which take a length for each row, and a row for each length."""
    x, lengths = operands
    inputs = [x]
    if lengths is not None:
        rows = broadcast([x.shape[:-1], lengths.shape])
        assert rows is not None
        inputs = [xp.broadcast(x, (*rows, x.shape[-1])), xp.broadcast(lengths, rows)]
    kernel_options = tunables.Options(
        options.k,
        largest=options.largest,
        fill_index=options.fill_index,
        index_dtype=options.index_dtype,
        nan_order=xp.conventions.nan_order,
        sorted=options.sorted,
    )
    return _launch(xp, inputs, kernel_options)


def _select_in_parts(parts: int, xp: Backend, operands: Operands, options: Options) -> Results:
    """Selects in each of a row's equal parts, and then among the parts' candidates."""
    (x, lengths), select = operands, functools.partial(_select, xp)
    *rows, n = x.shape
    cut = Operands(x.reshape(*rows, parts, n // parts), None if lengths is None else lengths[..., None])
    starts = (xp.arange(parts) * (n // parts))[(None,) * len(rows)]
    candidates = [each.reshape(*each.shape[:-2], -1) for each in sharding.best_of_part(select, cut, starts, options)]
    return sharding.best_of_candidates(xp, select, candidates, lengths, n // parts, options)


def plan(types: Operands, options: Options, devices: int) -> Plan | str:
    if not isinstance(options.k, int):
        return "k is symbolic"
    is_static = all(isinstance(size, int) for x in present(types).values() for size in x.shape)
    # How x is sharded cannot be seen here. Cut into as many parts as there are devices, it splits either way.
    n = types.x.shape[-1]
    is_cut = devices > 1 and is_static and n % devices == 0 and devices * options.k <= n * _WORTH_SPLITTING
    select = functools.partial(_select_in_parts, devices) if is_cut else _select
    return Plan(lambda xp, operands: select(xp, operands, options), splits_rows=is_static)
