"""The equations that jk.accelerate replaces, and the calls that stand in for them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jax_kernels.jax import binding
from jax_kernels.jax.matmul import with_precision
from jax_kernels.jax.top_k import top_k
from jax_kernels.operations.ragged_dot import definition as ragged_dot
from jax_kernels.operations.ragged_dot.definition import RAGGED_DOT
from jax_kernels.operations.search.definition import MATMUL_TOP_K, MatmulTopKOperands, MatmulTopKOptions
from jax_kernels.operations.search.pipeline import MAX_K

_SEARCH_DTYPES = ("float32", "bfloat16", "float16")
# To transpose a database of up to this many bytes takes about as long as a launch.
_CHEAP_COPY_BYTES = 1 << 22


class Replacement(NamedTuple):
    """The call that stands in for an equation.

    Attributes:
      function: computes the equation's results from `inputs`, perhaps in other dtypes.
      inputs: variables or literals of the jaxpr.
      absorbed: the earlier equations whose work `function` includes, and which can therefore be dropped.
    """

    function: Callable[..., Sequence[jax.Array]]
    inputs: Sequence[Any]
    absorbed: Sequence[JaxprEqn] = ()


class DataFlow(NamedTuple):
    """For each variable of a jaxpr, the equation that produces it and the number of times that it is used."""

    producers: Mapping[Var, JaxprEqn]
    use_counts: Mapping[Var, int]

    def producer(self, x: Any, name: str) -> JaxprEqn | None:
        """The equation that produces `x`, if its primitive has this name."""
        equation = self.producers.get(x) if isinstance(x, Var) else None
        return equation if equation and equation.primitive.name == name else None

    def single_use_producer(self, x: Any, name: str) -> JaxprEqn | None:
        """The equation that produces `x`, if its primitive has this name and `x` is used only once."""
        return equation if (equation := self.producer(x, name)) and self.use_counts[x] == 1 else None


def _aval(x: Any) -> ShapedArray:
    return x.aval


def _remaining_axes(rank: int, *excluded: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in excluded)]


def _replace_product_and_top_k(product: JaxprEqn, k: Any, data_flow: DataFlow) -> Replacement | None:
    """Replaces a `dot_general` and the top-k over its last axis by `matmul_top_k`, or gives None if it cannot.

    The database is the operand that supplies the product's last axis, and the other operand holds the queries. A
    database that would have to be transposed must be small, or no larger than the product in float32.
    """
    (contracted, batch), types = product.params["dimension_numbers"], [_aval(x) for x in product.invars]
    free = [_remaining_axes(x.ndim, *axes) for x, *axes in zip(types, contracted, batch, strict=True)]
    query_side, database_side = (0, 1) if free[1] else (1, 0)
    has_search_dtypes = all(x.dtype.name in _SEARCH_DTYPES for x in (*types, _aval(product.outvars[0])))
    is_database_a_matrix = len(free[database_side]) == len(contracted[database_side]) == 1
    if not (has_search_dtypes and is_database_a_matrix and isinstance(k, int) and 0 < k <= MAX_K):
        return None
    stored_axes = list(range(types[database_side].ndim))
    # Where the database is the result of a transpose, XLA merges that with the transpose in `function`.
    if transpose := data_flow.producer(product.invars[database_side], "transpose"):
        stored_axes = list(transpose.params["permutation"])
    database_bytes = types[database_side].size * types[database_side].dtype.itemsize
    product_bytes = _aval(product.outvars[0]).size * 4
    is_copied = stored_axes[contracted[database_side][0]] != len(stored_axes) - 1
    are_sizes_known = isinstance(database_bytes, int) and isinstance(product_bytes, int)
    if is_copied and not (are_sizes_known and database_bytes <= max(_CHEAP_COPY_BYTES, product_bytes)):
        return None

    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        queries, database = (
            operands[i].transpose(*batch[i], *free[i], *contracted[i]) for i in (query_side, database_side)
        )
        database = jnp.expand_dims(database, tuple(range(len(batch[database_side]), queries.ndim - 2)))
        x = MatmulTopKOperands(queries if free[query_side] else queries[..., None, :], database)
        options = with_precision(x, MatmulTopKOptions(k, "int32"), jax.lax.Precision.HIGHEST)
        results = binding.run(MATMUL_TOP_K, x, options, None)
        return [result if free[query_side] else result.squeeze(-2) for result in results]

    return Replacement(function, product.invars, [product])


def _smallest_k(x: jax.Array, k: int, axis: int) -> Sequence[jax.Array]:
    """Selects the k smallest entries, and ranks NaN last whatever its sign, as `lax.approx_min_k` does.

    `top_k` alone would rank a negative NaN first.
    """
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return top_k(jnp.where(jnp.isnan(x), jnp.abs(x), x) if is_float else x, k, axis=axis, largest=False)


def _replace_top_k(equation: JaxprEqn, data_flow: DataFlow, axis: int, largest: bool) -> Replacement | None:
    """Replaces a top-k by `matmul_top_k` if it is a product's only use, perhaps through casts, or else by `top_k`."""
    (x,), k = equation.invars, equation.params["k"]
    casts: list[JaxprEqn] = []
    if jax.dtypes.itemsize_bits(_aval(x).dtype) < 8:
        return None
    while (cast := data_flow.single_use_producer(x, "convert_element_type")) and _aval(x).dtype.name in _SEARCH_DTYPES:
        (x,), casts = cast.invars, [*casts, cast]
    product = data_flow.single_use_producer(x, "dot_general") if largest and axis in (-1, _aval(x).ndim - 1) else None
    if product and (fused := _replace_product_and_top_k(product, k, data_flow)):
        return fused._replace(absorbed=[*fused.absorbed, *casts])
    return Replacement(functools.partial(top_k if largest else _smallest_k, k=k, axis=axis), equation.invars)


def _replace_ragged_dot(equation: JaxprEqn) -> Replacement | None:
    """Replaces a `ragged_dot_general` whose ragged axis is the rows of lhs, or its only contracted axis.

    It gives None for any other, such as one with a ragged batch axis, and for one with a `group_offset`.
    """
    numbers, (left, right, _) = equation.params["ragged_dot_dimension_numbers"], (_aval(x) for x in equation.invars)
    (contracted, batch), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    lhs_free, group = _remaining_axes(left.ndim, contracted[0], batch[0]), list(numbers.rhs_group_dimensions)
    rhs_free, is_outer = _remaining_axes(right.ndim, contracted[1], batch[1], group), list(contracted[0]) == [ragged]
    if equation.params["group_offset"] is not None or not (is_outer or lhs_free[-1:] == [ragged]):
        return None
    out = _aval(equation.outvars[0])
    # The axes of lhs before the ragged rows are a batch that shares the matrices.
    leading, rows, columns = ([], contracted[0], lhs_free) if is_outer else (lhs_free[:-1], [ragged], contracted[0])
    is_transposed = not is_outer and bool(rhs_free and contracted[1]) and max(rhs_free) < min(contracted[1])

    def as_matrices(x: jax.Array, batch_axes: Sequence[int], *sides: Sequence[int]) -> jax.Array:
        """Moves `batch_axes` to the front, and flattens each of the two `sides`, a list of axes, into one axis."""
        sizes = [math.prod(x.shape[axis] for axis in side) for side in sides]
        return x.transpose(*batch_axes, *sides[0], *sides[1]).reshape(*(x.shape[axis] for axis in batch_axes), *sizes)

    def function(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Sequence[jax.Array]:
        lhs, rank = as_matrices(lhs, [*batch[0], *leading], rows, columns), len(batch[0])
        if is_transposed:
            rhs = as_matrices(rhs, [*batch[1], *group], rhs_free, contracted[1])
        else:
            rhs = as_matrices(rhs, [*batch[1], *group], contracted[1], rhs_free)
        rhs = jnp.expand_dims(rhs, tuple(range(rank, lhs.ndim - 2)))
        sizes = sizes[(None,) * (lhs.ndim - 1 - sizes.ndim)]
        x = ragged_dot.Operands(lhs, rhs, sizes)
        options = with_precision(x, ragged_dot.Options(out.dtype.name, is_transposed), equation.params["precision"])
        product = binding.run(RAGGED_DOT, x, options, None)
        return [(jnp.moveaxis(product, rank, 0) if is_outer else product).reshape(out.shape)]

    return Replacement(function, equation.invars)


def find_replacement(equation: JaxprEqn, data_flow: DataFlow) -> Replacement | None:
    """The replacement for an equation, or None if the equation stays."""
    name, parameters = equation.primitive.name, equation.params
    if name == "top_k":
        return _replace_top_k(equation, data_flow, parameters["axis"], largest=True)
    if name == "approx_top_k" and parameters["aggregate_to_topk"]:
        return _replace_top_k(equation, data_flow, parameters["reduction_dimension"], parameters["is_max_k"])
    return _replace_ragged_dot(equation) if name == "ragged_dot_general" else None
