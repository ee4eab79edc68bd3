"""Index on torch tensors."""

import os

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from jax_kernels.operations.index import RULES, files
from jax_kernels.operations.index.base import IndexBase, Leaves, checked_scan_dtype
from jax_kernels.operations.index.definition import INDEX_SEARCH
from jax_kernels.operations.index.scan import frame_of, piece_rows, scan_of
from jax_kernels.torch import binding, host_arrays, launcher, replay
from jax_kernels.torch.custom_op import TorchBackend
from jax_kernels.torch.knn import Neighbours


def _as_tensor(value: Tensor | np.ndarray, name: str, device: Device) -> Tensor:
    tensor = host_arrays.from_numpy(value).to(device) if isinstance(value, np.ndarray) else value
    launcher.check_tensors({name: tensor})
    return tensor


def _extended(leaves: list[Tensor], rows: Tensor, frame: Tensor, metric: str, scan_dtype: str) -> Leaves:
    """Converts new rows, and appends them to any earlier leaves. The result shares no memory with the rows."""
    xp, pieces = TorchBackend(rows.device, None), [leaves] if leaves else []
    for piece in rows.split(piece_rows(rows.shape[1])):
        pieces.append([piece, *scan_of(xp, piece, frame, metric, scan_dtype)])
    return Leaves._make([*(torch.cat(each).contiguous() for each in zip(*pieces, strict=True)), frame])


class Index(IndexBase):
    """A database that is prepared once for many exact searches.

    It keeps its own copy of the rows, which get no gradient, and a centred one in `scan_dtype`. A search filters by
    that, and scores the rows that survive from the originals. Do not change `rows` in place.

    Args:
      database: `[n, d]` of float32, float16, bfloat16, int8 or uint8. It may have no rows yet. A NumPy array goes to
        torch's default device.
      metric: "l2", "cosine" or "dot", as in `knn`.
      scan_dtype: "float16", or "int8", which halves the bytes that a search reads, and scores some more rows.

    >>> index = jkt.Index(torch.tensor([[0.0, 0.0], [3.0, 4.0]])).add(torch.tensor([[1.0, 0.0]]))
    >>> len(index), index.search(torch.tensor([3.0, 3.0]), 2).indices
    (3, tensor([1, 2]))
    """

    def __init__(
        self, database: Tensor | np.ndarray, metric: str = "l2", scan_dtype: torch.dtype | str = "float16"
    ) -> None:
        rows = _as_tensor(database, "database", torch.get_default_device()).detach()
        dtype = checked_scan_dtype(rows, metric, scan_dtype)
        frame = frame_of(TorchBackend(rows.device, None), rows, metric, dtype)
        self._metric, self._leaves = metric, _extended([], rows, frame, metric, dtype)

    def search(
        self,
        queries: Tensor | np.ndarray,
        k: int,
        mask: Tensor | np.ndarray | None = None,
        exclude: Tensor | np.ndarray | None = None,
        implementation: str | None = None,
    ) -> Neighbours:
        """Each query's k nearest rows, as `knn` on `rows` gives them. `mask` and `exclude` are as they are there."""
        rows, *others = self._leaves
        queries, mask, exclude = (
            host_arrays.from_numpy(x).to(rows.device) if isinstance(x, np.ndarray) else x
            for x in (queries, mask, exclude)
        )
        return replay.call(_search, queries, rows, mask, exclude, None, *others, k, self._metric, implementation)

    def add(self, rows: Tensor | np.ndarray) -> "Index":
        """A new index, with these rows `[n, d]` after the others and on their device. Only they are converted."""
        added = _as_tensor(rows, "rows", self.rows.device).detach().to(self.rows.device)
        self._check_added(added)
        if len(self) == 0:
            return Index(added, self.metric, self.scan_dtype)
        *leaves, frame = self._leaves
        return self._of(self.metric, _extended(leaves, added, frame, self.metric, self.scan_dtype))

    def to(self, device: Device) -> "Index":
        """The same index on a device."""
        return self._of(self.metric, Leaves(*(x.to(device=device) for x in self._leaves)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, whole or not at all, which either front end can load. It needs safetensors."""
        files.save(path, self.metric, Leaves(*map(host_arrays.to_numpy, self._leaves)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = None) -> "Index":
        """Reads a file that `save` wrote, onto a device or else torch's default one."""
        metric, leaves = files.load(path)
        on_host = cls._of(metric, Leaves(*map(host_arrays.from_numpy, leaves)))
        return on_host.to(torch.get_default_device() if device is None else device)


binding.bind(RULES)
_search = binding.public_body(INDEX_SEARCH, pack=Neighbours)
