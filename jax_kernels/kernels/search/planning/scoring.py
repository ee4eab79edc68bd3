"""What the declarations of all kernels that score rows exactly (search/exact.py) share.

The options name their inputs. The first two are the queries [batch, m, d or more] and the database. Any `bias`,
`bias_rows` and `scales` are as the first pass takes them, and `exclude` is [batch, m, e]. They give scores and indices
[batch, m, k], and the number of rows that were scored exactly, [batch, m, 1].
"""

import dataclasses

import numpy as np

from jax_kernels.kernels.gemm.planning.arguments import Matrix
from jax_kernels.kernels.search.planning import index_queries, summaries, verify_memory
from jax_kernels.kernels.search.planning.arguments import ScoreArguments, Winners
from jax_kernels.kernels.search.planning.database import Database, RowLayout
from jax_kernels.kernels.search.planning.summaries import pointer
from jax_kernels.runtime.launch import Pointer, Scalar, Size
from jax_kernels.runtime.tunable import Array, Call

# Up to this width the first-order error bounds hold with the margins below.
MAX_WIDTH = 1 << 16
# Rounding a row's entries to each type changes its squared norm by at most this share, apart from underflow.
_SQUARED_NORM_ERRORS = {"float32": 0, "bfloat16": 2**-7 + 2**-12, "float16": 2**-10 + 2**-18}


@dataclasses.dataclass(frozen=True)
class Options:
    metric: str | None  # one of exact.py's; NEAREST needs none where the first pass's scores are final
    chunk: int  # the number of database rows in a chunk of the first pass, or 0 without one
    k: int
    index_dtype: str
    inputs: tuple[str, ...]  # the names of the inputs, in order
    has_norms: bool = False  # whether the first pass took the rows' squared norms as an input
    layout: RowLayout | None = None


def error_bounds(query_dtype: str, database_dtype: str, d: int, has_norms: bool = False) -> tuple[float, float]:
    """Gives the values of `error` and `rounding` in the proof (search/exact.py).

    Norms that the caller gives for 16-bit rows may be those from before the rows were rounded. Callers keep such norms,
    and XLA may skip a rounding to 16 bits if it widens the result again.
    """
    if database_dtype == "float32":
        operand_error = 2**-9 + 2**-20  # Both operands are read as TF32.
    elif (query_dtype, database_dtype) == ("float32", "float16"):
        operand_error = 2**-10  # The queries are rounded to float16, and some entries may be subnormal there.
    elif query_dtype == "float32":
        operand_error = 2**-8  # The queries are rounded to bfloat16.
    else:
        operand_error = 0
    rounding = index_queries.rounding(d)
    norm_error = _SQUARED_NORM_ERRORS[database_dtype] if has_norms else 0
    margin = 1 + 2 * (rounding + norm_error)  # This makes up for norms that are too low.
    return (operand_error + rounding) * margin, rounding + norm_error


def input_types(call: Call) -> dict[str, Array]:
    return dict(zip(call.options.inputs, call.inputs, strict=True))


def database(call: Call) -> Database:
    return Database.of(call.inputs[1], call.options.layout)


def results(call: Call) -> list[Array]:
    (batch, m), options = call.inputs[0].shape[:2], call.options
    shape = (batch, m, options.k)
    return [Array(shape, "float32"), Array(shape, options.index_dtype), Array((batch, m, 1), "int32")]


def static_traits(call: Call) -> dict[str, Scalar]:
    types = input_types(call)
    return {
        "metric": call.options.metric,
        "query_dtype": types["queries"].dtype,
        "database_dtype": types["database"].dtype,
        "bias_dtype": types["bias"].dtype if "bias" in types and call.options.metric else None,
        "has_lines": "lines" in types,
        "has_centre": "centre" in types,
        "is_aligned": database(call).alignment == 16,
    }


def matrix(call: Call, name: str) -> Matrix:
    names = call.options.inputs
    return Matrix(pointer(names, name), *(Size.of(names.index(name), axis) for axis in range(3)))


def width(call: Call, name: str) -> Size | int:
    """The size of an input's last axis, or 0 if there is no such input."""
    return Size.of(call.options.inputs.index(name), -1) if name in call.options.inputs else 0


def arguments(call: Call) -> ScoreArguments:
    names, types, rows = call.options.inputs, input_types(call), database(call)
    error, rounding = error_bounds(types["queries"].dtype, rows.dtype, rows.width, call.options.has_norms)
    return ScoreArguments(
        queries=matrix(call, "queries"),
        database=rows.matrix(1),
        pitch=rows.pitch,
        centre=pointer(names, "centre"),
        scales=pointer(names, "scales", 4),
        bias=summaries.bias_table(names),
        exclude=pointer(names, "exclude", 4),
        excluded=width(call, "exclude"),
        exclude_bytes=np.dtype(types["exclude"].dtype).itemsize if "exclude" in names else 4,
        error=error,
        rounding=rounding,
        lines=pointer(names, "lines", 8),
    )


def winners(call: Call) -> Winners:
    (scores, indices, scored), k = (Pointer(len(call.inputs) + i, align=4) for i in range(3)), call.options.k
    index_bytes = np.dtype(call.options.index_dtype).itemsize
    return Winners(scores, indices, scored, k, index_bytes, verify_memory.exact_list_limit(k))
