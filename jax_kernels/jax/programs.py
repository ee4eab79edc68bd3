"""Ways to see a whole program, although JAX shows a lowering rule only one call at a time."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

_MARKER = "jax_kernels.decision"


def equations(program: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """A program's equations, with those of its loops, branches and inner functions."""
    seen: set[int] = set()

    def walk(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
        if id(jaxpr) not in seen:
            seen.add(id(jaxpr))
            yield from jaxpr.eqns
            for inner in core.subjaxprs(jaxpr):
                yield from walk(inner)

    return walk(program)


def insert_marker(number: int) -> None:
    """Inserts a numbered marker at the place that is being lowered. A program with markers cannot be compiled."""
    attributes = {"call_target_name": mlir.ir_attribute(_MARKER), _MARKER: mlir.ir_attribute(number)}
    mlir.ir.Operation.create("stablehlo.custom_call", attributes=attributes)


def markers(module: mlir.ir.Module) -> list[int]:
    """The numbers of a module's markers, in the order in which they would run.

    JAX lowers equal calls only once, so a number may come many times.
    """
    functions = mlir.ir.SymbolTable(module.operation)

    def walk(operation: Any) -> Iterator[int]:
        if _MARKER in operation.attributes:
            yield operation.attributes[_MARKER].value
        for callee in filter(operation.attributes.__contains__, ("callee", "decomposition")):
            yield from walk(functions[operation.attributes[callee].value])
        for inner in (inner for region in operation.regions for block in region.blocks for inner in block.operations):
            yield from walk(inner)

    return list(walk(functions["main"]))
