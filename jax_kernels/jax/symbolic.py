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


class Range(NamedTuple):
    most: int  # rows
    choice: Choice


def _symbols(x: Any) -> list[Any]:
    return [size for size in x.shape if jax.export.is_symbolic_dim(size)]


def _with_rows(call: Call, inputs: Sequence[Any], rows: int) -> Call:
    """The first input's last symbol takes all the rows, wherever else it stands too."""
    symbols = _symbols(inputs[0])
    values = dict.fromkeys(symbols, 1) | {symbols[-1]: rows}
    shapes = [tuple(values.get(size) if size in _symbols(x) else size for size in x.shape) for x in inputs]
    return Call(tuple(Array(shape, x.dtype) for shape, x in zip(shapes, call.inputs, strict=True)), call.options)


def ranges(general: Choice, inputs: Sequence[Any]) -> list[Range]:
    """The row counts that are better served than by the choice for unknown sizes, in ascending order."""
    found: list[Range] = []
    for most in reversed(general.tunable.row_counts if _symbols(inputs[0]) else ()):
        own = choose(general.tunable, _with_rows(general.call, inputs, most), general.target)
        if isinstance(own, Choice) and own.config != (found[0].choice if found else general).config:
            found.insert(0, Range(most, dataclasses.replace(own, call=general.call)))
    return found


def switch(
    emit: Callable[[Choice], list[jax.Array]], few: Sequence[Range], general: Choice, first_input: Any
) -> list[jax.Array]:
    if not few:
        return emit(general)
    rows = jnp.asarray(math.prod(_symbols(first_input)))
    branch = sum((rows > each.most).astype(jnp.int32) for each in few)
    choices = [*(each.choice for each in few), general]
    return list(lax.switch(branch, [lambda choice=choice: emit(choice) for choice in choices]))
