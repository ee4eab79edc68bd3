"""Derives from an operation its variant for quantised operands.

A variant's operands are the operation's, with values where a Quantized stands, and then their scales and zero points.
Its last option has their formats. So a front end binds it as it does any operation. Its checks, axes, sharding and
derivatives are the operation's own, which see each Quantized as a View, through a backend that knows views.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from jax_kernels.operations import quantized
from jax_kernels.operations.operation import Axes, Operands, Operation, Options, Plan, Results, present
from jax_kernels.operations.quantized import Format, QuantizedBase, Stored
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shape, Tensor, is_one

_PARTS = ("scales", "zero_points")

VARIANTS: dict[str, "Variant"] = {}  # by the operation's name


def lost_gradient(name: str, remedy: str) -> TypeError:
    """The error for quantised activations that a gradient would have to pass through."""
    return TypeError(
        f"{name} is a Quantized, and no gradient passes through it to the array that was quantised. To train through "
        f"this product, pass that array as it is. If it needs no gradient, {remedy}"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class View(Stored):
    """It passes for an array of the activations' dtype. Only its batch axes can be reshaped."""

    dtype: str

    def reshape(self, *shape: Extent) -> "View":
        return self.mapped(lambda x: x.reshape(*shape[:-2], *x.shape[-2:]))


@dataclasses.dataclass(frozen=True)
class _Viewing:
    """A backend whose steps take views too. Those that pick rows give them as float32."""

    xp: Backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.xp, name)

    def call(self, operation: Operation, operands: Operands, options: Options) -> Results:
        if not any(isinstance(x, Stored) for x in operands):
            return self.xp.call(operation, operands, options)
        variant = VARIANTS[operation.name]
        leaves, formats = variant.flattened(operands)
        return self.xp.call(variant, variant.operands(*leaves), variant.options(*options, formats))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if isinstance(x, Stored) else self.xp.cast(x, dtype)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if not isinstance(x, Stored):
            return self.xp.broadcast(x, shape)
        return x.mapped(lambda leaf: self.xp.broadcast(leaf, (*shape[:-2], *leaf.shape[-2:])))

    def is_transposed(self, x: Tensor) -> bool:
        return not isinstance(x, Stored) and self.xp.is_transposed(x)

    def _each(self, x: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
        return x.mapped(step) if isinstance(x, Stored) else step(x)

    def moveaxis(self, x: Tensor, source: Sequence[int], destination: Sequence[int]) -> Tensor:
        return self._each(x, lambda leaf: self.xp.moveaxis(leaf, source, destination))

    def _rows(self, x: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        if not isinstance(x, Stored):
            return pick(x)
        x = quantized.by_rows(self.xp, x)
        x = self.broadcast(dataclasses.replace(x, values=self.xp.bitcast(x.values, "uint8")), x.shape).mapped(pick)
        values = x.values if x.format.has_nibbles else self.xp.bitcast(x.values, x.format.dtype)
        return quantized.dequantize(self.xp, dataclasses.replace(x, values=values))

    def take(self, x: Tensor, positions: Tensor, axis: int) -> Tensor:
        return self._rows(x, lambda leaf: self.xp.take(leaf, positions, axis))

    def window(self, x: Tensor, blocks: Mapping[int, tuple[Tensor, Extent]]) -> Tensor:
        return self._rows(x, lambda leaf: self.xp.window(leaf, blocks))


def viewing(xp: Backend) -> Backend:
    return cast(Backend, _Viewing(xp))


def _owner(name: str) -> str:
    return name.removesuffix("_scales").removesuffix("_zero_points")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Variant(Operation):
    base: Operation
    quantizable: tuple[str, ...]

    def flattened(self, arrays: Sequence[Any]) -> tuple[list[Any], str]:
        """The variant's arrays and its formats, from the first of the operation's arrays."""
        fields = self.base.operands._fields
        leaves, formats = [*arrays, *[None] * (len(fields) - len(arrays))], []
        for position in map(fields.index, self.quantizable):
            if isinstance(x := leaves[position], QuantizedBase):
                leaves[position] = x.values
                leaves += [x.scales, x.zero_points]
                formats.append(x.format.text)
            else:
                leaves += [None, None]
                formats.append("")
        return leaves, ";".join(formats)

    def check_given(self, arrays: Sequence[object]) -> None:
        """Makes the check of a public function's Quantized arguments that their leaves and formats do not allow."""
        for name, x in zip(self.arguments, arrays, strict=False):
            if isinstance(x, QuantizedBase):
                quantized.check_uncut(x, name)

    @property
    def takes_quantized_activations(self) -> bool:
        return self.operands._fields[0] in self.quantizable

    def viewed(self, operands: Operands, formats: str) -> Operands:
        first = dtypes.of(operands[0])
        dtype = first if dtypes.is_float(first) and not dtypes.is_fp8(first) else "bfloat16"
        if formats.split(";")[0] and self.takes_quantized_activations and dtypes.of(operands[1]) == "float16":
            dtype = "float16"  # A gradient's product may have the weights first.
        named = {name: getattr(operands, name) for name in self.base.operands._fields}
        for name, text in zip(self.quantizable, formats.split(";"), strict=True):
            if text:
                scales, zero_points = (getattr(operands, f"{name}_{part}") for part in _PARTS)
                named[name] = View(named[name], scales, zero_points, Format.parse(text), dtype)
        return self.base.operands(**named)

    def opened(self, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """The call as the operation sees it."""
        return self.viewed(operands, options.formats), self.base.options(*options[:-1])

    def lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One of the operation's functions of a backend, operands and options, as the variant's."""
        return lambda xp, operands, options, *others: function(viewing(xp), *self.opened(operands, options), *others)

    def _parsed(self, operands: Operands, options: Options) -> tuple[dict[str, list[str]], list[list[str]]]:
        own, results = self.base._parsed(*self.opened(operands, options))
        return {name: own[_owner(name)] for name in self.operands._fields}, results

    def labels(self, operands: Operands, options: Options) -> Axes:
        found = self.base.labels(*self.opened(operands, options))
        return found._replace(operands={name: found.operands[_owner(name)] for name in present(operands)})

    def units(self, operands: Operands, options: Options) -> dict[str, int]:
        """No block may be cut, and no run of 4-bit values."""
        labels = self.labels(operands, options).operands
        found: dict[str, int] = {}
        for name, x in present(self.viewed(operands, options.formats)).items():
            if isinstance(x, View):
                stored = 1, quantized.PACKED if x.format.has_nibbles else 1
                for label, size, count, unit in zip(
                    labels[name][-2:], x.block, x.scales.shape[-2:], stored, strict=True
                ):
                    found[label] = math.lcm(found.get(label, 1), unit, 1 if is_one(count) else size or 1)
        return found


def _extended(kind: Any, names: Sequence[str], default: object) -> Any:
    defaults = [*kind._field_defaults.values(), *[default] * len(names)]
    return collections.namedtuple(kind.__name__, [*kind._fields, *names], defaults=defaults)


def derive(
    base: Operation,
    quantizable: tuple[str, ...],
    *,
    check: Callable[[Operands, Options, Mapping[str, str]], None] = lambda operands, options, names: None,
    plan: Callable[[Operands, Options, int], Plan | str] | None = None,
    simplify: Callable[[Backend, Operands], Operands] = lambda xp, operands: operands,
    unfused: Callable[[Backend, Operands, Options], Results] | None = None,
    has_kernels: bool = True,
) -> Variant:
    """The functions take views.

    Args:
      quantizable: the operands that may be quantised.
      check: what is wrong only where they are. It is also given each operand's name in the public function.
      simplify: brings a checked call's operands to the form that the plan takes.
      has_kernels: False where `unfused` always serves.
    """
    variant: Variant
    added = [f"{name}_{part}" for name in quantizable for part in _PARTS]
    arguments = (*base.arguments, *base.operands._fields[len(base.arguments) :])
    names = dict(zip(base.operands._fields, arguments, strict=True))

    def own_check(xp: Backend, operands: Operands, formats: str, *keywords: object) -> Options:
        views = variant.viewed(operands, formats)
        for name, x in present(views).items():
            if isinstance(x, View):
                quantized.check_fit(x, names[name])
        options = base.check(viewing(xp), views, *keywords)
        check(views, options, names)
        return variant.options(*options, formats)

    def arrange(xp: Backend, operation: Operation, operands: Operands, options: Options) -> Results:
        views, own = variant.opened(operands, options)
        return base.arrange(viewing(xp), base, simplify(xp, views), own)

    def own_plan(types: Operands, options: Options, devices: int) -> Plan | str:
        if not has_kernels:
            return f"no kernel of {base.name} takes a Quantized"
        if isinstance(found := (plan or base.plan)(*variant.opened(types, options), devices), str):
            return found
        return found._replace(
            run=lambda xp, operands: found.run(viewing(xp), variant.viewed(operands, options.formats))
        )

    def merge(xp: Backend, shard: Any, part: Operands, options: Options) -> Results:
        assert base.merge
        return base.merge(viewing(xp), shard, *variant.opened(part, options))

    def separable(operands: Operands, options: Options) -> str:
        units, labels = variant.units(operands, options), base.separable(*variant.opened(operands, options)).split()
        return " ".join(label for label in labels if units.get(label, 1) == 1)

    def tangent(xp: Backend, operands: Operands, options: Options, dots: Operands) -> tuple[Results, Results]:
        assert base.tangent
        return base.tangent(viewing(xp), *variant.opened(operands, options), base.operands(*dots[: len(names)]))

    def backward(xp: Backend, operands: Operands, options: Options, pullback: Any) -> Any:
        assert base.backward
        return base.backward(viewing(xp), *variant.opened(operands, options), pullback)

    def own_unfused(xp: Backend, operands: Operands, options: Options) -> Results:
        assert unfused
        return unfused(viewing(xp), *variant.opened(variant.aligned(xp, operands, options), options))

    own: dict[str, Any] = {
        "name": f"quantized_{base.name}",
        "operands": _extended(base.operands, added, None),
        "options": _extended(base.options, ["formats"], ""),
        "arguments": (*arguments, *(f"the {part} of {names[name]}" for name in quantizable for part in _PARTS)),
        "transposes": {},  # The leaves of a Quantized are never transposed.
        "check": own_check,
        "recheck": lambda xp, operands, options: base.recheck(xp, *variant.opened(operands, options)),
        "arrange": arrange,
        "dtypes": lambda operands, options: base.dtypes(*variant.opened(operands, options)),
        "plan": own_plan,
        "merge": merge,
        "outruns_plain": lambda operands: has_kernels,
        "needs_parts": not has_kernels and bool(base.merge),
        "separable": separable,
        "unfused": own_unfused if unfused else None,
        "tangent": tangent if base.tangent else None,
        "backward": backward if base.backward else None,
        "saves": (*base.saves, *added),
    }
    variant = VARIANTS[base.name] = Variant(**vars(base) | own, base=base, quantizable=quantizable)
    return variant
