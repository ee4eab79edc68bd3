"""The cache's folder: where it is, whether to trust it, and how files get into it."""

import contextlib
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from jax_kernels.runtime.errors import CacheWarning

TEMPORARY_PREFIX = ".jax-kernels-partial-"
# A lock only saves duplicate work. Past this long its holder is taken to hang, and we go on without it.
LOCK_SECONDS = 120

_warned: set[str] = set()


def warn_once(place: object, problem: str) -> None:
    if str(place) not in _warned:
        _warned.add(str(place))
        warnings.warn(f"jax-kernels: {problem}", CacheWarning, stacklevel=2)


def configured_folder() -> Path | None:
    """Where the environment puts the cache. None if it is turned off or there is no place for it."""
    if os.environ.get("JAX_KERNELS_CACHE", "").strip().lower() in ("0", "false", "no", "off"):
        return None
    if chosen := os.environ.get("JAX_KERNELS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "jax-kernels")
    warn_once("home", "there is no home folder, so kernels are not cached; set JAX_KERNELS_CACHE_DIR")
    return None


def open_to_all(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & stat.S_IWOTH)
    except OSError:
        return False


def cache_folder() -> Path | None:
    """The cache, unless it is off or unsafe: it holds code that will be run."""
    root = configured_folder()
    for folder in (root, root / "kernels") if root else ():
        if open_to_all(folder):
            warn_once(root, f"any user may write to {folder}, so it is not used as the cache; run chmod o-w on it")
            return None
    return root


def _make_private(folder: Path) -> None:
    if not folder.is_dir():
        _make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def publish(path: Path, content: bytes) -> None:
    """Writes a file so that a reader sees all of it or none."""
    _make_private(path.parent)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=TEMPORARY_PREFIX)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            # The folder keeps others out; a copy that its owner opens to them must be readable.
            os.fchmod(descriptor, 0o644)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """Holds a lock that dies with its process. Where none can be had, the body runs all the same."""
    lock = filelock.FileLock(root / "locks" / f"{name}.lock", timeout=LOCK_SECONDS)
    try:
        _make_private(root / "locks")
        lock.acquire()
    except (OSError, NotImplementedError) as error:
        warn_once(root, f"cannot lock the cache at {root} ({error}); kernels may be compiled more than once")
    try:
        yield
    finally:
        lock.release()
