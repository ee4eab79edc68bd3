"""The description of a kernel launch: the kernel to compile, and the arguments to launch it with."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

Scalar = bool | int | float | str | None
_PAST_LAST_AXIS = 64  # the `stop` of a Size that runs to the end of any shape
MAX_ARGUMENTS = 64  # It must match the limit in ffi/kernel.h.
MAX_ALIGNMENT = 16  # the largest alignment, in bytes, that a kernel may assume of a pointer
# The type of a field in a named tuple of launch arguments. While a launch is planned the field holds an Argument, and
# inside the kernel it holds that argument's value.
Slot: TypeAlias = Any
Named = TypeVar("Named", bound=tuple[Any, ...])


@dataclasses.dataclass(frozen=True)
class Pointer:
    """The address of a buffer. Buffers are numbered: inputs, then results, then scratch.

    The kernel gets a `cute.Pointer` to `dtype`, and may assume `align` bytes of alignment (16 at most).
    A buffer of None gives a null pointer.
    """

    buffer: int | None
    dtype: str = "uint8"
    align: int = MAX_ALIGNMENT


@dataclasses.dataclass(frozen=True)
class Size:
    """The product of `shape[start:stop]` of a buffer, read at each launch. The kernel gets an `Int64`."""

    buffer: int
    start: int = 0
    stop: int = _PAST_LAST_AXIS

    @classmethod
    def of(cls, buffer: int, axis: int) -> "Size":
        """The size of one axis of a buffer. A negative axis counts from the end."""
        return cls(buffer, axis, _PAST_LAST_AXIS if axis == -1 else axis + 1)


@dataclasses.dataclass(frozen=True)
class Value:
    """Lets an input that holds one number be passed by value, as the torch front end passes a Python number.

    That happens when it replays a call that it has seen before. Pointers to that input are then null, and the kernel
    gets this argument as an `Int64` with the number's bits. Otherwise the kernel gets `default`.
    """

    buffer: int
    default: int = 0


# An int reaches the kernel as an Int64, and a float as a Float32.
Argument = Pointer | Size | Value | int | float


def flatten(arguments: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, Argument]]:
    """Yields each argument with its dotted name, from a sequence or from named tuples, which may be nested."""
    names = getattr(arguments, "_fields", None)
    for position, argument in enumerate(arguments):
        name = f"{prefix}{names[position] if names else position}"
        if hasattr(argument, "_fields"):
            yield from flatten(argument, f"{name}.")
        else:
            yield name, argument


def unflatten(kind: type[Named], values: Iterable[Any]) -> Named:
    """Builds the named tuple of type `kind`, which may hold others, whose flattened fields are these values."""
    remaining = iter(values)
    fields = kind.__annotations__.values()
    return kind(*[unflatten(field, remaining) if hasattr(field, "_fields") else next(remaining) for field in fields])


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that the compiler needs to know about a kernel, except the architecture. It holds only plain values.

    Attributes:
      name: the name of the kernel family.
      entry: the class that implements the kernel, as "module:Class".
      static: the keyword arguments that the class is constructed with, sorted by name.
      signature: the type of each launch argument, as `type_of` gives it.
    """

    name: str
    entry: str
    static: tuple[tuple[str, Scalar], ...]
    signature: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in self.static)})"

    @property
    def module(self) -> str:
        """The name of the module that implements the kernel."""
        return self.entry.partition(":")[0]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Spec":
        static = tuple((key, value) for key, value in fields["static"])
        return cls(fields["name"], fields["entry"], static, tuple(fields["signature"]))


@dataclasses.dataclass(frozen=True)
class Launch:
    spec: Spec
    arguments: tuple[Argument, ...]


def type_of(argument: Argument) -> str:
    """The type of a launch argument, as it is written in `Spec.signature`."""
    if isinstance(argument, Pointer):
        return f"pointer:{argument.dtype}:{argument.align}"
    if isinstance(argument, Size | Value | int):
        return "int64"
    if isinstance(argument, float):
        return "float32"
    raise TypeError(f"a launch argument must be a Pointer, a Size, a Value, an int or a float, got {argument!r}")


def _constant_bits(argument: Argument) -> int:
    """The int64 that is passed for an argument that does not depend on the buffers. It is zero for a pointer."""
    if isinstance(argument, float):
        return int(struct.unpack("<i", struct.pack("<f", argument))[0])
    if isinstance(argument, Value):
        return argument.default
    return int(argument) if isinstance(argument, int) else 0


def encode(arguments: Sequence[Argument]) -> list[int]:
    """The arguments as the XLA handler (ffi/handler.cc) reads them: four int64 for each, led by its kind."""
    words: list[int] = []
    for argument in arguments:
        if isinstance(argument, Pointer) and argument.buffer is not None:
            words += (1, argument.buffer, argument.align, 0)
        elif isinstance(argument, Size):
            words += (2, argument.buffer, argument.start, argument.stop)
        else:
            words += (0, _constant_bits(argument), 0, 0)
    return words


def resolve(arguments: Sequence[Argument], shapes: Sequence[Sequence[int]]) -> list[int]:
    """The int64 value of each argument, for a launch without XLA on buffers of these shapes. Pointers are left zero."""

    def value_of(argument: Argument) -> int:
        if isinstance(argument, Size):
            return math.prod(shapes[argument.buffer][argument.start : argument.stop])
        return _constant_bits(argument)

    return [value_of(argument) for argument in arguments]
