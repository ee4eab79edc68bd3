"""The kernels for a call whose row count is symbolic.

An export holds a few of them in the branches of a conditional. Its condition depends on shapes alone, so XLA drops all
but one branch when the export is called.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_kernels.runtime.choice import Choice, choose
from jax_kernels.runtime.tunable import Array, Call


class RowRange(NamedTuple):
    """The choice for row counts up to `max_rows`, and above those of the range before."""

    max_rows: int
    choice: Choice


def _symbols(x: Any) -> list[Any]:
    return [size for size in x.shape if jax.export.is_symbolic_dim(size)]


def _with_rows(call: Call, inputs: Sequence[Any], rows: int) -> Call:
    """The call with concrete sizes, in which the first input's last symbolic size is `rows` and its others are 1.

    Those symbols have the same values in the other inputs. Any further symbol becomes None.
    """
    symbols = _symbols(inputs[0])
    values = dict.fromkeys(symbols, 1) | {symbols[-1]: rows}
    shapes = [tuple(values.get(size) if size in _symbols(x) else size for size in x.shape) for x in inputs]
    return Call(tuple(Array(shape, x.dtype) for shape, x in zip(shapes, call.inputs, strict=True)), call.options)


def row_ranges(general_choice: Choice, inputs: Sequence[Any]) -> list[RowRange]:
    """The ranges of row counts that get another configuration than `general_choice`, the choice for unknown sizes.

    They are in ascending order, and there are none unless the first input has a symbolic size.
    """
    ranges: list[RowRange] = []
    if not _symbols(inputs[0]):
        return ranges
    for max_rows in reversed(general_choice.tunable.row_counts):
        call = _with_rows(general_choice.call, inputs, max_rows)
        choice = choose(general_choice.tunable, call, general_choice.target)
        for_more_rows = ranges[0].choice if ranges else general_choice
        if isinstance(choice, Choice) and choice.config != for_more_rows.config:
            ranges.insert(0, RowRange(max_rows, dataclasses.replace(choice, call=general_choice.call)))
    return ranges


def switch(
    emit: Callable[[Choice], list[jax.Array]], ranges: Sequence[RowRange], general_choice: Choice, first_input: Any
) -> list[jax.Array]:
    """Emits a conditional that launches the choice of the range that holds the row count, or else `general_choice`."""
    if not ranges:
        return emit(general_choice)
    rows = jnp.asarray(math.prod(_symbols(first_input)))
    branch = sum((rows > row_range.max_rows).astype(jnp.int32) for row_range in ranges)
    choices = [*(row_range.choice for row_range in ranges), general_choice]
    return list(lax.switch(branch, [lambda choice=choice: emit(choice) for choice in choices]))
