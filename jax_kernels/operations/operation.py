"""What defines an operation. docs/architecture.md shows how to add one."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax_kernels.runtime import dtypes
from jax_kernels.runtime.backend import Backend, Extent, Shape, Shard, Tensor, is_empty, is_one
from jax_kernels.runtime.tunable import Array, Call, Tunable

# Each operation has a named tuple for either. An operand that a call lacks is None.
Operands: TypeAlias = Any
Options: TypeAlias = Any
Results = Sequence[Tensor]
Gradients = Mapping[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Type(Array):
    """An operand as a plan sees it."""

    is_dense: bool = True  # whether it is contiguous and aligned


class Plan(NamedTuple):
    """How kernels would serve a call. They do so if the first of them, `tunable`, takes its `call`."""

    tunable: Tunable[Any]
    call: Call
    run: Callable[[Backend, Operands], Results]
    copies: Sequence[str] = ()  # each operand that is copied first, and why
    splits_rows: bool = False  # whether XLA may partition each launch along all but its last axis


class Source(NamedTuple):
    """The call that gave an array."""

    operation: "Operation"
    operands: Operands
    options: Options


class Pullback(NamedTuple):
    """What `backward` is asked."""

    wanted: Collection[str]  # the operands to give gradients for
    cotangents: Results  # In torch, that of a result which went unused is None.
    results: Results
    source: Source | None = None  # of the first cotangent, if that call has only been traced and can still be fused


class Axes(NamedTuple):
    """The label of every axis in a call. The batch axes are "...0", "...1" and so on."""

    operands: dict[str, list[str]]
    results: list[list[str]]
    sizes: dict[str, Extent]
    batch: list[str]


def present(operands: Operands) -> dict[str, Tensor]:
    return {name: x for name, x in zip(operands._fields, operands, strict=True) if x is not None}


def total(terms: Iterable[Tensor]) -> Tensor:
    """The sum of the terms, in which None stands for zero."""
    return functools.reduce(operator.add, kept) if (kept := [x for x in terms if x is not None]) else None


def product_rule(multiply: Callable[[Tensor, Tensor], Tensor], pair: Results, dots: Results) -> Tensor:
    return total(multiply(a, b) for a, b in ((dots[0], pair[1]), (pair[0], dots[1])) if a is not None and b is not None)


def _broadcast_axes(shape: Shape, result: Shape) -> tuple[int, ...]:
    padded = (1,) * (len(result) - len(shape)) + tuple(shape)
    return tuple(i for i, size in enumerate(padded) if is_one(size) and not is_one(result[i]))


def varying(arrays: Iterable[Tensor], rank: int) -> int:
    """How many of the first `rank` axes there are up to the last along which any of the arrays varies."""
    return max((axis + 1 for x in arrays for axis in range(rank) if not is_one(x.shape[axis])), default=0)


def without_ones(x: Tensor, kept: int, rank: int) -> Tensor:
    """Drops the batch axes from `kept` up to `rank`, along which `x` does not vary."""
    return x.reshape(*x.shape[:kept], *x.shape[rank:])


def with_ones(x: Tensor, kept: int, rank: int) -> Tensor:
    """The inverse."""
    return x[(*[slice(None)] * kept, *[None] * (rank - kept))]


def summed_labels(count: int) -> list[str]:
    """For batch axes that a gradient is summed over."""
    return [f"s{i}" for i in range(count)]


def row_labels(summed: int) -> str:
    """Those of the tokens or queries, with that many batch axes among them."""
    return " ".join([*summed_labels(summed), "m"])


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """The transpose of broadcasting from a shape."""
    x = x.sum(axes, keepdims=True) if (axes := _broadcast_axes(shape, x.shape)) else x
    return x if len(x.shape) == len(shape) else x.reshape(shape)


@functools.cache
def _parse(axes: str) -> tuple[dict[str, list[str]], list[list[str]]]:
    operands, results = (side.split(",") for side in axes.split("->"))
    return {name.strip(): x.split() for name, x in (entry.split(":") for entry in operands)}, [
        x.split() for x in results
    ]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """In the functions, `xp` is a Backend. But for `check` and `arrange`, they get operands that are `aligned`."""

    name: str
    operands: type[Any]  # the named tuple of its arrays
    options: type[Any]  # the named tuple of its other arguments, which are known when the call is traced
    arguments: tuple[str, ...] = ()  # what the public function calls the operands, if not by their fields' names
    # (xp, operands, *keywords) -> options. It raises every error that a caller can cause.
    check: Callable[..., Options]
    # Those checks again that concern sizes which torch.compile may learn only when the program runs.
    recheck: Callable[[Backend, Operands, Options], object] = lambda xp, operands, options: None
    # Calls the operation, with whatever reshaping brings the public function's arguments to the form of `axes`.
    arrange: Callable[[Backend, "Operation", Operands, Options], Results] = lambda xp, *call: xp.call(*call)
    # The labels of each array's last axes, as in "a: m k, b: k n -> m n". Any axes before those are batch axes,
    # which broadcast. A label that no operand has is 0 or an option's name. Shapes, vmap and sharding follow from it.
    axes: str | Callable[[Operands, Options], str]
    # For each option that swaps the last two axes of some operands, their names.
    transposes: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    counts: tuple[str, ...] = ()  # the operands that hold sizes, and are narrowed to int32
    indices: tuple[str, ...] = ()  # the operands that hold indices, of which any that is too large is out of range
    broadcasts: bool = True  # whether the functions below take batch axes of size 1, or need them expanded first
    dtypes: Callable[[Operands, Options], Sequence[str]]  # of the results
    # From the operands' types, a Plan or the reason why no kernel serves. The number is of the devices that XLA
    # partitions the call over, in ways that cannot be seen.
    plan: Callable[[Operands, Options, int], Plan | str]
    # The labels that may stay split over a mesh, with "..." for the batch axes. Of several that want one mesh axis,
    # the first gets it. All other axes are gathered.
    split: str | Callable[[Options], str] = "..."
    # The results from a device's part of the operands, where a split label is not simply one of the results'.
    merge: Callable[[Backend, Shard, Operands, Options], Results] | None = None
    # Whether the kernels are several times as fast as the plain version. If so, they also serve where XLA partitions
    # the program automatically, and a call that they refuse gives a FallbackWarning.
    outruns_plain: Callable[[Operands], bool] = lambda operands: True
    # Whether it runs on each device's part there even so, because XLA would gather the operands of its plain steps.
    needs_parts: bool = False
    # For DTensor, which has no merge: the labels besides the batch's along which each part can be computed alone.
    # Where a result lacks such a label, the parts' results add up.
    separable: Callable[[Operands, Options], str] = lambda operands, options: ""
    # The multiply-adds for each member of a batch, from the size of each label.
    work: Callable[[Operands, Mapping[str, Extent]], Extent] = lambda operands, sizes: 0
    # For an operation that only fuses others, the same results from those. It serves wherever no kernel does, and
    # is differentiated in place of any rule below that is missing.
    unfused: Callable[[Backend, Operands, Options], Results] | None = None
    # From the operands' tangents, the results and their tangents, with None for zero. JAX transposes this for reverse
    # mode. Without it there is no forward mode.
    tangent: Callable[[Backend, Operands, Options, Operands], tuple[Results, Results]] | None = None
    # The transpose, with nothing conjugated. A gradient may have a wider dtype, and batch axes yet to be summed.
    backward: Callable[[Backend, Operands, Options, Pullback], Gradients] | None
    saves: tuple[str | int, ...]  # the operands, and the results by position, whose values `backward` reads

    def given(self, arrays: Sequence[object]) -> dict[str, Any]:
        """The public function's arrays by its own names, without the optional ones that are None."""
        named = zip(self.arguments or self.operands._fields, self.operands._fields, arrays, strict=False)
        return {name: x for name, field, x in named if x is not None or field not in self.operands._field_defaults}

    def _parsed(self, operands: Operands, options: Options) -> tuple[dict[str, list[str]], list[list[str]]]:
        return _parse(self.axes if isinstance(self.axes, str) else self.axes(operands, options))

    def transposed(self, options: Options) -> list[str]:
        return [name for option, names in self.transposes.items() if getattr(options, option) for name in names]

    def labels(self, operands: Operands, options: Options) -> Axes:
        (own, results), arrays = self._parsed(operands, options), present(operands)
        batch = [f"...{i}" for i in range(max(len(x.shape) - len(own[name]) for name, x in arrays.items()))]
        inputs, results = {name: batch + own[name] for name in arrays}, [batch + labels for labels in results]
        for name in inputs.keys() & self.transposed(options):
            inputs[name][-2:] = inputs[name][:-3:-1]
        sizes: dict[str, Extent] = {}
        for name, x in arrays.items():
            for label, size in zip(inputs[name][::-1], x.shape[::-1], strict=False):
                sizes[label] = size if is_one(sizes.get(label, 1)) else sizes[label]
        for label in (label for own in results for label in own if label not in sizes):
            sizes[label] = 0 if label == "0" else getattr(options, label)
        return Axes(inputs, results, sizes, batch)

    def units(self, operands: Operands, options: Options) -> dict[str, int]:
        """For the labels that cannot be split just anywhere, the number of which each part must be a multiple."""
        return {}

    def split_labels(self, operands: Operands, options: Options) -> list[str]:
        order = self.split if isinstance(self.split, str) else self.split(options)
        return order.replace("...", " ".join(self.labels(operands, options).batch)).split()

    def on_part(self, xp: Backend, shard: Shard, part: Operands, options: Options) -> list[Tensor]:
        """One device's part of the results, from its part of the operands."""
        own = [label for label in self.split_labels(part, options) if not label.startswith("...")]
        if self.merge and any(shard.count(label) > 1 for label in own):
            return list(self.merge(xp, shard, part, options))
        return list(xp.call(self, part, options))

    def added_up(self, shard: Shard, part: Operands, options: Options, shares: Results) -> list[Tensor]:
        """For a merge: each result's shares, summed over the split labels that it lacks."""
        split = [label for label in self.split_labels(part, options) if shard.count(label) > 1]
        return [
            x if is_empty(x.shape) else shard.sum(x, *(label for label in split if label not in own))
            for x, own in zip(shares, self.labels(part, options).results, strict=True)
        ]

    def results(self, operands: Operands, options: Options) -> list[Array]:
        axes = self.labels(operands, options)
        shapes = [tuple(axes.sizes[label] for label in labels) for labels in axes.results]
        return list(map(Array, shapes, self.dtypes(operands, options)))

    def aligned(self, xp: Backend, operands: Operands, options: Options) -> Operands:
        """The operands with every axis that `axes` gives them, and with the same number of batch axes."""
        (own, _), arrays = self._parsed(operands, options), present(operands)
        ranks = {name: len(x.shape) - len(own[name]) for name, x in arrays.items()}
        for name, x in arrays.items():
            x = xp.counts(x) if name in self.counts else x
            arrays[name] = x[(None,) * lacking] if (lacking := max(ranks.values()) - ranks[name]) else x
        if not self.broadcasts and len(arrays) > 1 and (axes := self.labels(operands, options)):
            arrays = {name: xp.broadcast(x, [axes.sizes[i] for i in axes.operands[name]]) for name, x in arrays.items()}
        return self.operands(**arrays)

    def gradients(self, xp: Backend, operands: Operands, options: Options, pullback: Pullback) -> Gradients:
        """`backward`, with each gradient in the shape and dtype of its operand."""
        assert self.backward
        found, fitted = self.backward(xp, operands, options, pullback), {}
        for name, x in ((name, getattr(operands, name)) for name in pullback.wanted):
            if _broadcast_axes(x.shape, (gradient := found[name]).shape):
                gradient = summed_to(xp.cast(gradient, dtypes.common(dtypes.of(gradient), dtypes.of(x))), x.shape)
            fitted[name] = gradient if gradient.dtype == x.dtype else xp.cast(gradient, dtypes.of(x))
        return fitted


def within_float16(xp: Backend, g: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A cotangent as float16, and the factor that was taken out along some axes to bring it into that range."""
    factor = xp.magnitude(g, axes)
    return xp.cast(g / factor, "float16"), factor
