"""What a plan consists of: a kernel to compile, and the arguments to launch it with."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

Scalar = bool | int | float | str | None
LAST = 64  # As `stop` of a Size: past the last axis of any array.
MAX_ARGUMENTS = 64  # as in ffi/kernel.h
MAX_ALIGNMENT = 16  # in bytes, the most that a kernel may assume of a pointer
# A field of a kernel's named arguments. In the plan it holds an Argument, and in the kernel that argument's value.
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
    stop: int = LAST

    @classmethod
    def of(cls, buffer: int, axis: int) -> "Size":
        return cls(buffer, axis, axis + 1 or LAST)


@dataclasses.dataclass(frozen=True)
class Value:
    """Lets an input that holds one number be passed by value, as torch passes a Python number in a replay.

    Pointers to that input are then null, and this is an `Int64` with its bits. Otherwise this is `default`.
    """

    buffer: int
    default: int = 0


# An int reaches the kernel as an Int64, and a float as a Float32.
Argument = Pointer | Size | Value | int | float


def flatten(arguments: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, Argument]]:
    """Each argument with its name, from a sequence or from named tuples, which may be nested."""
    names = getattr(arguments, "_fields", None)
    for position, argument in enumerate(arguments):
        name = f"{prefix}{names[position] if names else position}"
        yield from flatten(argument, f"{name}.") if hasattr(argument, "_fields") else [(name, argument)]


def unflatten(kind: type[Named], values: Iterable[Any]) -> Named:
    """The named tuple whose flattened fields are these values."""
    remaining = iter(values)
    fields = kind.__annotations__.values()
    return kind(*[unflatten(field, remaining) if hasattr(field, "_fields") else next(remaining) for field in fields])


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that the compiler needs to know about a kernel, bar the architecture. Plain values only."""

    name: str
    entry: str  # "module:Class"
    static: tuple[tuple[str, Scalar], ...]
    signature: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in self.static)})"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Spec":
        static = tuple((key, value) for key, value in fields["static"])
        return cls(fields["name"], fields["entry"], static, tuple(fields["signature"]))


@dataclasses.dataclass(frozen=True)
class Launch:
    spec: Spec
    arguments: tuple[Argument, ...]


def type_of(argument: Argument) -> str:
    """An argument's entry in a signature."""
    if isinstance(argument, Pointer):
        return f"pointer:{argument.dtype}:{argument.align}"
    if isinstance(argument, Size | Value | int):
        return "int64"
    if isinstance(argument, float):
        return "float32"
    raise TypeError(f"a launch argument must be a Pointer, a Size, an int or a float, got {argument!r}")


def _constant(argument: Argument) -> int:
    """The slot of an argument that does not depend on the buffers."""
    if isinstance(argument, float):
        return int(struct.unpack("<i", struct.pack("<f", argument))[0])
    return argument.default if isinstance(argument, Value) else int(argument) if isinstance(argument, int) else 0


def encode(arguments: Sequence[Argument]) -> list[int]:
    """The arguments as the XLA handler (ffi/handler.cc) reads them."""
    words: list[int] = []
    for argument in arguments:
        if isinstance(argument, Pointer) and argument.buffer is not None:
            words += (1, argument.buffer, argument.align, 0)
        elif isinstance(argument, Size):
            words += (2, argument.buffer, argument.start, argument.stop)
        else:
            words += (0, _constant(argument), 0, 0)
    return words


def resolve(arguments: Sequence[Argument], shapes: Sequence[Sequence[int]]) -> list[int]:
    """The slots of a direct launch on buffers of these shapes, with zero for each pointer."""

    def slot(argument: Argument) -> int:
        if isinstance(argument, Size):
            return math.prod(shapes[argument.buffer][argument.start : argument.stop])
        return _constant(argument)

    return [slot(argument) for argument in arguments]
