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

_SEARCHED = ("float32", "bfloat16", "float16")
# To transpose a database of up to this many bytes takes about as long as a launch.
_CHEAP_COPY = 1 << 22


class Replacement(NamedTuple):
    function: Callable[..., Sequence[jax.Array]]  # It gives the equation's results, perhaps in other dtypes.
    inputs: Sequence[Any]  # variables or literals
    absorbed: Sequence[JaxprEqn] = ()  # earlier equations that nothing needs any more


class Origins(NamedTuple):
    makers: Mapping[Var, JaxprEqn]
    uses: Mapping[Var, int]

    def maker(self, x: Any, name: str) -> JaxprEqn | None:
        found = self.makers.get(x) if isinstance(x, Var) else None
        return found if found and found.primitive.name == name else None

    def for_one_use(self, x: Any, name: str) -> JaxprEqn | None:
        return found if (found := self.maker(x, name)) and self.uses[x] == 1 else None


def _type(x: Any) -> ShapedArray:
    return x.aval


def _others(rank: int, *named: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in named)]


def _search(product: JaxprEqn, k: Any, origins: Origins) -> Replacement | None:
    """The database is the operand that has the product's last axis."""
    (contracted, batch), types = product.params["dimension_numbers"], [_type(x) for x in product.invars]
    free = [_others(x.ndim, *own) for x, *own in zip(types, contracted, batch, strict=True)]
    q, d = (0, 1) if free[1] else (1, 0)
    is_served = all(x.dtype.name in _SEARCHED for x in (*types, _type(product.outvars[0])))
    if not (is_served and len(free[d]) == len(contracted[d]) == 1 and isinstance(k, int) and 0 < k <= MAX_K):
        return None
    stored = list(range(types[d].ndim))
    if transpose := origins.maker(product.invars[d], "transpose"):  # XLA cancels it against ours.
        stored = list(transpose.params["permutation"])
    sizes = types[d].size * types[d].dtype.itemsize, _type(product.outvars[0]).size * 4
    is_copied = stored[contracted[d][0]] != len(stored) - 1
    if is_copied and not (all(isinstance(size, int) for size in sizes) and sizes[0] <= max(_CHEAP_COPY, sizes[1])):
        return None

    def function(*pair: jax.Array) -> Sequence[jax.Array]:
        queries, database = (pair[i].transpose(*batch[i], *free[i], *contracted[i]) for i in (q, d))
        database = jnp.expand_dims(database, tuple(range(len(batch[d]), queries.ndim - 2)))
        x = MatmulTopKOperands(queries if free[q] else queries[..., None, :], database)
        options = with_precision(x, MatmulTopKOptions(k, "int32"), jax.lax.Precision.HIGHEST)
        return [each if free[q] else each.squeeze(-2) for each in binding.run(MATMUL_TOP_K, x, options, None)]

    return Replacement(function, product.invars, [product])


def _smallest(x: jax.Array, k: int, axis: int) -> Sequence[jax.Array]:
    """`lax.approx_min_k` ranks NaN last whatever its sign, where `top_k` would rank a negative one first."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return top_k(jnp.where(jnp.isnan(x), jnp.abs(x), x) if is_float else x, k, axis=axis, largest=False)


def _selection(equation: JaxprEqn, origins: Origins, axis: int, largest: bool) -> Replacement | None:
    (x,), k = equation.invars, equation.params["k"]
    casts: list[JaxprEqn] = []
    if jax.dtypes.itemsize_bits(_type(x).dtype) < 8:
        return None
    while (cast := origins.for_one_use(x, "convert_element_type")) and _type(x).dtype.name in _SEARCHED:
        (x,), casts = cast.invars, [*casts, cast]
    product = origins.for_one_use(x, "dot_general") if largest and axis in (-1, _type(x).ndim - 1) else None
    if product and (fused := _search(product, k, origins)):
        return fused._replace(absorbed=[*fused.absorbed, *casts])
    return Replacement(functools.partial(top_k if largest else _smallest, k=k, axis=axis), equation.invars)


def _ragged(equation: JaxprEqn) -> Replacement | None:
    """Of lax's three kinds, we have that with ragged rows, and that which contracts one ragged axis."""
    numbers, (left, right, _) = equation.params["ragged_dot_dimension_numbers"], (_type(x) for x in equation.invars)
    (contracted, batch), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    m, group = _others(left.ndim, contracted[0], batch[0]), list(numbers.rhs_group_dimensions)
    n, is_outer = _others(right.ndim, contracted[1], batch[1], group), list(contracted[0]) == [ragged]
    if equation.params["group_offset"] is not None or not (is_outer or m[-1:] == [ragged]):
        return None
    out = _type(equation.outvars[0])
    # The axes of lhs before the ragged rows are a batch that shares the matrices.
    leading, rows, columns = ([], contracted[0], m) if is_outer else (m[:-1], [ragged], contracted[0])
    is_transposed = not is_outer and bool(n and contracted[1]) and max(n) < min(contracted[1])

    def matrices(x: jax.Array, first: Sequence[int], *sides: Sequence[int]) -> jax.Array:
        sizes = [math.prod(x.shape[axis] for axis in side) for side in sides]
        return x.transpose(*first, *sides[0], *sides[1]).reshape(*(x.shape[axis] for axis in first), *sizes)

    def function(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Sequence[jax.Array]:
        lhs, rank = matrices(lhs, [*batch[0], *leading], rows, columns), len(batch[0])
        rhs = matrices(rhs, [*batch[1], *group], *((n, contracted[1]) if is_transposed else (contracted[1], n)))
        rhs, sizes = (
            jnp.expand_dims(rhs, tuple(range(rank, lhs.ndim - 2))),
            sizes[(None,) * (lhs.ndim - 1 - sizes.ndim)],
        )
        x = ragged_dot.Operands(lhs, rhs, sizes)
        options = with_precision(x, ragged_dot.Options(out.dtype.name, is_transposed), equation.params["precision"])
        found = binding.run(RAGGED_DOT, x, options, None)
        return [(jnp.moveaxis(found, rank, 0) if is_outer else found).reshape(out.shape)]

    return Replacement(function, equation.invars)


def replacement(equation: JaxprEqn, origins: Origins) -> Replacement | None:
    name, given = equation.primitive.name, equation.params
    if name == "top_k":
        return _selection(equation, origins, given["axis"], True)
    if name == "approx_top_k" and given["aggregate_to_topk"]:
        return _selection(equation, origins, given["reduction_dimension"], given["is_max_k"])
    return _ragged(equation) if name == "ragged_dot_general" else None
