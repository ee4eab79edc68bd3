"""dot_general as matmul's launch, where a reshape makes each operand a batch of matrices, so that nothing is copied."""

import math
from typing import NamedTuple

from jax_kernels.operations.core.backend import Backend
from jax_kernels.operations.core.operation import Results
from jax_kernels.operations.core.rules import OperandType, Plan
from jax_kernels.operations.dot_general.definition import DOT_GENERAL, AxisIds, Operands, Options, batch_of, spelled_out
from jax_kernels.operations.matmul import definition as matmul
from jax_kernels.operations.matmul import launches as matmul_launches
from jax_kernels.runtime.shapes import Extent, Shape, Tensor


class _Matrices(NamedTuple):
    """An array as a batch of matrices."""

    order: list[int]  # the order that its axes are put in; any but their own takes a copy
    shape: tuple[Extent, ...]
    is_transposed: bool

    @classmethod
    def of(cls, ids: AxisIds, shape: Shape, batch: AxisIds, rows: AxisIds, columns: AxisIds) -> "_Matrices":
        is_transposed = ids != (*batch, *rows, *columns) and ids == (*batch, *columns, *rows)
        groups = (batch, columns, rows) if is_transposed else (batch, rows, columns)
        sizes = tuple(math.prod(shape[ids.index(axis)] for axis in group) for group in groups)
        return cls([ids.index(axis) for group in groups for axis in group], sizes, is_transposed)

    @property
    def is_copied(self) -> bool:
        return self.order != sorted(self.order)


def plan(types: Operands, options: Options, devices: int) -> Plan | str:
    shapes, spelled = spelled_out(types, options)
    batch = batch_of(spelled)
    free = [axis for axis in spelled.out if axis not in batch]
    # The operand whose axes come first in the result has the rows.
    a, b = (1, 0) if free and free[0] in spelled.rhs else (0, 1)
    m, n = (tuple(axis for axis in free if axis in spelled.ids[i]) for i in (a, b))
    k = tuple(axis for axis in spelled.ids[a] if axis not in spelled.out)
    sides = (a, m, k), (b, k, n), (2, m, n)
    forms = [_Matrices.of(spelled.ids[i], shapes[i], batch, rows, columns) for i, rows, columns in sides]
    product = matmul.Options(options.out_dtype, forms[0].is_transposed, forms[1].is_transposed)
    pair = [OperandType(form.shape, types[i].dtype) for i, form in zip((a, b), forms, strict=False)]
    inner, names = matmul_launches.plan(matmul.Operands(*pair), product, devices), (*Operands._fields, "the result")
    copies = [f"{names[i]} (transposed)" for i, form in zip((a, b, 2), forms, strict=True) if form.is_copied]
    copies += [names[a if copy[0] == "a" else b] + copy[1:] for copy in inner.copies]
    if copies and not options.may_copy:
        return f"the kernel would need a copy of {' and '.join(copies)}"

    def run(xp: Backend, x: Operands) -> Results:
        def matrices(i: int, form: _Matrices) -> Tensor:
            return xp.moveaxis(x[i].reshape(shapes[i]), form.order, range(len(form.order))).reshape(form.shape)

        (out,), order = inner.run(xp, matmul.Operands(matrices(a, forms[0]), matrices(b, forms[1]))), forms[2].order
        out = xp.moveaxis(out.reshape([shapes[2][axis] for axis in order]), range(len(order)), order)
        return [out.reshape(DOT_GENERAL.result_types(x, options)[0].shape)]

    return Plan(run, copies)
