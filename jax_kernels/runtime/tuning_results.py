"""Tuning results: for a GPU model, a kernel and a bucket of shapes, the configuration that won.

Each result is one JSON file in the cache's `tuning` folder, published by rename. So concurrent writers
lose nothing, with or without locks, and copying the files to another host merges the results.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_kernels.runtime.folder import cache_folder, publish, trouble, warn_once
from jax_kernels.runtime.target import Target
from jax_kernels.runtime.tunable import Call, Config, Tunable

FORMAT = 1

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
        result = json.loads(path.read_bytes())
        if result["format"] != FORMAT:
            raise ValueError(f"it has format {result['format']}, and this release reads format {FORMAT}")
        return {"config": result["config"], "timings": dict(result.get("timings", {}))}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError as error:
        warn_once(path.parents[1], trouble(path.parents[1], "read", error))
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        warn_once(path, f"the tuning result {path} is ignored: {error!r}")
        return None


def read(about: dict[str, Any]) -> dict[str, Any] | None:
    """The winning `config`, which is None if the default won, and the `timings` behind it."""
    root = cache_folder()
    return _unstored.get(_name(about)) or (read_file(root / "tuning" / _name(about)) if root else None)


def write(about: dict[str, Any], config: Any, timings: dict[str, Any]) -> None:
    result = {"format": FORMAT, **about, "config": config and dataclasses.asdict(config), "timings": timings}
    _unstored[_name(about)] = result
    if root := cache_folder():
        try:
            publish(root, f"tuning/{_name(about)}", json.dumps(result, indent=1).encode())
            del _unstored[_name(about)]
        except OSError as error:
            warn_once(root, f"{trouble(root, 'write to', error)}; tuning results are not kept")
    for forget in on_change:
        forget()


def tuned(tunable: Tunable[Config], call: Call, target: Target) -> Config | None:
    """The stored winner, if there is one and it is still a candidate for this very call."""
    result = read(subject(tunable, call, target))
    if not result or not result["config"]:
        return None
    candidates: Any = tunable.candidates(call, target)
    return next((config for config in candidates if dataclasses.asdict(config) == result["config"]), None)
