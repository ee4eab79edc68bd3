"""dot_general: a product over any axes, which are named as in an einsum.

The GEMM serves it where a reshape makes each operand a batch of matrices, so that nothing is copied.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax_kernels.operations import matmul
from jax_kernels.operations.matmul import MATMUL
from jax_kernels.operations.operation import (
    Gradients,
    Operation,
    Plan,
    Pullback,
    Results,
    Type,
    product_rule,
    within_float16,
)
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shard, Tensor, is_one

Names = tuple[int, ...]  # one for each axis of an array


class Operands(NamedTuple):
    lhs: Tensor
    rhs: Tensor


class Options(NamedTuple):
    """Each name occurs in two or all three of the arrays."""

    lhs: Names
    rhs: Names
    out: Names
    out_dtype: str
    precision: Any = None  # JAX's
    may_copy: bool = False  # whether a kernel is wanted even at that cost

    @property
    def names(self) -> tuple[Names, Names, Names]:
        return self.lhs, self.rhs, self.out


def batch_of(options: Options) -> Names:
    return tuple(name for name in options.out if name in options.lhs and name in options.rhs)


def _labels(names: Iterable[int]) -> str:
    return " ".join(f"i{name}" for name in names)


def spelled_out(x: Operands, options: Options) -> tuple[list[tuple[Extent, ...]], Options]:
    """The shapes of the three arrays, and their names, once the axes that vmap has added are named or dropped."""
    rank, first = len(x.lhs.shape) - len(options.lhs), max((*options.lhs, *options.rhs), default=0) + 1
    added = [[axis for axis in range(rank) if not is_one(each.shape[axis])] for each in x]
    added.append(sorted({*added[0], *added[1]}))
    lhs, rhs, out = ((*(first + axis for axis in axes), *own) for axes, own in zip(added, options.names, strict=True))
    shapes = [(*(each.shape[axis] for axis in axes), *each.shape[rank:]) for each, axes in zip(x, added, strict=False)]
    sizes = dict(zip((*lhs, *rhs), (*shapes[0], *shapes[1]), strict=True))
    return [*shapes, tuple(sizes[name] for name in out)], options._replace(lhs=lhs, rhs=rhs, out=out)


class _Matrices(NamedTuple):
    """An array as a batch of matrices."""

    order: list[int]  # of its axes; any but their own is a copy
    shape: tuple[Extent, ...]
    is_transposed: bool

    @classmethod
    def of(cls, names: Names, shape: Sequence[Extent], batch: Names, rows: Names, columns: Names) -> "_Matrices":
        is_transposed = names != (*batch, *rows, *columns) and names == (*batch, *columns, *rows)
        groups = (batch, columns, rows) if is_transposed else (batch, rows, columns)
        sizes = tuple(math.prod(shape[names.index(name)] for name in group) for group in groups)
        return cls([names.index(name) for group in groups for name in group], sizes, is_transposed)

    @property
    def is_copied(self) -> bool:
        return self.order != sorted(self.order)


def _plan(types: Operands, options: Options, devices: int) -> Plan | str:
    shapes, own = spelled_out(types, options)
    batch = batch_of(own)
    free = [name for name in own.out if name not in batch]
    # The operand whose axes come first in the result has the rows.
    a, b = (1, 0) if free and free[0] in own.rhs else (0, 1)
    m, n = (tuple(name for name in free if name in own.names[i]) for i in (a, b))
    k = tuple(name for name in own.names[a] if name not in own.out)
    forms = [
        _Matrices.of(own.names[i], shapes[i], batch, *sides) for i, sides in ((a, (m, k)), (b, (k, n)), (2, (m, n)))
    ]
    product = matmul.Options(options.out_dtype, forms[0].is_transposed, forms[1].is_transposed)
    pair = [Type(form.shape, types[i].dtype) for i, form in zip((a, b), forms, strict=False)]
    inner, names = MATMUL.plan(matmul.Operands(*pair), product, devices), (*Operands._fields, "the result")
    assert isinstance(inner, Plan)
    copies = [f"{names[i]} (transposed)" for i, form in zip((a, b, 2), forms, strict=True) if form.is_copied]
    copies += [names[a if copy[0] == "a" else b] + copy[1:] for copy in inner.copies]
    if copies and not options.may_copy:
        return f"the kernel would need a copy of {' and '.join(copies)}"

    def run(xp: Backend, x: Operands) -> Results:
        def matrices(i: int, form: _Matrices) -> Tensor:
            return xp.moveaxis(x[i].reshape(shapes[i]), form.order, range(len(form.order))).reshape(form.shape)

        (out,), order = inner.run(xp, matmul.Operands(matrices(a, forms[0]), matrices(b, forms[1]))), forms[2].order
        out = xp.moveaxis(out.reshape([shapes[2][axis] for axis in order]), range(len(order)), order)
        return [out.reshape(DOT_GENERAL.results(x, options)[0].shape)]

    return Plan(inner.tunable, inner.call, run, copies)


def _merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
    return DOT_GENERAL.added_up(shard, part, options, xp.call(DOT_GENERAL, part, options))


def _tangent(xp: Backend, x: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
    def multiply(lhs: Tensor, rhs: Tensor) -> Tensor:
        return xp.call(DOT_GENERAL, Operands(lhs, rhs), options)[0]

    return [multiply(*x)], [product_rule(multiply, x, dots)]


def _backward(xp: Backend, x: Operands, options: Options, pullback: Pullback) -> Gradients:
    """As in matmul, the cotangent of 16-bit operands is rounded to their dtype, so that the kernels serve it too."""
    (shapes, own), narrow = spelled_out(x, options), dtypes.common(dtypes.of(x.lhs), dtypes.of(x.rhs))
    g, factor, found = pullback.cotangents[0].reshape(shapes[2]), None, {}
    if narrow == "float16" and dtypes.of(g) != narrow:
        g, factor = within_float16(xp, matmul.wide(xp, g), range(len(g.shape)))
    for name in pullback.wanted:
        i, dtype = Operands._fields.index(name), dtypes.of(getattr(x, name))
        dtype = "float32" if factor is not None or dtypes.is_fp8(dtype) else dtype
        dtype = narrow if dtypes.is_complex(narrow) else dtype
        pair = Operands(xp.cast(g, narrow) if narrow == "bfloat16" else g, x[1 - i].reshape(shapes[1 - i]))
        (gradient,) = xp.call(
            DOT_GENERAL, pair, own._replace(lhs=own.out, rhs=own.names[1 - i], out=own.names[i], out_dtype=dtype)
        )
        found[name] = (gradient if factor is None else gradient * factor.reshape(())).reshape(x[i].shape)
    return found


DOT_GENERAL: Operation = Operation(
    name="dot_general",
    operands=Operands,
    options=Options,
    check=lambda xp, x, options: options,
    axes=lambda x, own: f"lhs: {_labels(own.lhs)}, rhs: {_labels(own.rhs)} -> {_labels(own.out)}",
    dtypes=lambda x, options: [options.out_dtype],
    plan=_plan,
    split=lambda own: f"... {_labels(dict.fromkeys((*own.out, *own.lhs)))}",
    merge=_merge,
    outruns_plain=lambda x: False,
    work=lambda x, sizes: math.prod(size for label, size in sizes.items() if label[0] == "i"),
    tangent=_tangent,
    backward=_backward,
    saves=Operands._fields,
)
