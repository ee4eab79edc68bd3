"""Views of a whole program, which JAX shows a lowering rule only one call at a time."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

_MARK = "jax_kernels.decision"


def equations(program: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """A program's equations, with those of its loops, branches and inner functions."""
    seen: set[int] = set()

    def within(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
        if id(jaxpr) not in seen:
            seen.add(id(jaxpr))
            yield from jaxpr.eqns
            for inner in core.subjaxprs(jaxpr):
                yield from within(inner)

    return within(program)


def mark(number: int) -> None:
    """Leaves a number at the place that is being lowered. A program with marks cannot be compiled."""
    attributes = {"call_target_name": mlir.ir_attribute(_MARK), _MARK: mlir.ir_attribute(number)}
    mlir.ir.Operation.create("stablehlo.custom_call", attributes=attributes)


def marks(module: mlir.ir.Module) -> list[int]:
    """The numbers in the order that they would run. JAX lowers equal calls once, so a number may come many times."""
    functions = mlir.ir.SymbolTable(module.operation)

    def within(operation: Any) -> Iterator[int]:
        if _MARK in operation.attributes:
            yield operation.attributes[_MARK].value
        for callee in filter(operation.attributes.__contains__, ("callee", "decomposition")):
            yield from within(functions[operation.attributes[callee].value])
        for inner in (inner for region in operation.regions for block in region.blocks for inner in block.operations):
            yield from within(inner)

    return list(within(functions["main"]))
