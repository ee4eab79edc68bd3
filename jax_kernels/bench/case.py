"""What the harness needs to know to run a workload."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_kernels.kernels.gemm.heuristic import BYTES_PER_MICROSECOND

# Like the bytes, the best rate seen on an H100, so the floor of any other card is an H100's.
OPERATIONS_PER_MICROSECOND = 825e6


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable[[jax.Array], list[jax.Array]]  # the inputs, from a random key
    ours: Callable[..., Any]  # of a front end (jax_kernels or its torch module), the inputs, and `implementation`
    xla: dict[str, Callable[..., Any]]  # the peers in JAX; the first is also the reference
    torch: Callable[..., Any] | None  # of the torch module and the inputs
    agrees: Callable[..., Any]  # of our results, then the reference's
    operations: float = 0  # at the 16-bit rate
    unread_bytes: int = 0
    peak_bytes: int = 0  # that a peer needs beside the inputs and results

    def inputs(self) -> list[jax.ShapeDtypeStruct]:
        return list(jax.eval_shape(self.make, jax.eval_shape(random_key)))

    def moved_bytes(self) -> int:
        inputs = self.inputs()
        results = jax.tree.leaves(jax.eval_shape(next(iter(self.xla.values())), *inputs))
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in (*inputs, *results))

    def floor(self) -> float:
        """Microseconds to read each input and write each result once, or to do the arithmetic."""
        return max(
            (self.moved_bytes() - self.unread_bytes) / BYTES_PER_MICROSECOND,
            self.operations / OPERATIONS_PER_MICROSECOND,
        )


def random_key() -> jax.Array:
    return jax.random.key(0, impl="rbg")


def normals(key: jax.Array, shapes: Sequence[Sequence[int]], dtype: Any) -> list[jax.Array]:
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(each, shape).astype(dtype) for each, shape in zip(keys, shapes, strict=True)]


def is_near(got: jax.Array, wanted: jax.Array) -> jax.Array:
    """In every row, within a few roundings of the result's dtype, or of TF32."""
    tolerance = max(2 * float(jnp.finfo(got.dtype).eps), 2e-3)
    got, wanted = got.astype(jnp.float32), wanted.astype(jnp.float32)
    sizes = jnp.linalg.norm(wanted, axis=-1)
    return jnp.all(jnp.linalg.norm(got - wanted, axis=-1) <= tolerance * jnp.maximum(sizes, sizes.mean()))
