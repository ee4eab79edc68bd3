"""What defines an operation: its operands, its options, its axes and its results. rules.py says how it is computed."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax_kernels.operations.core.backend import Backend
from jax_kernels.runtime.shapes import Extent, Tensor, is_one
from jax_kernels.runtime.tunable import Array

# Each operation has a named tuple of operands, and one of options. An operand that a call lacks is None.
Operands: TypeAlias = Any
Options: TypeAlias = Any
Results = Sequence[Tensor]
Names = tuple[str, ...]
# A function that computes an operation's results.
Step = Callable[[Backend, Operands, Options], Results]


class Signature(NamedTuple):
    """The labels of the last axes of each operand and of each result. Any axes before those are batch axes."""

    operands: Mapping[str, Sequence[str]]
    results: Sequence[Sequence[str]]


class Axes(NamedTuple):
    """The label of every axis in a call. The batch axes are "...0", "...1" and so on."""

    operands: dict[str, list[str]]
    results: list[list[str]]
    sizes: dict[str, Extent]
    batch: list[str]


def present(operands: Operands) -> dict[str, Tensor]:
    """The operands that are not None, by name."""
    return {name: x for name, x in zip(operands._fields, operands, strict=True) if x is not None}


@functools.cache
def _parse(axes: str) -> Signature:
    operands, results = (side.split(",") for side in axes.split("->"))
    named = {name.strip(): labels.split() for name, labels in (entry.split(":") for entry in operands)}
    return Signature(named, [labels.split() for labels in results])


def extended(kind: Any, name: str, fields: Mapping[str, tuple[object, object]]) -> Any:
    """A named tuple with the fields of another, and then further ones, which are given as their type and default."""
    annotations = {**kind.__annotations__, **{field: annotation for field, (annotation, _) in fields.items()}}
    defaults = [*kind._field_defaults.values(), *(default for _, default in fields.values())]
    made = collections.namedtuple(name, annotations, defaults=defaults)  # type: ignore[misc]
    made.__annotations__ = annotations
    return made


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """The definition of an operation, with no framework in it.

    In its functions, `xp` is a Backend. All but `check` and `arrange` get operands that are `aligned`.

    Attributes:
      name: the name of its JAX primitive and of its torch op, which `explain` shows too.
      part_of: the public function that it is a part of, if that has another name.
      operands: the named tuple of its arrays.
      options: the named tuple of its other arguments, which are known when the call is traced. torch's schema is made
        from its annotations.
      results: the names of its results.
      axes: the labels of each array's last axes, as in "a: m k, b: k n -> m n", or a function that gives them. Any
        axes before those are batch axes, which broadcast. A label that no operand has is 0, or an option's name.
        Shapes, vmap and sharding follow from the labels.
      dtypes: gives the results' dtypes.
      transposes: for each option that swaps the last two axes of some operands, their names.
      arguments: what the public function calls the operands, if not by their fields' names.
      check: turns the public function's operands and keywords into options. It raises every error that a caller can
        cause.
      recheck: repeats the checks on sizes that torch.compile may learn only when the program runs.
      arrange: calls the operation, after any reshaping that brings the public function's arrays to the form of `axes`.
      counts: the operands that hold sizes, which are narrowed to int32.
      indices: the operands that hold indices, of which any that is too large is out of range.
      typical_integers: for the tuner, the range of an integer operand's usual values, by its name. Others are zeros.
      split: the labels that may stay split over a mesh, with "..." for the batch axes. Of several that want one mesh
        axis, the first gets it. All other axes are gathered.
      separable: for DTensor, which cannot merge parts: the labels besides the batch's along which each part can be
        computed alone. Where a result lacks such a label, the parts' results add up.
      work: gives the multiply-adds for each member of a batch, from the size of each label.
    """

    name: str
    part_of: str | None = None
    operands: type[Any]
    options: type[Any]
    results: Names = ("out",)
    axes: str | Callable[[Operands, Options], str | Signature]
    dtypes: Callable[[Operands, Options], Sequence[str]]
    transposes: Mapping[str, Names] = dataclasses.field(default_factory=dict)
    arguments: Names = ()
    check: Callable[..., Options] = lambda xp, operands, options: options
    recheck: Callable[[Backend, Operands, Options], object] = lambda xp, operands, options: None
    arrange: Callable[[Backend, "Operation", Operands, Options], Results] = lambda xp, *call: xp.call(*call)
    counts: Names = ()
    indices: Names = ()
    typical_integers: Callable[[Operands], Mapping[str, range]] = lambda operands: {}
    split: str | Callable[[Options], str] = "..."
    separable: Callable[[Operands, Options], str] = lambda operands, options: ""
    work: Callable[[Operands, Mapping[str, Extent]], Extent] = lambda operands, sizes: 0

    @property
    def public_name(self) -> str:
        """The name of the function that users call, which messages and `explain` show."""
        return self.part_of or self.name

    def given(self, arrays: Sequence[object]) -> dict[str, Any]:
        """The public function's arrays by its own names, without the optional ones that are None."""
        named = zip(self.arguments or self.operands._fields, self.operands._fields, arrays, strict=False)
        return {name: x for name, field, x in named if x is not None or field not in self.operands._field_defaults}

    def signature(self, operands: Operands, options: Options) -> Signature:
        """The labels that `axes` gives a call, before any transposing option is applied."""
        axes = self.axes if isinstance(self.axes, str) else self.axes(operands, options)
        return _parse(axes) if isinstance(axes, str) else axes

    def transposed(self, options: Options) -> list[str]:
        """The operands whose last two axes these options swap."""
        return [name for option, names in self.transposes.items() if getattr(options, option) for name in names]

    def labels(self, operands: Operands, options: Options) -> Axes:
        """The label of every axis of a call's operands and results, and each label's size."""
        signature, arrays = self.signature(operands, options), present(operands)
        rank = max(len(x.shape) - len(signature.operands[name]) for name, x in arrays.items())
        batch = [f"...{i}" for i in range(rank)]
        inputs = {name: [*batch, *signature.operands[name]] for name in arrays}
        results = [[*batch, *labels] for labels in signature.results]
        for name in inputs.keys() & self.transposed(options):
            *leading, rows, columns = inputs[name]
            inputs[name] = [*leading, columns, rows]
        sizes: dict[str, Extent] = {}
        for name, x in arrays.items():
            for label, size in zip(inputs[name][::-1], x.shape[::-1], strict=False):
                sizes[label] = size if is_one(sizes.get(label, 1)) else sizes[label]
        for label in (label for labels in results for label in labels if label not in sizes):
            sizes[label] = 0 if label == "0" else getattr(options, label)
        return Axes(inputs, results, sizes, batch)

    def units(self, operands: Operands, options: Options) -> dict[str, int]:
        """For the labels that cannot be split just anywhere, the number of which each part must be a multiple."""
        return {}

    def split_order(self, options: Options) -> str:
        return self.split if isinstance(self.split, str) else self.split(options)

    def split_labels(self, operands: Operands, options: Options) -> list[str]:
        """The labels in `split`, with those of this call's batch axes spelled out."""
        return self.split_order(options).replace("...", " ".join(self.labels(operands, options).batch)).split()

    def result_types(self, operands: Operands, options: Options) -> list[Array]:
        axes = self.labels(operands, options)
        shapes = [tuple(axes.sizes[label] for label in labels) for labels in axes.results]
        return list(map(Array, shapes, self.dtypes(operands, options)))

    def aligned(self, xp: Backend, operands: Operands, options: Options) -> Operands:
        """The operands with every axis that `axes` gives them, and with the same number of batch axes."""
        labels, arrays = self.signature(operands, options).operands, present(operands)
        ranks = {name: len(x.shape) - len(labels[name]) for name, x in arrays.items()}
        for name, x in arrays.items():
            x = xp.counts(x) if name in self.counts else x
            missing_axes = max(ranks.values()) - ranks[name]
            arrays[name] = x[(None,) * missing_axes] if missing_axes else x
        return self.operands(**arrays)

    def adapted(self, plain: Step) -> Step:
        """A front end's plain version of the public operation, in the form that this one takes."""
        return plain
