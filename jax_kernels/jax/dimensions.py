"""Puts sizes in place of the symbolic dimensions of some arguments, for jk.precompile."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from jax_kernels.operations.core import checks

MAX_COMBINATIONS = 1 << 16

# A name in the text of a symbolic size. That of a function, such as floordiv, has a bracket after it and is left out.
_SYMBOL_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


def symbol_names(tree: object) -> set[str]:
    """The names of the symbols in a pytree, in the shapes of its ShapeDtypeStructs and in leaves that are sizes."""
    shapes = [leaf.shape if isinstance(leaf, jax.ShapeDtypeStruct) else [leaf] for leaf in jax.tree.leaves(tree)]
    sizes = itertools.chain(*shapes)
    return {name for size in sizes if jax.export.is_symbolic_dim(size) for name in _SYMBOL_NAME.findall(str(size))}


def check_combination_count(count: int) -> None:
    """Raises if this many combinations of sizes are too many to trace."""
    if count > MAX_COMBINATIONS:
        raise ValueError(
            f"each size is traced, so there may be at most {MAX_COMBINATIONS:,} combinations of them; got more"
        )


def combinations(sizes: Mapping[str, Iterable[int]], names: Collection[str]) -> list[dict[str, int]]:
    """Checks the sizes that the caller gave for each symbol, and lists every way to pick one size for each."""
    if not isinstance(sizes, Mapping) or set(sizes) != set(names):
        got = ", ".join(map(str, sizes)) if isinstance(sizes, Mapping) else type(sizes).__name__
        raise ValueError(f"sizes must map each symbolic dimension, {', '.join(sorted(names))}, to its sizes; got {got}")
    checked_sizes = {}
    for name, requested in sizes.items():
        bounded = itertools.islice(requested, MAX_COMBINATIONS + 1) if isinstance(requested, Iterable) else [requested]
        checked_sizes[name] = [checks.integer(size, f"each size of {name}") for size in bounded]
        if min(checked_sizes[name], default=0) < 1:
            raise ValueError(f"{name} must have at least one size, and all must be 1 or more, got {requested!r:.60}")
    check_combination_count(math.prod(map(len, checked_sizes.values())))
    return [
        dict(zip(checked_sizes, combination, strict=True)) for combination in itertools.product(*checked_sizes.values())
    ]


def with_sizes(tree: Any, combination: Mapping[str, int]) -> Any:
    """The pytree with each symbolic size evaluated, given a value for each symbol."""

    def size_of(size: Any) -> Any:
        if not jax.export.is_symbolic_dim(size):
            return size
        return jax.export.symbolic_shape(_SYMBOL_NAME.sub(lambda name: str(combination[name[0]]), str(size)))[0]

    def evaluated(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(shape=tuple(map(size_of, leaf.shape)))
        return size_of(leaf)

    return jax.tree.map(evaluated, tree)
