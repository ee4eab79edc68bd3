"""Derives from an operation and its rules their variant for quantised operands.

A variant's operands are the operation's, with values where a Quantized stands, and then their other leaves.
Its last option has their formats. So a front end binds it as it does any operation. Its checks, axes, sharding and
derivatives are the operation's own, which see each Quantized as a view, through a backend that knows views.

The leaves of version 2 get no further than a public call's `arrange`, but for NVFP4's global scale, which the kernels
read. Any other is multiplied into the scales, and an order is applied to the activations.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from jax_kernels.kernels.quantized.planning.quantize import BLOCK_LENGTH
from jax_kernels.operations.core.arrays import insert_batch_axes
from jax_kernels.operations.core.backend import Backend, Shard
from jax_kernels.operations.core.operation import (
    Axes,
    Names,
    Operands,
    Operation,
    Options,
    Results,
    Signature,
    Step,
    extended,
    present,
)
from jax_kernels.operations.core.rules import Plan, Planner, Rules
from jax_kernels.operations.quantized import array
from jax_kernels.operations.quantized.array import Format, QuantizedBase, QuantizedLeaves
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Extent, Shape, Tensor, is_one

Formats = tuple[Format | None, ...]  # one for each operand that may be quantised, which is None if it is not
_PARTS = array.LEAVES[1:]

QUANTIZED_OPERATIONS: dict[str, "QuantizedOperation"] = {}  # by the name of the operation that each is derived from


def lost_gradient(name: str, remedy: str) -> TypeError:
    """The error for quantised activations that a gradient would have to pass through."""
    return TypeError(
        f"{name} is a Quantized, and no gradient passes through it to the array that was quantised. To train through "
        f"this product, pass that array as it is. If it needs no gradient, {remedy}"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedView(QuantizedLeaves):
    """A quantised array that passes for an array of the activations' dtype. Only its batch axes can be reshaped."""

    dtype: str

    def reshape(self, *shape: Extent) -> "QuantizedView":
        return self.mapped(lambda x: x.reshape(*shape[:-2], *x.shape[-2:]))

    def __getitem__(self, batch_index: tuple[slice | None, ...]) -> "QuantizedView":
        return self.mapped(lambda x: x[batch_index])


@dataclasses.dataclass(frozen=True)
class _ViewBackend:
    """A backend whose steps take views too. Those that pick rows give them as float32."""

    xp: Backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.xp, name)

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        if not any(isinstance(x, QuantizedLeaves) for x in operands):
            return self.xp.call(operation, operands, options)
        quantized = QUANTIZED_OPERATIONS[operation.name]
        if any(isinstance(x, QuantizedLeaves) and x.order is not None for x in operands):
            return quantized.with_order(cast(Backend, self), operation, operands, options)
        leaves, formats = quantized.flattened(operands)
        return self.xp.call(quantized, quantized.operands(*leaves), quantized.options(*options, formats))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if isinstance(x, QuantizedLeaves) else self.xp.cast(x, dtype)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if not isinstance(x, QuantizedLeaves):
            return self.xp.broadcast(x, shape)
        return x.mapped(lambda leaf: self.xp.broadcast(leaf, (*shape[:-2], *leaf.shape[-2:])))

    def is_transposed(self, x: Tensor) -> bool:
        return not isinstance(x, QuantizedLeaves) and self.xp.is_transposed(x)

    def moveaxis(self, x: Tensor, source: Sequence[int], destination: Sequence[int]) -> Tensor:
        move = functools.partial(self.xp.moveaxis, source=source, destination=destination)
        return x.mapped(move) if isinstance(x, QuantizedLeaves) else move(x)

    def _picked_rows(self, x: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        if not isinstance(x, QuantizedLeaves):
            return pick(x)
        x = array.with_single_row_blocks(self.xp, array.without_global_scale(self.xp, x))
        x = self.broadcast(dataclasses.replace(x, values=self.xp.bitcast(x.values, "uint8")), x.shape).mapped(pick)
        values = x.values if x.format.has_nibbles else self.xp.bitcast(x.values, x.format.dtype)
        return array.dequantize(self.xp, dataclasses.replace(x, values=values))

    def take(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        return self._picked_rows(x, lambda leaf: self.xp.take(leaf, positions, axis))

    def window(self, x: Tensor, blocks: Mapping[int, tuple[Tensor, Extent]]) -> Tensor:
        return self._picked_rows(x, lambda leaf: self.xp.window(leaf, blocks))


def _with_views(xp: Backend) -> Backend:
    return cast(Backend, _ViewBackend(xp))


def _all_leaves(x: QuantizedBase) -> Sequence[Tensor]:
    return x.values, x.scales, x.zero_points, x.global_scale, x.order


def _as_kernels_take(xp: Backend, x: Tensor) -> Tensor:
    """Multiplies a view's global scale into its scales, unless it is NVFP4, whose global scale the kernels read."""
    if not isinstance(x, QuantizedView):
        return x
    is_nvfp4 = x.format.has_nibbles and dtypes.of(x.scales) == "float8_e4m3fn" and x.order is None
    return x if is_nvfp4 else array.without_global_scale(xp, x)


def _owner(name: str) -> str:
    """The operand that a leaf belongs to."""
    return next((name.removesuffix(f"_{part}") for part in _PARTS if name.endswith(f"_{part}")), name)


# It calls an operation on operands of which some have an order.
WithOrder = Callable[[Backend, Operation, Operands, Options], Results]


def reorder_first_operand(xp: Backend, operation: Operation, x: Operands, options: Options) -> Results:
    """Gives the last axis of the first operand the order of the second, whose batch axes broadcast with its own."""
    rank = max(len(x[0].shape), len(x[1].shape))
    first, order = (insert_batch_axes(each, 0, rank - len(each.shape)) for each in (x[0], x[1].order))
    first = xp.take(first, xp.cast(order, "int64"), -1)
    return xp.call(operation, x._replace(**{x._fields[0]: first, x._fields[1]: array.without_order(x[1])}), options)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedOperation(Operation):
    base: Operation  # the operation that it is derived from
    quantizable: Names  # the operands that may be quantised
    positions: tuple[int, ...]  # the position of each of those among the operands
    with_order: WithOrder

    def flattened(
        self, arrays: Sequence[Any], all_leaves: Callable[[Any], Sequence[Tensor]] = _all_leaves
    ) -> tuple[list[Any], Formats]:
        """Gives this operation's arrays and formats, from the first of the base operation's arrays."""
        leaves = [*arrays, *[None] * (len(self.base.operands._fields) - len(arrays))]
        formats: list[Format | None] = []
        for position in self.positions:
            if isinstance(x := leaves[position], QuantizedBase):
                leaves[position], *others = all_leaves(x)
                leaves += others
                formats.append(x.format)
            else:
                leaves += [None] * len(_PARTS)
                formats.append(None)
        return leaves, tuple(formats)

    @property
    def takes_quantized_activations(self) -> bool:
        return self.operands._fields[0] in self.quantizable

    def views(self, operands: Operands, formats: Formats) -> Operands:
        """The base operation's operands, with a view for each quantised one."""
        first = dtypes.of(operands[0])
        dtype = first if dtypes.is_float(first) and not dtypes.is_fp8(first) else "bfloat16"
        if formats[0] and self.takes_quantized_activations and dtypes.of(operands[1]) == "float16":
            dtype = "float16"  # A gradient's product may have the weights first.
        named = {name: getattr(operands, name) for name in self.base.operands._fields}
        for name, format_ in zip(self.quantizable, formats, strict=True):
            if format_:
                parts = {part: getattr(operands, f"{name}_{part}") for part in _PARTS}
                named[name] = QuantizedView(named[name], format=format_, dtype=dtype, **parts)
        return self.base.operands(**named)

    def base_call(self, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """The operands and options of a call, as the base operation sees them."""
        return self.views(operands, options.formats), self.base.options(*options[:-1])

    def adapted(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Turns a function of a backend and the base operation's operands and options into one of this one's."""
        return lambda xp, operands, options, *others: plain(
            _with_views(xp), *self.base_call(operands, options), *others
        )

    def signature(self, operands: Operands, options: Options) -> Signature:
        labels, results = self.base.signature(*self.base_call(operands, options))
        return Signature({name: labels[_owner(name)] for name in present(operands)}, results)

    def labels(self, operands: Operands, options: Options) -> Axes:
        found = self.base.labels(*self.base_call(operands, options))
        return found._replace(operands={name: found.operands[_owner(name)] for name in present(operands)})

    def units(self, operands: Operands, options: Options) -> dict[str, int]:
        """No block may be cut, and no run of 4-bit values. Nor may a block that the activations are rounded in."""
        labels = self.labels(operands, options).operands
        found: dict[str, int] = {}
        for name, x in present(self.views(operands, options.formats)).items():
            if not isinstance(x, QuantizedView):
                continue
            if getattr(options, "compute_dtype", None):
                k_unit = BLOCK_LENGTH
            else:
                k_unit = array.NIBBLES_PER_PACK if x.format.has_nibbles else 1
            last_axes = zip(labels[name][-2:], x.block, x.scales.shape[-2:], (1, k_unit), strict=True)
            for label, block_size, blocks, unit in last_axes:
                found[label] = math.lcm(found.get(label, 1), unit, 1 if is_one(blocks) else block_size or 1)
        return found


# It checks what can be wrong only where operands are quantised, and is given each one's name in the public function.
Check = Callable[[Operands, Options, Mapping[str, str]], None]
# It brings a checked call's operands to the form that the plan takes.
Simplify = Callable[[Backend, Operands, Options], Operands]


def _quantized_operation(
    base: Operation, quantizable: Names, check: Check, simplify: Simplify, with_order: WithOrder
) -> QuantizedOperation:
    arguments = (*base.arguments, *base.operands._fields[len(base.arguments) :])
    names = dict(zip(base.operands._fields, arguments, strict=True))
    leaves = {f"{name}_{part}": f"the {part} of {names[name]}" for name in quantizable for part in _PARTS}

    def check_all(xp: Backend, operands: Operands, formats: Formats, *keywords: object) -> Options:
        views = operation.views(operands, formats)
        for name, x in present(views).items():
            if isinstance(x, QuantizedView):
                array.check_uncut(x, names[name])
                array.check_fit(x, names[name])
        options = base.check(_with_views(xp), views, *keywords)
        check(views, options, names)
        return operation.options(*options, formats)

    def arrange(xp: Backend, _: Operation, operands: Operands, options: Options) -> Results:
        views, base_options = operation.base_call(operands, options)
        views = views._make([_as_kernels_take(xp, x) for x in views])
        return base.arrange(_with_views(xp), base, simplify(xp, views, base_options), base_options)

    def separable(operands: Operands, options: Options) -> str:
        units, labels = operation.units(operands, options), base.separable(*operation.base_call(operands, options))
        return " ".join(label for label in labels.split() if units.get(label, 1) == 1)

    changes: dict[str, Any] = {
        "name": f"quantized_{base.name}",
        "part_of": base.public_name,
        "operands": extended(base.operands, "QuantizedOperands", dict.fromkeys(leaves, (Tensor, None))),
        "options": extended(base.options, "QuantizedOptions", {"formats": (Formats, ())}),
        "dtypes": lambda operands, options: base.dtypes(*operation.base_call(operands, options)),
        "transposes": {},  # The leaves of a Quantized are never transposed.
        "arguments": (*arguments, *leaves.values()),
        "check": check_all,
        "recheck": lambda xp, operands, options: base.recheck(xp, *operation.base_call(operands, options)),
        "arrange": arrange,
        "separable": separable,
        "with_order": with_order,
        "positions": tuple(map(base.operands._fields.index, quantizable)),
    }
    operation: QuantizedOperation = QuantizedOperation(**vars(base) | changes, base=base, quantizable=quantizable)
    QUANTIZED_OPERATIONS[base.name] = operation
    return operation


def quantized_rules(
    base: Rules,
    quantizable: Names,
    *,
    plan: Planner | None,
    check: Check = lambda operands, options, names: None,
    simplify: Simplify = lambda xp, operands, options: operands,
    with_order: WithOrder = reorder_first_operand,
    plain: Step | None = None,
    is_composite: bool | None = None,
) -> Rules:
    """Derives the rules of an operation's quantised variant. All the functions take views.

    Args:
      quantizable: the operands that may be quantised.
      plan: the variant's, or None if it has no kernels.
      plain: the variant's, if that is not the base operation's. The same holds for `is_composite`.
    """
    operation = _quantized_operation(base.operation, quantizable, check, simplify, with_order)

    def plan_views(types: Operands, options: Options, devices: int) -> Plan | str:
        assert plan
        if isinstance(found := plan(*operation.base_call(types, options), devices), str):
            return found
        return found._replace(run=lambda xp, x: found.run(_with_views(xp), operation.views(x, options.formats)))

    def merge(xp: Backend, shard: Shard, part: Operands, options: Options) -> Results:
        assert base.merge
        return base.merge(_with_views(xp), shard, *operation.base_call(part, options))

    def jvp(xp: Backend, operands: Operands, options: Options, tangents: Operands) -> tuple[Results, Results]:
        assert base.jvp
        of_base = base.operation.operands(*tangents[: len(base.operation.operands._fields)])
        return operation.adapted(base.jvp)(xp, operands, options, of_base)

    plain, leaves = plain or base.plain, operation.operands._fields[len(base.operation.operands._fields) :]
    return Rules(
        operation=operation,
        plain=plain and operation.adapted(plain),
        is_composite=base.is_composite if is_composite is None else is_composite,
        plan=plan_views if plan else None,
        heeds_invariance=base.heeds_invariance,
        merge=merge if base.merge else None,
        runs_per_device=not plan and bool(base.merge),
        jvp=jvp if base.jvp else None,
        vjp=base.vjp and operation.adapted(base.vjp),
        saves=(*base.saves, *leaves) if base.saves else (),
        for_training=base.for_training and operation.adapted(base.for_training),
    )
