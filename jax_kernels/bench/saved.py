"""Loads arrays that users saved with NumPy, which a benchmark can take as its data in place of random values."""

import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

SUFFIXES = (".npy", ".npz")


def _only_array(path: Path) -> np.ndarray:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        if len(loaded.files) != 1:
            raise ValueError(f"it must hold one array, and holds {', '.join(loaded.files) or 'none'}")
        return np.asarray(loaded[loaded.files[0]])


def load_array(path: Path) -> np.ndarray:
    """The real numbers in a .npy file, or in a .npz file of one array. Raises ValueError, naming the file."""
    try:
        x = _only_array(path)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as an array: {error}") from None
    if x.dtype == np.dtype("V2"):  # This is how NumPy saves bfloat16, for which its format has no name.
        x = x.view(ml_dtypes.bfloat16)
    elif x.dtype.kind not in "biuf":
        raise ValueError(f"{path} must hold real numbers, such as float32 or bfloat16, and holds {x.dtype}")
    if not x.size:
        raise ValueError(f"{path} holds an empty array")
    return x
