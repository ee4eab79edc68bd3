"""The files of a checkpoint: its config, and its tensors, which are read one at a time."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow dtypes.
import numpy as np

Json = dict[str, Any]

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Repositories often hold the same weights in other layouts too, which these patterns leave out.
_DOWNLOADED = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "model*.safetensors*",
    "gptq_model*.safetensors*",
)
PACKED_FP4 = "float4_e2m1fn_x2"  # It is read as uint8.
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": PACKED_FP4,
}


class Entry(NamedTuple):
    """Where a tensor is stored, and its type."""

    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        """Reads the tensor from the file's bytes, because safetensors' NumPy reader fails on fp8."""
        if self.dtype not in _DTYPES.values():
            raise ValueError(f"its dtype is {self.dtype}, which is not supported")
        dtype = np.dtype("uint8" if self.dtype == PACKED_FP4 else self.dtype)
        data = np.fromfile(self.file, np.uint8, math.prod(self.shape) * dtype.itemsize, offset=self.offset)
        return data.view(dtype).reshape(self.shape)


def _read_json(file: Path) -> Json:
    try:
        found = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{file} must hold a JSON object, got {found!r:.60}")
    return found


def _entries_of(file: Path) -> dict[str, Entry]:
    import safetensors

    try:
        safetensors.safe_open(file, "numpy")  # This checks the header, and that the file holds all that it lists.
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged, incomplete, or not a safetensors file: {error}") from None
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    entries = {}
    for name, each in header.items():
        dtype, shape = _DTYPES.get(each["dtype"], each["dtype"]), tuple(each["shape"])
        if dtype == PACKED_FP4:
            shape = (*shape[:-1], shape[-1] // 2)
        entries[name] = Entry(file, start + each["data_offsets"][0], dtype, shape)
    return entries


def _indexed_entries(index: Path) -> dict[str, Entry]:
    files = _read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(x, str) and Path(x).name == x for x in files.values()):
        raise ValueError(f"{index} must have a weight_map from each tensor's name to that of a file in its folder")
    held = {file: _entries_of(index.with_name(file)) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in held[file]:
            raise ValueError(f"{index} lists {name} in {file}, which lacks it")
    # As in transformers, a tensor that the index does not list is read too.
    unlisted = {name: entry for entries in held.values() for name, entry in entries.items()}
    return unlisted | {name: held[file][name] for name, file in files.items()}


def _entries_in(folder: Path) -> dict[str, Entry]:
    if (folder / _SINGLE_FILE).exists():
        return _entries_of(folder / _SINGLE_FILE)
    if (folder / _INDEX).exists():
        return _indexed_entries(folder / _INDEX)
    # macOS leaves a hidden file of metadata beside each file that it copies.
    files = sorted(folder.glob("[!.]*.safetensors"))
    if len(files) == 1 and "-of-" not in files[0].name:  # AutoGPTQ names its one file after its settings.
        return _entries_of(files[0])
    found = ", ".join(file.name for file in files) or "no safetensors file"
    raise FileNotFoundError(f"{folder} must have {_SINGLE_FILE} or {_INDEX}, and has {found}")


def local_folder(folder_or_hub_name: str | os.PathLike[str], revision: str | None, **download: Any) -> Path:
    """The folder of that name if there is one, and otherwise a download of that repository.

    `download` has further keywords of `snapshot_download`.
    """
    if (folder := Path(folder_or_hub_name).expanduser()).is_dir():
        if revision is not None:
            raise ValueError(f"revision is for a name on the Hub, and {folder} is a folder")
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{folder} is a file. Pass the folder that holds it and its config.json")
    if not isinstance(folder_or_hub_name, str) or folder_or_hub_name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no folder {folder}")
    import huggingface_hub

    options = {"revision": revision, "allow_patterns": [*_DOWNLOADED], **download}
    return Path(huggingface_hub.snapshot_download(folder_or_hub_name, **options))


def _quantization_in(folder: Path) -> Json | None:
    config = _read_json(folder / "config.json")
    for section in (config, config.get("text_config") or {}):
        if found := section.get("quantization_config") or section.get("compression_config"):
            if not isinstance(found, dict):
                raise ValueError(f"quantization_config must be a JSON object, got {found!r:.60}")
            return found
    if (own := folder / "quantize_config.json").exists():  # AutoGPTQ writes this.
        return {"quant_method": "gptq"} | _read_json(own)
    return None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose headers and config have been read, and none of whose tensors has."""

    entries: dict[str, Entry]
    quantization: Json | None  # the config's `quantization_config`

    @classmethod
    def open(cls, folder_or_hub_name: str | os.PathLike[str], revision: str | None = None) -> Self:
        folder = local_folder(folder_or_hub_name, revision)
        return cls(_entries_in(folder), _quantization_in(folder))
