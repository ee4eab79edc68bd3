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
LOCK_TIMEOUT_SECONDS = 120

# The permissions that a subfolder takes from the cache's root. Write access for other users is never among them.
_INHERITED_MODE = stat.S_ISGID | stat.S_IRWXG | stat.S_IROTH | stat.S_IXOTH

_warned: set[str] = set()


def warn_once(subject: object, problem: str) -> None:
    """Issues a CacheWarning, unless this process has already warned about the same subject, such as a path."""
    if str(subject) not in _warned:
        _warned.add(str(subject))
        warnings.warn(f"jax-kernels: {problem}", CacheWarning, stacklevel=2)


def configured_folder() -> Path | None:
    """The folder that the environment names for the cache, or None if the cache is off or has no home folder."""
    if os.environ.get("JAX_KERNELS_CACHE", "").strip().lower() in ("0", "false", "no", "off"):
        return None
    if chosen := os.environ.get("JAX_KERNELS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "jax-kernels")
    warn_once("home", "there is no home folder, so kernels are not cached; set JAX_KERNELS_CACHE_DIR")
    return None


def is_world_writable(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & stat.S_IWOTH)
    except OSError:
        return False


def _world_writable_folder(root: Path) -> Path | None:
    return next(filter(is_world_writable, (root, root / "kernels")), None)


def why_unused() -> str:
    """Why `cache_folder` gives None, with the remedy."""
    if (root := configured_folder()) and (unsafe := _world_writable_folder(root)):
        return f"any user may write to {unsafe}, so it is not used as the cache; run chmod o-w on it"
    return "the cache is off; unset JAX_KERNELS_CACHE, or set JAX_KERNELS_CACHE_DIR"


def cache_folder() -> Path | None:
    """The cache's folder, or None if the cache is off or any user may write to it: it holds code that will be run."""
    root = configured_folder()
    if root and _world_writable_folder(root):
        warn_once(root, why_unused())
        return None
    return root


def describe_error(root: Path, action: str, error: OSError | NotImplementedError) -> str:
    """A message that says which action on the cache failed and why, with the remedy if permission was denied."""
    if not isinstance(error, PermissionError):
        return f"cannot {action} the cache at {root} ({error})"
    return (
        f"cannot {action} the cache at {root}: permission denied for {error.filename}. Its owner can let everyone "
        "read it with `chmod -R a+rX`, or let a group share it with `chmod -R g+rwX`; or set JAX_KERNELS_CACHE_DIR"
    )


def _make_private_folders(folder: Path) -> None:
    if not folder.is_dir():
        _make_private_folders(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def subfolder(root: Path, name: str) -> Path:
    """Makes a folder in the cache, and extends to it the access that the cache's root gives its group and others.

    Other users never get permission to write.
    """
    folder = root / name
    _make_private_folders(folder)
    root_status, status = root.stat(), folder.stat()
    with contextlib.suppress(PermissionError):  # It belongs to another user.
        if root_status.st_mode & stat.S_IRWXG and status.st_gid != root_status.st_gid:
            os.chown(folder, -1, root_status.st_gid)
        if missing_bits := root_status.st_mode & _INHERITED_MODE & ~status.st_mode:
            folder.chmod(stat.S_IMODE(status.st_mode) | missing_bits)
    return folder


def _file_mode(root: Path) -> int:
    """The mode of a file in the cache: all may read it, and the group may write it if it may write to the root.

    It is the folders that keep other users out. So once the owner opens them, or a copy of them, the files are readable
    with no further step.
    """
    return 0o644 | (root.stat().st_mode & stat.S_IWGRP)


def publish(root: Path, name: str, content: bytes) -> None:
    """Writes a file in the cache by an atomic rename, so that a reader sees all of it or none."""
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
    """Holds a file lock, which is released if the process dies. If locking fails, the body runs all the same."""
    with contextlib.ExitStack() as stack:
        try:
            path = subfolder(root, "locks") / f"{name}.lock"
            stack.enter_context(filelock.FileLock(path, timeout=LOCK_TIMEOUT_SECONDS, mode=_file_mode(root)))
        except (OSError, NotImplementedError) as error:
            warn_once(root, f"{describe_error(root, 'lock', error)}; kernels may be compiled more than once")
        yield
