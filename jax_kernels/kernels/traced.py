"""The base class of the values that a launch passes to a kernel as one argument."""

import dataclasses
from typing import Any, Self

from cutlass.base_dsl.utils.mlir_value_tree import extract_mlir_values, new_from_mlir_values


@dataclasses.dataclass(frozen=True)
class Traced:
    """A dataclass that the DSL can pass to a kernel and carry through a loop.

    Fields that hold the DSL's values become kernel parameters. Those that hold plain Python values are compiled in.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return extract_mlir_values(list(vars(self).values()))

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        fields = new_from_mlir_values(list(vars(self).values()), values)
        return type(self)(**dict(zip(vars(self), fields, strict=True)))
