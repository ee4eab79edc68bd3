"""An Index's file. It is safetensors, with a tensor for each leaf, and its metadata has the version and the metric.

A wrong number in the copy would lose neighbours without a sign, so the metadata also has a checksum of all of that.
"""

import os
import tempfile
import zlib
from pathlib import Path

import numpy as np

from jax_kernels.operations.index.base import Leaves

VERSION = 1
_VERSION_KEY = "jax_kernels_index"


def _checksum(metric: str, leaves: Leaves) -> str:
    total = zlib.crc32(repr((metric, [(x.dtype.name, x.shape) for x in leaves])).encode())
    for x in leaves:
        total = zlib.crc32(x.reshape(-1).view(np.uint8), total)
    return f"{total:08x}"


def save(path: str | os.PathLike[str], metric: str, leaves: Leaves) -> None:
    """Writes NumPy arrays beside the file, and then renames that. So a failure leaves an earlier file as it was."""
    import safetensors.numpy

    file, leaves = Path(path).resolve(), Leaves(*map(np.ascontiguousarray, leaves))
    if not file.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {file.parent}")
    metadata = {_VERSION_KEY: str(VERSION), "metric": metric, "crc32": _checksum(metric, leaves)}
    with tempfile.TemporaryDirectory(prefix=".index-", dir=file.parent) as folder:
        (written := Path(folder, "index")).touch()
        mode = (file if file.exists() else written).stat().st_mode  # safetensors would make the file private.
        try:
            safetensors.numpy.save_file(leaves._asdict(), written, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save {path}: {error}") from None
        with written.open("rb") as stream:
            os.fsync(stream.fileno())
        written.chmod(mode & 0o666)
        written.replace(file)


def load(path: str | os.PathLike[str]) -> tuple[str, Leaves]:
    """Gives the metric, and the leaves as NumPy arrays."""
    import safetensors

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get(_VERSION_KEY)) is None:
                raise ValueError(f"{path} is a safetensors file, but Index.save did not write it")
            if version != str(VERSION):
                raise ValueError(
                    f"{path} is an index of format {version}, and this release reads format {VERSION}. "
                    "Upgrade jax-kernels"
                )
            leaves = Leaves(*map(file.get_tensor, Leaves._fields))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, incomplete, or not an index: {error}") from None
    if metadata.get("crc32") != _checksum(metric := metadata.get("metric", ""), leaves):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return metric, leaves
