"""Puts sizes in place of the symbolic dimensions of some arguments, for jk.precompile."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from jax_kernels.operations.core import checks

MAX_CASES = 1 << 16

_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")  # A function's name, such as floordiv, has a bracket after it.


def names_in(tree: object) -> set[str]:
    sizes = (size for leaf in jax.tree.leaves(tree) for size in (leaf.shape if _is_type(leaf) else [leaf]))
    return {name for size in sizes if jax.export.is_symbolic_dim(size) for name in _NAME.findall(str(size))}


def _is_type(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def check_count(count: int) -> None:
    if count > MAX_CASES:
        raise ValueError(f"each size is traced, so there may be at most {MAX_CASES:,} combinations of them; got more")


def combinations(sizes: Mapping[str, Iterable[int]], names: Collection[str]) -> list[dict[str, int]]:
    if not isinstance(sizes, Mapping) or set(sizes) != set(names):
        got = ", ".join(map(str, sizes)) if isinstance(sizes, Mapping) else type(sizes).__name__
        raise ValueError(f"sizes must map each symbolic dimension, {', '.join(sorted(names))}, to its sizes; got {got}")
    listed = {}
    for name, own in sizes.items():
        given = itertools.islice(own, MAX_CASES + 1) if isinstance(own, Iterable) else [own]
        listed[name] = [checks.integer(size, f"each size of {name}") for size in given]
        if min(listed[name], default=0) < 1:
            raise ValueError(f"{name} must have at least one size, and all must be 1 or more, got {own!r:.60}")
    check_count(math.prod(map(len, listed.values())))
    return [dict(zip(listed, case, strict=True)) for case in itertools.product(*listed.values())]


def substituted(tree: Any, case: Mapping[str, int]) -> Any:
    def size_of(size: Any) -> Any:
        if not jax.export.is_symbolic_dim(size):
            return size
        return jax.export.symbolic_shape(_NAME.sub(lambda name: str(case[name[0]]), str(size)))[0]

    return jax.tree.map(lambda x: x.update(shape=tuple(map(size_of, x.shape))) if _is_type(x) else size_of(x), tree)
