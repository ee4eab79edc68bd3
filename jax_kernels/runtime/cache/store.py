"""Reads, writes and evicts the entries in a cache folder. Files that this package did not write are never touched."""

import contextlib
import dataclasses
import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from jax_kernels.runtime.cache.entry import Entry, compiler_of
from jax_kernels.runtime.cache.folder import TEMPORARY_PREFIX, describe_error, is_world_writable, publish, subfolder

DEFAULT_MAX_BYTES = 1 << 30
# Writing an entry takes milliseconds, so a partial file of this age has lost its writer.
_ABANDONED_SECONDS = 3600
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kernel")
_PARTIAL_NAME = re.compile(re.escape(TEMPORARY_PREFIX) + ".*")
_LOCK_NAME = re.compile(r"[0-9a-f]{3}\.lock")


@dataclasses.dataclass(frozen=True)
class CacheFile:
    path: Path
    size: int
    last_used: float  # the file's modification time, which `read` renews


def parse_size(text: str, name: str) -> int:
    """Parses a number of bytes. As in GNU's tools, 10G and 10GiB are powers of 1024, and 10GB is a power of 1000."""
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?b?)|b?)", text.strip().lower(), re.ASCII)):
        raise ValueError(f"{name} must be a size such as 500000000, 500MB or 10G, got {text!r}")
    number, prefix, unit = size.groups()
    base = 1000 if unit == "b" else 1024
    exponent = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**exponent)


def max_bytes() -> int:
    text = os.environ.get("JAX_KERNELS_CACHE_MAX_BYTES", "").strip()
    return parse_size(text, "JAX_KERNELS_CACHE_MAX_BYTES") if text else DEFAULT_MAX_BYTES


def entry_path(root: Path, key: str) -> Path:
    return root / "kernels" / f"{key}.kernel"


def lock_name(key: str) -> str:
    """The lock that guards a key. Keys share 4096 locks, so that lock files need never be removed while in use."""
    return key[:3]


def load(path: Path) -> Entry:
    """Reads an entry's file. Raises OSError or ValueError unless it is safe, undamaged and has the key in its name."""
    if is_world_writable(path):
        raise ValueError("any user may write to it")
    entry = Entry.from_bytes(path.read_bytes())
    if entry.key != path.stem:
        raise ValueError("it holds another kernel than its name says")
    return entry


def read(root: Path, key: str) -> Entry | None:
    """The entry for a key, which is marked as just used, or None if it is missing or damaged."""
    path = entry_path(root, key)
    try:
        entry = load(path)
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):  # A read-only cache can still be used.
        os.utime(path)
    return entry


def write(root: Path, entry: Entry) -> None:
    """Stores an entry, and evicts others to stay within the cache's limit.

    Raises OSError if it cannot, also for an entry that is above the limit by itself.
    """
    path, content, limit = entry_path(root, entry.key), entry.to_bytes(), max_bytes()
    if len(content) > limit:
        problem = f"the kernel takes {len(content):,} bytes, and JAX_KERNELS_CACHE_MAX_BYTES allows {limit:,}"
        raise OSError(errno.EFBIG, problem)
    if path.is_dir():
        remove(path)
    publish(root, str(path.relative_to(root)), content)
    prune(root, limit)


def propagate_permissions(root: Path) -> None:
    """Gives the existing subfolders any access that the cache's root has gained since they were made."""
    for name in ("kernels", "locks", "tuning"):
        if (root / name).is_dir():
            subfolder(root, name)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _scan(folder: Path, pattern: re.Pattern[str]) -> list[CacheFile]:
    files = []
    for name in filter(pattern.fullmatch, os.listdir(folder) if folder.is_dir() else ()):
        with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
            status = (folder / name).lstat()
            files.append(CacheFile(folder / name, status.st_size, status.st_mtime))
    return files


def entry_files(root: Path) -> list[CacheFile]:
    """Every entry's file, the most recently used first."""
    return sorted(_scan(root / "kernels", _ENTRY_NAME), key=lambda file: -file.last_used)


def compilers(root: Path) -> Iterator[str]:
    """Yields each distinct compiler version that built an entry in the cache."""
    seen = set()
    for path in (root / "kernels").glob("*.kernel") if os.access(root / "kernels", os.R_OK) else ():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
            if (compiler := compiler_of(file)) not in seen:
                seen.add(compiler)
                yield compiler


def why_unreadable(root: Path) -> str | None:
    """Why this user cannot read the entries, with the remedy; or None if they can."""
    try:
        for file in entry_files(root):
            file.path.open("rb").close()
    except PermissionError as error:
        return describe_error(root, "read", error)
    except OSError:  # A damaged entry is only a miss.
        pass
    return None


def _partial_files(root: Path) -> list[CacheFile]:
    """The files that are being written, or whose writers were killed."""
    return [file for folder in (root, root / "kernels", root / "tuning") for file in _scan(folder, _PARTIAL_NAME)]


def prune(root: Path, limit: int) -> list[CacheFile]:
    """Removes the least recently used entries until the rest fit in `limit` bytes, and returns the removed files."""
    for partial in _partial_files(root):
        if partial.last_used < time.time() - _ABANDONED_SECONDS:
            remove(partial.path)
    total, removed = 0, []
    for file in entry_files(root):
        total += file.size
        if total > limit:
            remove(file.path)
            removed.append(file)
    return removed


def clear(root: Path) -> list[CacheFile]:
    """Removes every entry, and returns them. Tuning results stay."""
    for file in (*_scan(root / "locks", _LOCK_NAME), *_partial_files(root)):
        remove(file.path)
    return prune(root, -1)
