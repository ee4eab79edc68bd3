"""jk.Index."""

import functools
import os
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_kernels.jax import binding, scope
from jax_kernels.jax.knn import Neighbours
from jax_kernels.operations.index import RULES, files
from jax_kernels.operations.index.base import IndexBase, Leaves, checked_scan_dtype
from jax_kernels.operations.index.definition import INDEX_SEARCH
from jax_kernels.operations.index.scan import frame_of, piece_rows, scan_of


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _convert(
    rows: jax.Array, frame: jax.Array | None, metric: str, scan_dtype: str, piece: int
) -> tuple[jax.Array, ...]:
    xp, rows = binding.TracingBackend(scope.current(None)), lax.stop_gradient(rows)
    frame = frame_of(xp, rows, metric, scan_dtype) if frame is None else frame
    convert = functools.partial(scan_of, xp, frame=frame, metric=metric, scan_dtype=scan_dtype)
    if len(rows) <= piece:
        return *convert(rows), frame

    def step(number: jax.Array, whole: list[jax.Array]) -> list[jax.Array]:
        parts = convert(xp.block(rows, number * piece, piece, 0))
        return [xp.with_block(*pair, number * piece, 0) for pair in zip(whole, parts, strict=True)]

    zeros = list(map(jnp.zeros_like, jax.eval_shape(convert, rows)))
    return *xp.loop(0, -(-len(rows) // piece), step, zeros), frame


def _converted(rows: jax.Array, frame: jax.Array | None, metric: str, scan_dtype: str) -> tuple[jax.Array, ...]:
    """All leaves but the rows. Without a frame, it makes one. Rows that may be sharded are not cut into pieces."""
    is_on_one_device = not isinstance(rows, jax.core.Tracer) and len(rows.devices()) == 1
    return _convert(rows, frame, metric, scan_dtype, piece_rows(rows.shape[1]) if is_on_one_device else len(rows))


def _own_array(value: ArrayLike, name: str) -> jax.Array:
    """Converts an argument, and copies a NumPy array, whose later changes would not reach the narrow copy."""
    return jnp.array(value) if isinstance(value, np.ndarray) else binding.as_array(value, name)


def _placed(leaves: Leaves, device: jax.Device | jax.sharding.Sharding | None) -> Leaves:
    """Puts the leaves on a device, or splits each as a sharding of the rows splits their first axis."""
    if not isinstance(device, NamedSharding):
        return jax.device_put(leaves, device)
    by_rows, whole = device.update(spec=PartitionSpec(*device.spec[:1])), device.update(spec=PartitionSpec())
    return jax.device_put(leaves, Leaves(by_rows, by_rows, by_rows, by_rows, whole))


@jax.tree_util.register_pytree_with_keys_class
class Index(IndexBase):
    """A database that is prepared once for many exact searches. It is a pytree, and its rows may be sharded.

    It keeps the rows, and a centred copy of them in `scan_dtype`. A search filters by that copy, and scores the rows
    that survive from the originals.

    Args:
      database: `[n, d]` of float32, float16, bfloat16, int8 or uint8. It may have no rows yet.
      metric: "l2", "cosine" or "dot", as in `knn`.
      scan_dtype: "float16", or "int8", which halves the bytes that a search reads, and scores some more rows.

    >>> index = jk.Index(jnp.array([[0.0, 0.0], [3.0, 4.0]])).add(jnp.array([[1.0, 0.0]]))
    >>> len(index), index.search(jnp.array([3.0, 3.0]), 2).indices.tolist()
    (3, [1, 2])
    """

    def __init__(self, database: ArrayLike, metric: str = "l2", scan_dtype: DTypeLike = "float16") -> None:
        rows = _own_array(database, "database")
        self._metric = metric
        self._leaves = Leaves(rows, *_converted(rows, None, metric, checked_scan_dtype(rows, metric, scan_dtype)))

    def search(
        self,
        queries: ArrayLike,
        k: int,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        implementation: str | None = None,
    ) -> Neighbours:
        """Each query's k nearest rows, as `knn` on `rows` gives them. `mask` and `exclude` are as they are there."""
        arrays = queries, self.rows, mask, exclude, None, *self._leaves[1:]
        operands, options = binding.check_arguments(INDEX_SEARCH, arrays, k, self.metric)
        return Neighbours(*binding.run(INDEX_SEARCH, operands, options, implementation))

    def add(self, rows: ArrayLike) -> "Index":
        """A new index, with these rows `[n, d]` after the others and on their devices. Only they are converted."""
        added = _own_array(rows, "rows")
        self._check_added(added)
        sharding = jax.typeof(self.rows).sharding if isinstance(self.rows, jax.core.Tracer) else self.rows.sharding
        is_on_mesh = isinstance(sharding, NamedSharding) and any(sharding.spec)
        added = jax.device_put(added, sharding) if is_on_mesh else added
        if len(self) == 0:
            return Index(added, self.metric, self.scan_dtype)
        *old, frame = self._leaves
        new = added, *_converted(added, frame, self.metric, self.scan_dtype)
        leaves = Leaves._make([*map(jnp.concatenate, zip(old, new, strict=False)), frame])
        return self._of(self.metric, _placed(leaves, sharding) if is_on_mesh else leaves)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, whole or not at all, which either front end can load. It needs safetensors."""
        files.save(path, self.metric, jax.device_get(self._leaves))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: jax.Device | NamedSharding | None = None) -> "Index":
        """Reads a file that `save` wrote, onto a device or with a sharding of its rows."""
        metric, leaves = files.load(path)
        return cls._of(metric, _placed(leaves, device))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, jax.Array]], str]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in self._leaves._asdict().items()], self.metric

    @classmethod
    def tree_unflatten(cls, metric: str, leaves: Iterable[jax.Array]) -> "Index":
        return cls._of(metric, Leaves(*leaves))


# Exported programs hold this name.
jax.export.register_pytree_node_serialization(
    Index, serialized_name="jax_kernels.Index", serialize_auxdata=str.encode, deserialize_auxdata=bytes.decode
)
binding.bind(RULES)
