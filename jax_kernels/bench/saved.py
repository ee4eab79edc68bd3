"""Arrays that users saved with NumPy, to be timed on in place of random ones."""

import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

SUFFIXES = (".npy", ".npz")


def _only_array(path: Path) -> np.ndarray:
    found = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(found, np.ndarray):
        return found
    with found:
        if len(found.files) != 1:
            raise ValueError(f"it must hold one array, and holds {', '.join(found.files) or 'none'}")
        return np.asarray(found[found.files[0]])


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
