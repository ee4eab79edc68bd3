"""The command `jax-kernels cache`."""

import datetime
from typing import Annotated, Any

import typer

from jax_kernels.cli.output import Json, print_json, print_table
from jax_kernels.runtime.cache import store
from jax_kernels.runtime.cache.folder import configured_folder
from jax_kernels.runtime.errors import KernelError

_ACTIONS = ("list", "verify", "prune", "clear")
_EMPTY_COLUMNS = {"arch": "", "machine": "", "compiler": "", "kernel": ""}


def _describe(file: store.CacheFile) -> dict[str, Any]:
    used = datetime.datetime.fromtimestamp(file.last_used).isoformat(" ", "minutes")
    row = {"key": file.path.stem[:12], "bytes": file.size, "used": used}
    try:
        entry = store.load(file.path)
    except (OSError, ValueError) as error:
        return row | _EMPTY_COLUMNS | {"fault": str(error)}
    built_for = {"arch": entry.arch, "machine": entry.machine, "compiler": entry.compiler}
    return row | built_for | {"kernel": str(entry.spec), "fault": ""}


def cache(
    action: Annotated[str, typer.Argument(help="list, verify, prune or clear.")] = "list",
    max_bytes: Annotated[
        str | None, typer.Option(help="What prune leaves, such as 500MB. By default, the cache's limit.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List, verify, prune or clear the compiled kernels. Tuning results and other files are never removed.

    \b
    Examples:
      jax-kernels cache verify
      jax-kernels cache prune --max-bytes 10MB
    """
    action, root = action.lower(), configured_folder()
    if action not in _ACTIONS:
        raise ValueError(f"the action must be one of {', '.join(_ACTIONS)}, got {action!r}")
    if max_bytes is not None and action != "prune":
        raise ValueError(f"--max-bytes goes with prune, not with {action}")
    if not root:
        raise ValueError("the cache is off; unset JAX_KERNELS_CACHE, or set JAX_KERNELS_CACHE_DIR")
    if denied := store.why_unreadable(root):
        raise KernelError(denied)
    files = store.entry_files(root)
    rows = [_describe(file) for file in files]
    if action == "prune":
        limit = store.max_bytes() if max_bytes is None else store.parse_size(max_bytes, "--max-bytes")
        for file, row in zip(files, rows, strict=True):
            if row["fault"]:
                store.remove(file.path)
        store.prune(root, limit)
    elif action == "clear":
        store.clear(root)
    remaining = store.entry_files(root)
    faulty = [row for row in rows if row["fault"]]
    size, removed = sum(file.size for file in remaining), max(0, len(rows) - len(remaining))
    if action == "list":
        shown, outcome = rows, ""
    elif action == "verify":
        shown, outcome = faulty, f"; {len(faulty)} damaged"
    else:
        shown, outcome = [], f"; {removed} removed"
    if as_json:
        print_json(
            {"folder": str(root), "kernels": len(remaining), "bytes": size, "removed": removed, "entries": shown}
        )
    else:
        print_table([{key: cell for key, cell in row.items() if faulty or key != "fault"} for row in shown])
        print(f"{len(remaining)} kernels, {size / 1e6:.1f} MB, in {root}{outcome}")
    if action == "verify" and faulty:
        raise typer.Exit(1)
