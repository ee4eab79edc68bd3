"""A workload, which is one row of a benchmark, and how it is parsed from a suite's file or from flags."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_kernels.bench.case import DISTRIBUTIONS, Case
from jax_kernels.bench.cases import BENCHMARKS, activations, quantized
from jax_kernels.bench.saved import SUFFIXES, load_array

SUITE = Path(__file__).with_name("suite.toml")
MAX_SIZE = 2**31 - 1  # The kernels count rows and columns in 32 bits.

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")}
_DTYPES |= {name: name for name in ("int32", "uint32", "int8", "uint8")}
_DTYPES |= {"f32": "float32", "fp32": "float32", "bf16": "bfloat16", "f16": "float16", "fp16": "float16"}
_DTYPES |= {"fp8": "float8_e4m3fn", "e4m3": "float8_e4m3fn", "e4m3fn": "float8_e4m3fn", "e5m2": "float8_e5m2"}


@dataclasses.dataclass(frozen=True)
class Workload:
    """One operation with its sizes and options.

    Attributes:
      op: the operation's name.
      name: the row's name in tables and on the command line.
      settings: the value of each of the operation's sizes and options.
      must: the least speed-up over XLA and torch, below which the table marks the row as missed.
      folder: the folder of the row's suite, in which a saved array is looked for. Records leave it out.
      most: the longest time in microseconds, above which the table marks the row as missed.
    """

    op: str
    name: str
    settings: Mapping[str, Any]
    must: float | None = None
    folder: Path = dataclasses.field(default=Path(), compare=False)
    most: float | None = None

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    @property
    def shape(self) -> str:
        """The sizes, the dtype and any options that are not at their defaults, as text."""
        sizes, defaults = BENCHMARKS[self.op].sizes, BENCHMARKS[self.op].defaults
        changed = [key for key, value in defaults.items() if self[key] != value and key != "dtype"]
        notes = [key if self[key] is True else f"{key}={self[key]}".replace("=False", "=false") for key in changed]
        return " ".join([*(f"{key}={self[key]}" for key in sizes), self["dtype"], *notes])

    @property
    def default_name(self) -> str:
        """The name of a row that was given none, such as "64x50257x40"."""
        return "x".join(str(self[key]) for key in BENCHMARKS[self.op].sizes)

    def saved_array(self) -> np.ndarray | None:
        """The array in the file that `distribution` names by its path from `folder`, or None if it names no file."""
        if not (name := self.settings.get("distribution", "")).lower().endswith(SUFFIXES):
            return None
        return load_array(self.folder / Path(name).expanduser())

    def case(self) -> Case:
        return BENCHMARKS[self.op].case(self)

    def with_batch(self, size: int) -> "Workload":
        return self.with_settings(**{BENCHMARKS[self.op].batch_size_name: size})

    def with_settings(self, **settings: Any) -> "Workload":
        return dataclasses.replace(self, settings={**self.settings, **settings})


def _unknown_word_error(kind: str, word: str, known: Iterable[str]) -> ValueError:
    known = list(known)
    if suggestions := difflib.get_close_matches(word, known, 1):
        return ValueError(f"unknown {kind} {word!r}; did you mean {suggestions[0]!r}?")
    return ValueError(f"unknown {kind} {word!r}; choose from {', '.join(known)}")


def _normalized(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def parse_op(name: str) -> str:
    known = {op.replace("_", ""): op for op in BENCHMARKS}
    if (word := _normalized(name).replace("_", "")) not in known:
        raise _unknown_word_error("operation", name, BENCHMARKS)
    return known[word]


def _parse_setting(key: str, value: Any, default: Any, choices: Sequence[str]) -> Any:
    """Checks a setting's value and gives it in its canonical form.

    It must have the type of `default`, and if that is an integer it must be no smaller.
    """
    if key == "block":
        return quantized.block_text(value)
    if key == "weights" and isinstance(value, str):
        value = _DTYPES.get(_normalized(value), value)
    if choices and isinstance(value, bool):
        value = choices[0] if value else default
    if isinstance(value, float) and type(default) is int and value.is_integer():
        value = int(value)  # A suite may write a size as 1e6.
    if type(value) is int and type(default) is float:
        value = float(value)
    if type(value) is not type(default):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[type(default)]
        raise ValueError(f"{key} must be {wanted}, got {value!r}")
    if type(default) is int and value < default:
        raise ValueError(f"{key} must be at least {default}, got {value}")
    if type(default) is int and value > MAX_SIZE:
        raise ValueError(f"{key} must be at most 2**31 - 1 = {MAX_SIZE}, got {value}")
    if type(default) is float and not 0 <= value < math.inf:
        raise ValueError(f"{key} must be finite and at least 0, got {value}")
    if key == "dtype":
        if _normalized(value) not in _DTYPES:
            raise _unknown_word_error("dtype", value, dict.fromkeys(_DTYPES.values()))
        return _DTYPES[_normalized(value)]
    if choices and _normalized(value) not in (default, *choices):
        raise _unknown_word_error(key, value, filter(None, dict.fromkeys((default, *choices))))
    if key == "activation":
        return activations.canonical(_normalized(value))
    if key == "distribution" and not value.lower().endswith(SUFFIXES) and _normalized(value) not in DISTRIBUTIONS:
        raise _unknown_word_error("distribution", value, [*DISTRIBUTIONS, "FILE.npy"])
    return _normalized(value) if isinstance(value, str) and not value.lower().endswith(SUFFIXES) else value


def make_workload(op: str, row: Mapping[str, Any], folder: Path = Path()) -> Workload:
    """Builds a workload from a suite's row or from flags. Raises ValueError if a key or a value is wrong."""
    sizes, defaults = BENCHMARKS[op].sizes, BENCHMARKS[op].defaults
    defaults_and_sizes = dict.fromkeys(sizes, 1) | defaults  # A size has no default, but 1 gives its type and minimum.
    entries = {_normalized(key): value for key, value in row.items()}
    if len(entries) < len(row):
        raise ValueError(f"a key is given twice among {', '.join(row)}")
    name, thresholds = entries.pop("name", None), {key: entries.pop(key, None) for key in ("must", "most")}
    if unknown := [key for key in entries if key not in defaults_and_sizes]:
        raise _unknown_word_error(f"{op} key", unknown[0], [*defaults_and_sizes, "name", *thresholds])
    if missing := [key for key in sizes if key not in entries]:
        raise ValueError(f"{op} needs {', '.join(sizes)}; missing {', '.join(missing)}")
    for key, threshold in thresholds.items():
        if threshold is not None and (isinstance(threshold, bool) or not isinstance(threshold, int | float)):
            raise ValueError(f"{key} must be a number, got {threshold!r}")
    choices = {name: option.choices for name, option in BENCHMARKS[op].options.items()}
    settings = {
        key: _parse_setting(key, entries.get(key, default), default, choices.get(key, ()))
        for key, default in defaults_and_sizes.items()
    }
    if (size := BENCHMARKS[op].k_at_most) and settings["k"] > settings[size]:
        raise ValueError(f"k must be at most {size} = {settings[size]}, got {settings['k']}")
    if not BENCHMARKS[op].takes_integers and "int" in settings["dtype"]:
        raise ValueError(f"dtype must be a floating type for {op}, got {settings['dtype']}")
    quantized.check(settings)
    workload = Workload(op, "", settings, thresholds["must"], folder, thresholds["most"])
    return dataclasses.replace(workload, name=str(name or workload.default_name))


def load_suite(path: Path = SUITE) -> list[Workload]:
    workloads, location = [], ""
    try:
        for table, rows in tomllib.loads(path.read_text("utf-8-sig")).items():
            location = ""
            op = parse_op(table)
            for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
                location = f"{op} row {number}: "
                if not isinstance(row, dict):
                    size = BENCHMARKS[op].batch_size_name
                    raise ValueError(f"expected a table such as {{ {size} = 64, ... }}, got {row!r}")
                workloads.append(make_workload(op, row, path.parent))
    except ValueError as error:
        raise ValueError(f"{path}: {location}{error}") from None
    if not workloads:
        raise ValueError(f"{path}: there are no rows in it")
    return workloads
