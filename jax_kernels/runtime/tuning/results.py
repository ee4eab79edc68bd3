"""Tuning results: for a GPU model, a kernel and a bucket of shapes, the configuration that won.

Each result is one JSON file in the cache's `tuning` folder, published by rename. So concurrent writers
lose nothing, with or without locks, and copying the files to another host merges the results.

A file's name is a digest of what the result is about. Options and configurations may gain fields that have defaults:
a result that was stored before a field existed holds for the calls that leave it at its default. Renaming a field
or a kernel takes a new format (migration.py).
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

from jax_kernels.runtime.cache.folder import cache_folder, publish, trouble, warn_once
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Config, Tunable
from jax_kernels.runtime.tuning.migration import FORMAT, upgraded

# Front ends add to these a function that drops the plans they remember.
on_change: list[Callable[[], None]] = []
# Results that this process could not store still hold within it.
_unstored: dict[str, dict[str, Any]] = {}


def _bucket(size: int | None) -> int | None:
    """Sizes above one power of two, up to the next, share a result."""
    return size and 1 << math.ceil(math.log2(size))


def subject(tunable: Tunable[Any], call: Call, target: Target) -> dict[str, Any]:
    """What a result is about."""
    options = dataclasses.asdict(call.options) if call.options else {}
    return {
        "gpu": target.card,
        "kernel": tunable.name,
        "inputs": [{"dtype": x.dtype, "shape": [_bucket(size) for size in x.shape]} for x in call.inputs],
        "options": {key: value for key, value in options.items() if key not in tunable.untimed},
    }


def _name(about: dict[str, Any]) -> str:
    return f"{about['kernel']}-{hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:24]}.json"


def read_file(path: Path) -> dict[str, Any] | None:
    try:
        result = upgraded(json.loads(path.read_bytes()))
        return {"overrules": False, **result, "config": result["config"], "timings": dict(result.get("timings", {}))}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError as error:
        warn_once(path.parents[1], trouble(path.parents[1], "read", error))
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        warn_once(path, f"the tuning result {path} is ignored: {error!r}")
        return None


def _stands_for(stored: Any, value: Any, fields: Mapping[str, Any]) -> bool:
    """Whether what was stored of a dataclass equals its `fields` now. Any other field must be at its default."""
    now = json.loads(json.dumps(fields))
    if not isinstance(stored, dict) or any(key not in now or now[key] != stored[key] for key in stored):
        return False
    added = [field for field in dataclasses.fields(value) if field.name in now.keys() - stored.keys()] if now else []
    defaults = [field.default_factory() if callable(field.default_factory) else field.default for field in added]
    return [getattr(value, field.name) for field in added] == defaults


@functools.lru_cache(maxsize=64)
def _index(folder: Path, modified: int) -> dict[tuple[str, str], list[tuple[str, Any, Path]]]:
    """Lists the files with their GPUs and options, by their kernels and inputs. `modified` is the folder's time."""
    found: dict[tuple[str, str], list[tuple[str, Any, Path]]] = {}
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            result = upgraded(json.loads(path.read_bytes()))
            key = result["kernel"], json.dumps(result["inputs"])
            found.setdefault(key, []).append((str(result["gpu"]), result["options"], path))
    return found


def read(tunable: Tunable[Any], call: Call, target: Target) -> dict[str, Any] | None:
    """The result for a call.

    It has the winning `config`, which is None if the default won, the `timings` behind it, and whether it `overrules`
    the kernel's expectation that the framework's own version is faster.
    """
    about, root = subject(tunable, call, target), cache_folder()
    if (result := _unstored.get(_name(about))) or not root or (result := read_file(root / "tuning" / _name(about))):
        return result
    with contextlib.suppress(OSError):
        index = _index(root / "tuning", (root / "tuning").stat().st_mtime_ns)
        for gpu, options, path in index.get((tunable.name, json.dumps(about["inputs"])), ()):
            if target.is_card(gpu) and _stands_for(options, call.options, about["options"]):
                return read_file(path)
    return None


def write(about: dict[str, Any], config: Any, timings: dict[str, Any], overrules: bool = False) -> None:
    result = {"format": FORMAT, **about, "config": config and dataclasses.asdict(config), "timings": timings}
    _unstored[_name(about)] = result = result | {"overrules": overrules}
    if root := cache_folder():
        try:
            publish(root, f"tuning/{_name(about)}", json.dumps(result, indent=1).encode())
            del _unstored[_name(about)]
        except OSError as error:
            warn_once(root, f"{trouble(root, 'write to', error)}; tuning results are not kept")
    for forget in on_change:
        forget()


def digest() -> str:
    """It changes whenever any result does."""
    files = sorted((root / "tuning").glob("*.json")) if (root := cache_folder()) else []
    return hashlib.sha256(json.dumps([_unstored, *map(read_file, files)]).encode()).hexdigest()


def overrules(tunable: Tunable[Any], call: Call, target: Target) -> bool:
    return (read(tunable, call, target) or {}).get("overrules") is True


def tuned(tunable: Tunable[Config], call: Call, target: Target) -> Config | None:
    """The stored winner, if there is one and it is still a candidate for this very call."""
    result = read(tunable, call, target)
    if not result or not result["config"]:
        return None
    candidates: Any = tunable.candidates(call, target)
    return next((each for each in candidates if _stands_for(result["config"], each, dataclasses.asdict(each))), None)
