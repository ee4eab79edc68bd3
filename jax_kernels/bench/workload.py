"""A row of a benchmark, and the files and flags that describe rows."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_kernels.bench.case import DISTRIBUTIONS, Case
from jax_kernels.bench.cases import BENCHMARKS, quantized
from jax_kernels.bench.saved import SUFFIXES, load_array
from jax_kernels.operations.core import checks

SUITE = Path(__file__).with_name("suite.toml")
MAX_SIZE = 2**31 - 1  # The kernels count rows and columns in 32 bits.

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int32", "uint32")}
_DTYPES |= {"f32": "float32", "fp32": "float32", "bf16": "bfloat16", "f16": "float16", "fp16": "float16"}
_DTYPES |= {"fp8": "float8_e4m3fn", "e4m3": "float8_e4m3fn", "e4m3fn": "float8_e4m3fn", "e5m2": "float8_e5m2"}


@dataclasses.dataclass(frozen=True)
class Workload:
    op: str
    name: str
    settings: Mapping[str, Any]
    must: float | None = None
    folder: Path = dataclasses.field(default=Path(), compare=False)  # of its suite; records leave it out
    most: float | None = None  # the microseconds that we aim to stay within

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    @property
    def shape(self) -> str:
        sizes, defaults = BENCHMARKS[self.op].sizes, BENCHMARKS[self.op].defaults
        changed = [key for key, value in defaults.items() if self[key] != value and key != "dtype"]
        notes = [key if self[key] is True else f"{key}={self[key]}".replace("=False", "=false") for key in changed]
        return " ".join([*(f"{key}={self[key]}" for key in sizes), self["dtype"], *notes])

    @property
    def sizes(self) -> str:
        """The name of a row that was given none."""
        return "x".join(str(self[key]) for key in BENCHMARKS[self.op].sizes)

    def saved_array(self) -> np.ndarray | None:
        """What the row's file holds, if it names one. Release 0.1.0 looked in the working folder, so that is next."""
        if not (name := self.settings.get("distribution", "")).lower().endswith(SUFFIXES):
            return None
        places = [folder / Path(name).expanduser() for folder in (self.folder, Path())]
        return load_array(next(filter(Path.exists, places), places[0]))

    def case(self) -> Case:
        return BENCHMARKS[self.op].case(self)

    def with_batch(self, size: int) -> "Workload":
        return self.changed(**{BENCHMARKS[self.op].batch: size})

    def changed(self, **settings: Any) -> "Workload":
        return dataclasses.replace(self, settings={**self.settings, **settings})


def _unknown(kind: str, word: str, known: Iterable[str]) -> ValueError:
    known = list(known)
    near = difflib.get_close_matches(word, known, 1)
    return ValueError(
        f"unknown {kind} {word!r}; " + (f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}")
    )


def _word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def parse_op(name: str) -> str:
    known = {op.replace("_", ""): op for op in BENCHMARKS}
    if (word := _word(name).replace("_", "")) not in known:
        raise _unknown("operation", name, BENCHMARKS)
    return known[word]


def _setting(key: str, value: Any, like: Any, choices: Sequence[str]) -> Any:
    if key == "block":
        return quantized.block_text(value)
    if key == "weights" and isinstance(value, str):
        value = _DTYPES.get(_word(value), value)
    if choices and isinstance(value, bool):
        value = choices[0] if value else like
    if isinstance(value, float) and type(like) is int and value.is_integer():
        value = int(value)  # as in 1e6
    if type(value) is int and type(like) is float:
        value = float(value)
    if type(value) is not type(like):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[type(like)]
        raise ValueError(f"{key} must be {wanted}, got {value!r}")
    if type(like) is int and value < like:
        raise ValueError(f"{key} must be at least {like}, got {value}")
    if type(like) is int and value > MAX_SIZE:
        raise ValueError(f"{key} must be at most 2**31 - 1 = {MAX_SIZE}, got {value}")
    if type(like) is float and not 0 <= value < math.inf:
        raise ValueError(f"{key} must be finite and at least 0, got {value}")
    if key == "dtype":
        if _word(value) not in _DTYPES:
            raise _unknown("dtype", value, dict.fromkeys(_DTYPES.values()))
        return _DTYPES[_word(value)]
    if choices and _word(value) not in (like, *choices):
        raise _unknown(key, value, filter(None, dict.fromkeys((like, *choices))))
    if key == "activation":
        checks.activation(_word(value) or None)
    if key == "distribution" and not value.lower().endswith(SUFFIXES) and _word(value) not in DISTRIBUTIONS:
        raise _unknown("distribution", value, [*DISTRIBUTIONS, "FILE.npy"])
    return _word(value) if isinstance(value, str) and not value.lower().endswith(SUFFIXES) else value


def make_workload(op: str, row: Mapping[str, Any], folder: Path = Path()) -> Workload:
    sizes, defaults = BENCHMARKS[op].sizes, BENCHMARKS[op].defaults
    likes = dict.fromkeys(sizes, 1) | defaults
    given = {_word(key): value for key, value in row.items()}
    if len(given) < len(row):
        raise ValueError(f"a key is given twice among {', '.join(row)}")
    name, aims = given.pop("name", None), {key: given.pop(key, None) for key in ("must", "most")}
    for key in given.keys() - likes.keys():
        raise _unknown(f"{op} key", key, [*likes, "name", *aims])
    if missing := [key for key in sizes if key not in given]:
        raise ValueError(f"{op} needs {', '.join(sizes)}; missing {', '.join(missing)}")
    for key, aim in aims.items():
        if aim is not None and (isinstance(aim, bool) or not isinstance(aim, int | float)):
            raise ValueError(f"{key} must be a number, got {aim!r}")
    choices = {name: key.choices for name, key in BENCHMARKS[op].keys.items()}
    settings = {key: _setting(key, given.get(key, like), like, choices.get(key, ())) for key, like in likes.items()}
    if (size := BENCHMARKS[op].k_among) and settings["k"] > settings[size]:
        raise ValueError(f"k must be at most {size} = {settings[size]}, got {settings['k']}")
    if not BENCHMARKS[op].takes_integers and "int" in settings["dtype"]:
        raise ValueError(f"dtype must be a floating type for {op}, got {settings['dtype']}")
    quantized.check(settings)
    workload = Workload(op, "", settings, aims["must"], folder, aims["most"])
    return dataclasses.replace(workload, name=str(name or workload.sizes))


def load_suite(path: Path = SUITE) -> list[Workload]:
    workloads, place = [], ""
    try:
        for table, rows in tomllib.loads(path.read_text("utf-8-sig")).items():
            place = ""
            op = parse_op(table)
            for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
                place = f"{op} row {number}: "
                if not isinstance(row, dict):
                    raise ValueError(
                        f"expected a table such as {{ {next(iter(BENCHMARKS[op].sizes))} = 64, ... }}, got {row!r}"
                    )
                workloads.append(make_workload(op, row, path.parent))
    except ValueError as error:
        raise ValueError(f"{path}: {place}{error}") from None
    if not workloads:
        raise ValueError(f"{path}: there are no rows in it")
    return workloads
