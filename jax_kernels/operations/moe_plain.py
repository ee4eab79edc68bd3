"""The plain version of moe and of its derivatives, on flat operands. It is also their specification.

It sorts the entries by expert, gathers a row for each, and calls ragged_dot. So its memory follows tokens times k.
Rows go back to their tokens by another gather, never by a scatter, and sums have the same order on every run.
"""

import dataclasses
from typing import Any, Self

from jax_kernels.operations import ragged_dot
from jax_kernels.operations.matmul import wide
from jax_kernels.operations.moe_layout import Options, halves
from jax_kernels.operations.operation import Results, product_rule, total
from jax_kernels.operations.rows import take_rows
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Tensor


@dataclasses.dataclass(frozen=True)
class _Sorted:
    """The entries in the order of their experts. Those whose experts do not exist come last, and hold zeros."""

    xp: Backend
    options: Options
    dtype: str  # of the products' operands
    shape: tuple[Any, ...]  # tokens, k
    entries: Tensor  # of each row, [rows, 1]
    rows: Tensor  # of each entry
    exists: Tensor  # for each row
    sizes: Tensor

    @classmethod
    def of(cls, xp: Backend, x: Any, options: Options) -> Self:
        experts, groups = x.experts.reshape(-1), x.w_out.shape[0]
        keys = xp.cast(xp.where((experts >= 0) & (experts < groups), experts, groups), "int32")
        sizes, entries = xp.scatter(keys * 0 + 1, xp.cast(keys, "int64"), 0, groups + 1)[:-1], xp.argsort(keys)
        dtype = dtypes.common(dtypes.of(x.x), dtypes.common(dtypes.of(x.w_in), dtypes.of(x.w_out)))
        rows, exists = xp.argsort(entries)[:, None], xp.take(keys, entries, 0)[:, None] < groups
        return cls(xp, options, dtype, tuple(x.experts.shape), entries[:, None], rows, exists, sizes)

    def of_tokens(self, x: Tensor) -> Tensor:
        return None if x is None else take_rows(self.xp, x, self.entries[:, 0] // self.shape[1])

    def of_entries(self, x: Tensor) -> Tensor:
        """In float32 at least."""
        return None if x is None else wide(self.xp, self.xp.where(self.exists, self.xp.take(x, self.entries, 0), 0))

    def by_entry(self, x: Tensor) -> Tensor:
        return self.xp.take(x, self.rows, 0)

    def summed(self, terms: Tensor, weights: Tensor = None) -> Tensor:
        """Over each token's entries."""
        terms = wide(self.xp, self.by_entry(terms)).reshape(*self.shape, terms.shape[-1])
        if weights is not None:
            terms = terms * self.xp.where(self.by_entry(self.exists).reshape(self.shape), weights, 0)[..., None]
        return terms.sum(1)

    def multiply(self, lhs: Tensor, rhs: Tensor, transposed: bool = False, *, rounds: bool = True) -> Tensor:
        """By each expert's matrix, or where `rhs` has rows, each expert's `lhs.T @ rhs`."""
        operands = ragged_dot.Operands(self.xp.cast(lhs, self.dtype), self.xp.cast(rhs, self.dtype), self.sizes)
        dtype = self.dtype if rounds else dtypes.common(self.dtype, "float32")
        options = ragged_dot.Options(dtype, transposed, self.options.precision)
        return self.xp.call(ragged_dot.RAGGED_DOT, operands, options)[0]

    def first(self, rows: Tensor, w: Tensor) -> Tensor:
        return self.multiply(rows, w, self.options.transpose_in, rounds=False)

    def second(self, rows: Tensor, w: Tensor) -> Tensor:
        return self.multiply(rows, w, self.options.transpose_out)


def forward(xp: Backend, x: Any, options: Options, saves: bool = False) -> Results:
    order = _Sorted.of(xp, x, options)
    rows = order.of_tokens(x.x)
    gate, up = halves(order.first(rows, x.w_in)) if x.up is None else (order.first(rows, w) for w in (x.w_in, x.up))
    out = order.summed(order.second(xp.activate(options.activation, gate) * up, x.w_out), x.weights)
    return [out, *(order.by_entry(xp.cast(each, dtypes.of(x.x))) for each in (gate, up) if saves)]


def tangent(xp: Backend, x: Any, options: Options) -> Results:
    order, activation = _Sorted.of(xp, x, options), options.activation
    rows, rows_dot, gate, up = *map(order.of_tokens, (x.x, x.x_dot)), *map(order.of_entries, (x.gate_value, x.up_value))
    gate_dot = product_rule(order.first, (rows, x.w_in), (rows_dot, x.w_in_dot))
    if x.up is not None:
        up_dot = product_rule(order.first, (rows, x.up), (rows_dot, x.up_dot))
    else:
        gate_dot, up_dot = (None, None) if gate_dot is None else halves(gate_dot)
    value = xp.activate(activation, gate)
    through_gate = None if gate_dot is None else xp.times_slope(activation, gate, gate_dot * up)
    activated_dot = total([through_gate, None if up_dot is None else value * up_dot])
    terms_dot = product_rule(order.second, (value * up, x.w_out), (activated_dot, x.w_out_dot))
    terms = None if x.weights_dot is None else order.second(value * up, x.w_out)
    return [product_rule(order.summed, (terms, x.weights), (terms_dot, x.weights_dot))]


def gradients(xp: Backend, x: Any, options: Options) -> dict[str, Tensor]:
    order, wanted, found = _Sorted.of(xp, x, options), options.wanted.split(), {}
    gate, up, weights = map(order.of_entries, (x.gate_value, x.up_value, x.weights.reshape(-1, 1)))
    cotangent, value = order.of_tokens(x.cotangent), xp.activate(options.activation, gate)
    unweighted = order.multiply(cotangent, x.w_out, not options.transpose_out, rounds=False)
    of_gate = total([xp.times_slope(options.activation, gate, unweighted * weights * up), order.of_entries(x.of_gate)])
    of_up = total([unweighted * weights * value, order.of_entries(x.of_up)])
    of_pre = {"w_in": xp.concatenate([of_gate, of_up], -1)} if x.up is None else {"w_in": of_gate, "up": of_up}

    def outer(lhs: Tensor, rhs: Tensor, flips: bool) -> Tensor:
        return order.multiply(rhs, lhs) if flips else order.multiply(lhs, rhs)

    if "weights" in wanted:
        found["weights"] = order.by_entry((unweighted * value * up).sum(-1)[:, None])
    if "w_out" in wanted:
        found["w_out"] = outer(value * up * weights, cotangent, options.flips_out)
    found |= {name: outer(order.of_tokens(x.x), g, options.flips_in) for name, g in of_pre.items() if name in wanted}
    if "x" in wanted:
        terms = (order.multiply(g, getattr(x, name), not options.transpose_in) for name, g in of_pre.items())
        found["x"] = total(map(order.summed, terms))
    return found
