"""The steps of an expression (jax_kernels/expressions), on JAX arrays."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}


def _times_slope(activation: Callable[[jax.Array], jax.Array], x: jax.Array, factor: jax.Array) -> jax.Array:
    dtype = jnp.result_type(x, factor)
    x, factor = jnp.broadcast_arrays(x.astype(dtype), factor.astype(dtype))
    return jax.jvp(activation, (x,), (factor,))[1]


STEPS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul", "pow", "lt", "le", "eq")},
    **{name: getattr(jnp, name) for name in ("abs", "floor", "ceil", "round", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(lax, name) for name in ("rsqrt", "tanh", "erf", "erfc", "logistic")},
    **{"div": jnp.divide, "min": jnp.minimum, "max": jnp.maximum, "select": jnp.where},
    **{"and": jnp.logical_and, "or": jnp.logical_or, "not": jnp.logical_not},
    **ACTIVATIONS,
    **{f"{name}_vjp": functools.partial(_times_slope, activation) for name, activation in ACTIVATIONS.items()},
}
