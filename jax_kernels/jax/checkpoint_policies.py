"""JAX's policies for `jax.checkpoint` that save products, made to know our products too.

>>> layer = lambda x, w: jk.matmul(jk.gated_matmul(x, w, w), w)
>>> layer = jax.checkpoint(layer, policy=jk.checkpoint_policies.dots_saveable)
>>> jax.grad(lambda x: layer(x, jnp.eye(2)).sum())(jnp.zeros((1, 2))).tolist()
[[0.0, 0.0]]
"""

from collections.abc import Callable
from typing import Any

import jax

from jax_kernels.jax import binding
from jax_kernels.operations.dot_general.definition import DOT_GENERAL, batch_of
from jax_kernels.runtime.shapes import is_one

__all__ = ["dots_saveable", "dots_with_no_batch_dims_saveable"]  # noqa: F822  (`__getattr__` gives them.)


def _has_batch(primitive: Any, avals: Any, parameters: dict[str, Any]) -> bool | None:
    """Whether both factors of a product vary along some batch axis, or None if the primitive is no product of ours."""
    if not (operation := binding.operations.get(primitive)):
        return None
    operands = binding.operands_of(operation, parameters["names"], avals)
    axes = operation.labels(operands, parameters["options"])
    if operation.work(operands, dict.fromkeys(axes.sizes, 1)) == 0:
        return None
    is_mapped = any(not any(is_one(x.shape[axis]) for x in operands[:2]) for axis in range(len(axes.batch)))
    return is_mapped or (operation is DOT_GENERAL and bool(batch_of(parameters["options"])))


def _dots_saveable(primitive: Any, *avals: Any, **parameters: Any) -> bool:
    """Saves the results of all products."""
    is_ours = _has_batch(primitive, avals, parameters) is not None
    return is_ours or bool(jax.checkpoint_policies.dots_saveable(primitive, *avals, **parameters))


def _dots_with_no_batch_dims_saveable(primitive: Any, *avals: Any, **parameters: Any) -> bool:
    """Saves the results of products whose factors share no batch axis, as those with a layer's weights do not."""
    if (has_batch := _has_batch(primitive, avals, parameters)) is None:
        return bool(jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **parameters))
    return not has_batch


def __getattr__(name: str) -> Callable[..., bool]:
    """Gives a policy by its name, or raises under jax_remat3.

    With that flag JAX never asks a policy about our operations, so looking the policy up is the only chance to raise.
    """
    if name not in __all__:
        raise AttributeError(f"jk.checkpoint_policies has no {name!r}; it has {' and '.join(__all__)}")
    if jax.config.values.get("jax_remat3"):
        raise NotImplementedError(
            f"jk.checkpoint_policies.{name} would save nothing under jax_remat3. Turn that flag off, or mark the "
            "products with jax.ad_checkpoint.checkpoint_name and use jax.checkpoint_policies.save_only_these_names"
        )
    return _dots_saveable if name == "dots_saveable" else _dots_with_no_batch_dims_saveable
