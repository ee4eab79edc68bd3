"""What a function's calls would run: jk.explain and jk.precompile."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jax_kernels.ops import scope
from jax_kernels.runtime.choice import Choice, compile_choices, refused
from jax_kernels.runtime.pool import Compiled
from jax_kernels.runtime.target import Target, parse_target


class Explanation(tuple[scope.Decision, ...]):
    """A decision for each call. It prints as a line for each."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no call of jax-kernels needs a kernel"

    def choices(self) -> list[Choice]:
        """The calls that kernels serve. Raises if a call demands a kernel and has none."""
        for decision in self:
            if decision.is_error:
                raise refused(decision.operation, str(decision.outcome))
        return [decision.outcome for decision in self if isinstance(decision.outcome, Choice)]


def survey(fn: Callable[..., Any], args: Iterable[Any], target: Target | None) -> Explanation:
    """Lowers `fn` without compiling anything. Arguments that are not arrays are passed as they are."""
    leaves, tree = jax.tree.flatten(tuple(args))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and not isinstance(leaf, type)}

    def call(traced: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]))

    recorder = scope.Recorder()
    with scope.targeting(target), scope.recording(recorder), jax.disable_jit(False):
        platforms = ("cuda",) if scope.current(None).target else None
        jax.jit(call).trace(arrays).lower(lowering_platforms=platforms)
    return Explanation(recorder)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Explanation:
    """For each call in `fn(*args)`, its kernel, or why XLA serves it. Nothing is compiled or run.

    Args:
      args: arrays, `jax.ShapeDtypeStruct`s, or other values.
      target: a GPU to lower for. By default, the current target, or else this host.

    >>> print(jk.explain(lambda x: jk.top_k(x, 5000), jnp.zeros((2, 8192)), target="h100"))
    top_k(float32[2,8192]) -> XLA: k = 5000 is above 4096, the most that the kernels sort on chip
    """
    return survey(fn, args, None if target is None else parse_target(target))


def precompile(fn: Callable[..., Any], *args: Any, target: str | None = "h100", candidates: bool = False) -> Compiled:
    """Fills the cache with the kernels that `fn(*args)` needs. It needs no GPU.

    Args:
      args: arrays, `jax.ShapeDtypeStruct`s, or other values.
      target: the GPU to compile for. None means the current target, or else this host's GPU.
      candidates: also compile all that `jk.autotune` may try.

    >>> x = jax.ShapeDtypeStruct((64, 50257), jnp.float32)
    >>> jk.precompile(lambda x: jk.top_k(x, 50), x, target="h100").failed
    {}
    """
    choices = explain(fn, *args, target=target).choices()
    return compile_choices(each for choice in choices for each in choice.with_rivals(candidates)).checked()
