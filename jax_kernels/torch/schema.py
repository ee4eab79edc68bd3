"""An operation's schema as a torch op, which follows from its named tuples of operands and options.

The schema has the operands, the options and then `implementation`. It lacks the options that only JAX sets, and those
that transpose an operand, because the op takes a transposed view instead. A tuple of names or formats is passed
as a string.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_kernels.operations.core.operation import Names, Operands, Operation, Options, present
from jax_kernels.operations.quantized.array import Format
from jax_kernels.operations.quantized.operation import Formats
from jax_kernels.runtime.shapes import Extent

_ONLY_IN_JAX = ("precision", "capacity")
_SCHEMA_TYPES = {Extent: "SymInt", int: "SymInt", bool: "bool", float: "float", str: "str"}
_SCHEMA_TYPES |= {float | None: "float?", str | None: "str?", Names: "str", Formats: "str"}


class _Codec(NamedTuple):
    """Converts an option of a type that schemas lack to a string, and back."""

    encode: Callable[[Any], str]
    decode: Callable[[str], Any]


def _formats_as_text(formats: Formats) -> str:
    return ";".join([format_.text if format_ else "" for format_ in formats])


@functools.cache
def _formats_from_text(text: str) -> Formats:
    return tuple(Format.parse(part) if part else None for part in text.split(";"))


_CODECS = {
    Names: _Codec(lambda names: " ".join(names), lambda text: tuple(text.split())),
    Formats: _Codec(_formats_as_text, _formats_from_text),
}


def with_transposed_views(operation: Operation, operands: Operands, options: Options) -> Operands:
    """The operands as views, with the last two axes swapped in those that the options transpose."""
    if not (names := operation.transposed(options)):
        return operands
    return operation.operands(**{name: x.mT if name in names else x for name, x in present(operands).items()})


class Schema:
    """An op's schema as `text`, with the conversions between its arguments and an operation's operands and options."""

    def __init__(self, operation: Operation) -> None:
        self.operation, operands, annotations = operation, operation.operands, operation.options.__annotations__
        self.options = [name for name in annotations if name not in (*_ONLY_IN_JAX, *operation.transposes)]
        self.codecs = {name: _CODECS[annotations[name]] for name in self.options if annotations[name] in _CODECS}
        self.parameters = (*operands._fields, *self.options, "implementation")
        types = ["Tensor?" if name in operands._field_defaults else "Tensor" for name in operands._fields]
        types += [*(_SCHEMA_TYPES[annotations[name]] for name in self.options), "str?"]
        parameters = ", ".join(f"{kind} {name}" for kind, name in zip(types, self.parameters, strict=True))
        results = ", ".join(["Tensor"] * len(operation.results))
        self.text = f"({parameters}) -> {results if len(operation.results) == 1 else f'({results})'}"

    def join(self, operands: Operands, options: Options, implementation: str | None) -> list[Any]:
        """Makes the op's arguments from an operation's operands and options."""
        arguments = list(with_transposed_views(self.operation, operands, options))
        for name in self.options:
            value = getattr(options, name)
            arguments.append(self.codecs[name].encode(value) if name in self.codecs else value)
        return [*arguments, implementation]

    def split(self, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        """Gives the operands and options in an op's arguments. Options that the schema lacks take their defaults."""
        count = len(self.operation.operands._fields)
        options = dict(zip(self.options, arguments[count:], strict=False))
        for name, codec in self.codecs.items():
            options[name] = codec.decode(options[name])
        return self.operation.operands(*arguments[:count]), self.operation.options(**options)
