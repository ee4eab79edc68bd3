"""Support for Flax's NNX objects and serialization. It never imports Flax, which is optional and slow to import."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def call_in_transform(
    transform: Callable[[Callable[[], Any]], Any], fn: Callable[..., Result], *args: Any, **kwargs: Any
) -> Result:
    """`transform(lambda: fn(*args, **kwargs))`, where `transform` traces its function.

    An NNX object may be changed only under the trace that made it. So, as under `nnx.jit`, `fn` gets copies, and all
    that it does to them is then done to the originals: new values, new variables and new attributes.
    """
    if not (nnx := sys.modules.get("flax.nnx")):
        return transform(lambda: fn(*args, **kwargs))

    def is_nnx_object(x: object) -> bool:
        return isinstance(x, nnx.Variable) or nnx.graph.is_graph_node(x)

    def nnx_objects_in(tree: object) -> list[Any]:
        return [x for x in jax.tree.leaves(tree, is_leaf=is_nnx_object) if is_nnx_object(x)]

    def snapshot(x: object) -> tuple[Any, list[int], list[Any]]:
        """Gives an object's structure and its leaves' ids, to compare, and the leaves, so that no id is reused."""
        leaves, structure = jax.tree.flatten(nnx.split(x))
        return structure, list(map(id, leaves)), leaves

    if not nnx_objects_in((fn, args, kwargs)):
        return transform(lambda: fn(*args, **kwargs))

    def call() -> Any:
        """Calls `fn` on the copies, and returns those that it changed along with its result.

        An original that was only read is left alone, since it may belong to an outer trace.
        """
        inner_fn, inner_args, inner_kwargs = inner = nnx.from_tree(outer_tree, ctxtag=tag, is_inner=True)
        before = [(x, snapshot(x)) for x in nnx_objects_in(inner)]
        result = inner_fn(*inner_args, **inner_kwargs)
        return nnx.to_tree(([x for x, old in before if snapshot(x)[:2] != old[:2]], result), ctxtag=tag)

    with nnx.update_context(tag := object()):
        outer_tree = nnx.to_tree((fn, args, kwargs), ctxtag=tag)
        return nnx.from_tree(transform(call), ctxtag=tag, is_inner=False)[1]


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Calls a function with a module, as soon as someone has imported it."""

    def __init__(self, name: str, on_import: Callable[[ModuleType], None]) -> None:
        self.name, self.on_import = name, on_import

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        if (spec := importlib.util.find_spec(name)) and (loader := spec.loader):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.on_import(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def register_serialization(kind: type, to_state: Callable[..., Any], from_state: Callable[..., Any]) -> None:
    """Lets `flax.serialization` save and restore a type, whether Flax is imported before us or after."""

    def register(serialization: ModuleType) -> None:
        serialization.register_serialization_state(kind, to_state, from_state)

    if serialization := sys.modules.get("flax.serialization"):
        register(serialization)
    else:
        sys.meta_path.insert(0, _ImportWatcher("flax.serialization", register))
