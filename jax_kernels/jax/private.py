"""Every private or experimental name of JAX that we use. Each is looked up when it is needed.

So a version of JAX that lacks one can still import the package. It loses the feature that the error names, or only
speed where a docstring says so.
"""

import contextlib
import pkgutil
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core


def _missing_name_error(name: str, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"{feature} needs {name}, which jax {jax.__version__} lacks. Upgrade jax-kernels, or use an earlier jax"
    )


def _find(path: str, feature: str) -> Any:
    """Looks up a path of the form `module:name`, or raises an error that names the feature which needs it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing_name_error(path.replace(":", "."), feature) from error


class Partitioner(NamedTuple):
    """The names that are needed to serve a call on each device of a program that XLA partitions automatically."""

    custom_partitioning: Callable[..., Any]
    SdyShardingRule: Callable[..., Any]
    ArrayMapping: Callable[..., Any]
    GSPMDSharding: Callable[..., jax.sharding.Sharding]
    HloSharding: Any
    OpSharding: Any
    set_xla_metadata: Callable[..., contextlib.AbstractContextManager[Any]]
    check_vma: Callable[[bool], contextlib.AbstractContextManager[Any]]


def partitioner() -> Partitioner:
    paths = (
        "jax.experimental.custom_partitioning:custom_partitioning",
        "jax.experimental.custom_partitioning:SdyShardingRule",
        "jax.experimental.custom_partitioning:ArrayMapping",
        "jax._src.sharding_impls:GSPMDSharding",
        "jaxlib.xla_client:HloSharding",
        "jaxlib.xla_client:OpSharding",
        "jax.experimental.xla_metadata:set_xla_metadata",
        "jax._src.config:_check_vma",
    )
    feature = "A call under automatic sharding, unlike one in shard_map or on an explicit mesh,"
    _find("jax.sharding:NamedSharding._to_xla_hlo_sharding", feature)
    return Partitioner(*(_find(path, feature) for path in paths))


def hlo_sharding(x: jax.ShapeDtypeStruct) -> Any:
    """An array's sharding as an HloSharding. `partitioner` has checked that the private method for it exists."""
    return x.sharding._to_xla_hlo_sharding(x.ndim)


def inside_shard_map(axes: Iterable[tuple[str, int]], check_vma: bool) -> contextlib.AbstractContextManager[Any]:
    """Enters the axis environment and the `check_vma` setting under which `shard_map` traces its function."""
    feature, stack = "jk.accelerate of a function that has a shard_map", contextlib.ExitStack()
    with_axes = _find("jax._src.core:extend_axis_env_nd", feature)
    with_checks = _find("jax._src.config:_check_vma", feature)
    stack.enter_context(with_axes(axes))
    stack.enter_context(with_checks(check_vma))
    return stack


def hi_primitive(equation: core.JaxprEqn) -> tuple[str, Any]:
    """The name of the parameter in which a `call_hi_primitive` holds what it calls, and that object."""
    if "_prim" not in equation.params:
        raise _missing_name_error(
            "the parameter _prim of call_hi_primitive", "jk.accelerate under jax_remat3 or jax_custom_vjp3"
        )
    return "_prim", equation.params["_prim"]


def equation_behind(x: jax.Array) -> tuple[core.Primitive, Any, dict[str, Any]] | None:
    """The primitive, the operands and the parameters that gave a tracer, or None. Only speed depends on it."""
    equation: Any = getattr(x, "parent", None)
    return (equation.primitive, equation.in_tracers, equation.params) if hasattr(equation, "in_tracers") else None


def program_being_lowered() -> core.Jaxpr | None:
    """The program that this thread is lowering, from its caller's frame, or None. Only speed depends on it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "lower_jaxpr_to_module" and (program := frame.f_locals.get("jaxpr")):
            return getattr(program, "jaxpr", program)
    return None


def program_state(context: Any) -> dict[Any, Any]:
    """From a lowering rule's context, gives a dictionary that all calls in the program share.

    If JAX has no such dictionary, each call gets an empty one, which costs only speed.
    """
    return getattr(context.module_context, "cached_primitive_lowerings", {})


def without_dead_code(program: core.Jaxpr, used: Sequence[bool]) -> core.Jaxpr:
    """The equations that the results which are `used` need."""
    return _find("jax.interpreters.partial_eval:dce_jaxpr", "jk.explain")(program, list(used))[0]
