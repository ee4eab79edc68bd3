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


def _unsafe_part(root: Path) -> Path | None:
    return next(filter(open_to_all, (root, root / "kernels")), None)


def why_unused() -> str:
    """Why `cache_folder` gives None, with the remedy."""
    if (root := configured_folder()) and (unsafe := _unsafe_part(root)):
        return f"any user may write to {unsafe}, so it is not used as the cache; run chmod o-w on it"
    return "the cache is off; unset JAX_KERNELS_CACHE, or set JAX_KERNELS_CACHE_DIR"


def cache_folder() -> Path | None:
    """The cache, unless it is off or unsafe: it holds code that will be run."""
    root = configured_folder()
    if root and _unsafe_part(root):
        warn_once(root, why_unused())
        return None
    return root


def trouble(root: Path, action: str, error: OSError | NotImplementedError) -> str:
    """What went wrong with the cache, and for a lack of permission the remedy."""
    if not isinstance(error, PermissionError):
        return f"cannot {action} the cache at {root} ({error})"
    return (
        f"cannot {action} the cache at {root}: permission denied for {error.filename}. Its owner can let everyone "
        "read it with `chmod -R a+rX`, or let a group share it with `chmod -R g+rwX`; or set JAX_KERNELS_CACHE_DIR"
    )


def _make_private(folder: Path) -> None:
    if not folder.is_dir():
        _make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def subfolder(root: Path, name: str) -> Path:
    """Makes a folder in the cache. It is open to those that the cache's owner has opened the cache to."""
    folder = root / name
    _make_private(folder)
    outer, own = root.stat(), folder.stat()
    with contextlib.suppress(PermissionError):  # It belongs to another user.
        if outer.st_mode & stat.S_IRWXG and own.st_gid != outer.st_gid:
            os.chown(folder, -1, outer.st_gid)
        if lacking := outer.st_mode & 0o2075 & ~own.st_mode:
            folder.chmod(stat.S_IMODE(own.st_mode) | lacking)
    return folder


def _file_mode(root: Path) -> int:
    """The folder keeps others out, so a copy that its owner opens to them is readable at once."""
    return 0o644 | root.stat().st_mode & stat.S_IWGRP


def publish(root: Path, name: str, content: bytes) -> None:
    """Writes a file in the cache, so that a reader sees all of it or none."""
    descriptor, temporary = tempfile.mkstemp(dir=subfolder(root, os.path.dirname(name)), prefix=TEMPORARY_PREFIX)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            os.fchmod(descriptor, _file_mode(root))
        os.replace(temporary, root / name)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """Holds a lock that dies with its process. Where none can be had, the body runs all the same."""
    with contextlib.ExitStack() as held:
        try:
            path = subfolder(root, "locks") / f"{name}.lock"
            held.enter_context(filelock.FileLock(path, timeout=LOCK_SECONDS, mode=_file_mode(root)))
        except (OSError, NotImplementedError) as error:
            warn_once(root, f"{trouble(root, 'lock', error)}; kernels may be compiled more than once")
        yield
