"""Stored tuning results, each of which holds the fastest configuration of one kernel for one kind of call.

A tuning result applies to one GPU model, and to all sizes up to the next power of two.

Each result is one JSON file in the cache's `tuning` folder, published by rename. So concurrent writers
lose nothing, with or without locks, and copying the files to another host merges the results.

A file's name is a digest of the result's key: its GPU, kernel, input types and options. Options and configurations may
gain fields that have defaults: a result that was stored before a field existed holds for the calls that leave it at
its default. Renaming a field or a kernel takes a new format (migration.py).
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax_kernels.runtime.cache.folder import cache_folder, describe_error, publish, warn_once
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Config, Tunable
from jax_kernels.runtime.tuning.migration import FORMAT, upgraded

# Called whenever a result is written. Each front end adds a function that drops the plans that it has memoised.
on_change: list[Callable[[], None]] = []
# The results that could not be written to disk, by file name. They still apply within this process.
_unstored: dict[str, dict[str, Any]] = {}


def _next_power_of_two(size: int | None) -> int | None:
    """Rounds a size up to a power of two, so that similar sizes share a result. None and 0 stay as they are."""
    return size and 1 << math.ceil(math.log2(size))


def result_key(tunable: Tunable[Any], call: Call, target: Target) -> dict[str, Any]:
    """The key of a call's tuning result: its GPU, its kernel, its rounded input types and the options that matter."""
    call = tunable.tuned_as(call)
    options = dataclasses.asdict(call.options) if call.options else {}
    return {
        "gpu": target.card,
        "kernel": tunable.tuned_under or tunable.name,
        "inputs": [{"dtype": x.dtype, "shape": [_next_power_of_two(size) for size in x.shape]} for x in call.inputs],
        "options": {name: value for name, value in options.items() if name not in tunable.untimed},
    }


def _file_name(key: dict[str, Any]) -> str:
    return f"{key['kernel']}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]}.json"


def read_file(path: Path) -> dict[str, Any] | None:
    """The result in a file, or None if there is none. A file that is damaged or unreadable also gives a warning."""
    try:
        result = upgraded(json.loads(path.read_bytes()))
        return {"overrules": False, **result, "config": result["config"], "timings": dict(result.get("timings", {}))}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError as error:
        warn_once(path.parents[1], describe_error(path.parents[1], "read", error))
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        warn_once(path, f"the tuning result {path} is ignored: {error!r}")
        return None


def _matches_stored(stored: Any, value: Any, fields: Mapping[str, Any]) -> bool:
    """Whether the stored fields of a dataclass match the instance `value`, whose current fields are `fields`.

    A field that was not stored must be at its default.
    """
    current = json.loads(json.dumps(fields))
    if not isinstance(stored, dict) or any(key not in current or current[key] != stored[key] for key in stored):
        return False
    if not (added_names := current.keys() - stored.keys()):
        return True
    added = [field for field in dataclasses.fields(value) if field.name in added_names]
    defaults = [field.default_factory() if callable(field.default_factory) else field.default for field in added]
    return [getattr(value, field.name) for field in added] == defaults


@functools.lru_cache(maxsize=64)
def _index(folder: Path, modified: int) -> dict[tuple[str, str], list[tuple[str, Any, Path]]]:
    """Maps a kernel's name and input types to the GPU, options and path of each result for them.

    It finds results whose file names differ from the current ones, such as those of an earlier format. `modified` is
    the folder's modification time, which only serves to invalidate the memoised index.
    """
    index: dict[tuple[str, str], list[tuple[str, Any, Path]]] = {}
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            result = upgraded(json.loads(path.read_bytes()))
            kernel_and_inputs = result["kernel"], json.dumps(result["inputs"])
            index.setdefault(kernel_and_inputs, []).append((str(result["gpu"]), result["options"], path))
    return index


def read(tunable: Tunable[Any], call: Call, target: Target) -> dict[str, Any] | None:
    """The tuning result for a call, or None if there is none.

    It has the winning `config`, which is None if the default won, the `timings` behind it, and whether it `overrules`
    the kernel's expectation that the framework's own version is faster.
    """
    key, root = result_key(tunable, call, target), cache_folder()
    name = _file_name(key)
    if result := _unstored.get(name):
        return result
    if not root:
        return None
    if result := read_file(root / "tuning" / name):
        return result
    with contextlib.suppress(OSError):
        index = _index(root / "tuning", (root / "tuning").stat().st_mtime_ns)
        for gpu, options, path in index.get((key["kernel"], json.dumps(key["inputs"])), ()):
            if target.is_card(gpu) and _matches_stored(options, tunable.tuned_as(call).options, key["options"]):
                return read_file(path)
    return None


def write(key: dict[str, Any], config: Any, timings: dict[str, Any], overrules: bool = False) -> None:
    """Stores a result under the key that `result_key` gives. `read` describes its fields."""
    name, winner = _file_name(key), dataclasses.asdict(config) if config else None
    result = {"format": FORMAT, **key, "config": winner, "timings": timings, "overrules": overrules}
    _unstored[name] = result
    if root := cache_folder():
        try:
            publish(root, f"tuning/{name}", json.dumps(result, indent=1).encode())
            _unstored.pop(name, None)
        except OSError as error:
            warn_once(root, f"{describe_error(root, 'write to', error)}; tuning results are not kept")
    for callback in on_change:
        callback()


def digest() -> str:
    """A digest of all tuning results, which changes whenever any of them does."""
    files = sorted((root / "tuning").glob("*.json")) if (root := cache_folder()) else []
    return hashlib.sha256(json.dumps([_unstored, *map(read_file, files)]).encode()).hexdigest()


def overrules(tunable: Tunable[Any], call: Call, target: Target) -> bool:
    """Whether tuning found the kernel faster than the framework's own version, which was expected to win."""
    return (read(tunable, call, target) or {}).get("overrules") is True


def tuned(tunable: Tunable[Config], call: Call, target: Target) -> Config | None:
    """The stored winner, if there is one and it is still a candidate for this very call."""
    result = read(tunable, call, target)
    if not result or not result["config"]:
        return None
    candidates: Any = tunable.candidates(call, target)
    for config in candidates:
        if _matches_stored(result["config"], config, dataclasses.asdict(config)):
            return config
    return None
