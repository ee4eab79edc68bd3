"""The declaration of a kernel family, and how it turns a call into a launch."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from jax_kernels.runtime.launch import (
    MAX_ARGUMENTS,
    Argument,
    Launch,
    Pointer,
    Scalar,
    Size,
    Spec,
    Value,
    flatten,
    type_of,
)
from jax_kernels.runtime.target import Target

Config = TypeVar("Config")


def dtype_name(dtype: Any) -> str:
    """NumPy's name for a dtype of any framework."""
    return getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class Array:
    """An array's type. A dimension is None where it is unknown, as in a symbolic export."""

    shape: tuple[Any, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of a kernel: its inputs' types, and the caller's options (a frozen dataclass, or None)."""

    inputs: tuple[Array, ...]
    options: Any = None


@dataclasses.dataclass(frozen=True)
class Fixed:
    """The configuration of a kernel that has nothing to tune."""


def call_of(inputs: Iterable[Any], options: Any) -> Call:
    """Describes a call from its options and its inputs, which may be arrays of any framework."""
    return Call(tuple(Array(tuple(x.shape), dtype_name(x.dtype)) for x in inputs), options)


def _argument_error(argument: Argument, buffers: Sequence[Array]) -> str | None:
    """What is wrong with a launch argument on these buffers, if anything is."""
    if not isinstance(argument, Pointer | Size | Value) or argument.buffer is None:
        return None
    if not 0 <= argument.buffer < len(buffers):
        return f"there are {len(buffers)} buffers (inputs, then results, then scratch), numbered from 0"
    shape = buffers[argument.buffer].shape
    if isinstance(argument, Size) and argument == Size.of(argument.buffer, argument.start):  # It names one axis.
        return None if -len(shape) <= argument.start < len(shape) else f"that buffer has the shape {shape}"
    return None


# Every live Tunable by its `id`, because torch.compile can pass on an object's id as a constant, but not the object.
tunables_by_id: weakref.WeakValueDictionary[int, "Tunable[Any]"] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tunable(Generic[Config]):
    """A kernel family. A configuration is a frozen dataclass of plain values; every function is pure.

    Attributes:
      name: an identifier, for errors, profiles and tuning results.
      entry: "module:Class", which only a compile imports. It is called with the static arguments, by keyword, and
        gives an object whose `__call__` is a `cute.jit` function of the stream and the launch's arguments.
      results: the results' types.
      default: the configuration to use until tuning finds a better one.
      candidates: every configuration that is valid for the call, for the tuner to try.
      static: the arguments that the kernel is compiled for.
      arguments: the arguments that it is launched with, as a sequence or as a named tuple, which may hold others.
      scratch: the types of any further buffers, which arrive uninitialised and are dropped afterwards.
      refusal: why the kernel cannot serve the call, or None if it can.
      slower: why the framework's own version is known to be faster, or None. Only `implementation=None` heeds it,
        and only until the tuner finds otherwise.
      untimed: the options that have no bearing on speed, so that calls which differ in them share tuning results.
      tuned_as: the call whose tuning results a call shares, if that is another.
      tuned_under: the name of the family that those results belong to, if that is another.
      examples: NumPy values, by position, for those inputs that the tuner must not fill at random.
      exact: whether all configurations give the same bits, or only the same up to rounding.
      prepares: whether it only prepares an operand for a plan's next kernel, which then speaks for the plan's speed.
      overwrites: for each of the first results, an input whose memory it may take. XLA allows that where it can.
      updates: the index, perhaps negative, of an input that the first result starts as. It is copied if the
        caller may still read it. Only within one of our plans does torch change that very tensor.
      row_counts: ascending. Where the first input has symbolic sizes, an export also holds the configuration for each
        of these products of them. A call takes the first that is large enough, or else the one for unknown sizes.
    """

    name: str
    entry: str
    results: Callable[[Call], Sequence[Array]]
    default: Callable[[Call, Target], Config]
    candidates: Callable[[Call, Target], Iterable[Config]]
    static: Callable[[Call, Config], Mapping[str, Scalar]]
    arguments: Callable[[Call, Config, Target], Sequence[Argument | tuple[Any, ...]]]
    scratch: Callable[[Call, Config], Sequence[Array]] = lambda call, config: ()
    refusal: Callable[[Call, Target], str | None] = lambda call, target: None
    slower: Callable[[Call, Target], str | None] = lambda call, target: None
    untimed: tuple[str, ...] = ()
    tuned_as: Callable[[Call], Call] = lambda call: call
    tuned_under: str | None = None
    examples: Callable[[Call], Mapping[int, Any]] = lambda call: {}
    exact: bool = False
    prepares: bool = False
    overwrites: tuple[int, ...] = ()
    updates: int | None = None
    row_counts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f"name must be an identifier, got {self.name!r}")
        if not all(self.entry.partition(":")):
            raise ValueError(f"entry must be 'module:Class', got {self.entry!r}")
        tunables_by_id[id(self)] = self

    def why_not(self, call: Call, target: Target) -> str | None:
        """Why the kernel cannot serve the call on this target, or None if it can. The target's reason comes first."""
        return target.refusal or self.refusal(call, target)

    def launch(self, call: Call, config: Config, target: Target) -> Launch:
        """The kernel to compile and its checked launch arguments, for one call in one configuration."""
        static = self.static(call, config)
        for key, value in static.items():
            if not isinstance(value, Scalar):
                raise TypeError(f"static argument {key} of {self.name} must be a plain value, got {value!r}")
        arguments_by_name = dict(flatten(self.arguments(call, config, target)))
        if len(arguments_by_name) > MAX_ARGUMENTS:
            raise ValueError(
                f"{self.name} has {len(arguments_by_name)} launch arguments, and the limit is {MAX_ARGUMENTS}"
            )
        buffers = [*call.inputs, *self.results(call), *self.scratch(call, config)]
        for name, argument in arguments_by_name.items():
            if error := _argument_error(argument, buffers):
                raise ValueError(f"launch argument {name} of {self.name} is {argument}, but {error}")
        arguments = tuple(arguments_by_name.values())
        spec = Spec(self.name, self.entry, tuple(sorted(static.items())), tuple(map(type_of, arguments)))
        return Launch(spec, arguments)
