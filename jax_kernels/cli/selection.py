"""The arguments by which bench, precompile and tune pick their workloads."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jax_kernels.bench import sweeps
from jax_kernels.bench.cases import BENCHMARKS
from jax_kernels.bench.workload import MAX_SIZE, SUITE, Workload, load_suite, make_workload, parse_op
from jax_kernels.jax.dimensions import check_count

_SIZES = [size for each in BENCHMARKS.values() for size in each.sizes]


def _option(kind: Any, text: str, *names: str) -> Any:
    return Annotated[kind, typer.Option(*names, help=text, show_default=False)]


def _names(text: str) -> Any:
    return Annotated[list[str] | None, typer.Argument(help=text, metavar="OP", show_default=False)]


def _flag(name: str) -> Any:
    """The option for a size or a key. Its help says what it means to each operation that has it."""
    keys = {op: key for op, each in BENCHMARKS.items() if (key := {**each.sizes, **each.keys}.get(name))}
    users = {key.meaning: [op for op in keys if keys[op].meaning == key.meaning] for key in keys.values()}
    text = " ".join(f"For {', '.join(ops)}: {meaning}." for meaning, ops in users.items())
    spellings = [f"--{name.replace('_', '-')}", *[f"-{name}"] * (len(name) == 1)]
    default = next(iter(keys.values())).value
    spellings[0] += f"/--no-{spellings[0][2:]}" * (default is True)
    return _option(type(default) | None, f"Your own shape. {text}" if name in _SIZES else text, *spellings)


_PARAMETERS = {
    "ops": _names(f"Operations ({', '.join(BENCHMARKS)}) or names of rows. By default, every row."),
    "suite": _option(Path | None, "A TOML file of your own rows, in place of the built-in suite."),
    "sweep": _option(bool | None, "A grid of other shapes, for top_k and matmul.", "--sweep"),
    **{
        name: _flag(name)
        for name in dict.fromkeys([*_SIZES, *(key for each in BENCHMARKS.values() for key in each.keys)])
    },
}


def _matching(word: str, workloads: list[Workload]) -> list[Workload]:
    named = [w for w in workloads if w.name.lower() == word.lower()]
    found = named or [w for w in workloads if w.op == parse_op(word)]
    if not found:
        raise ValueError(f"there are no rows for {word!r} here")
    return found


def parse_sizes(text: str) -> list[int]:
    ranges = [re.fullmatch(r"\s*(\d+)\s*(?:(?:\.\.|-)\s*(\d+)\s*)?", each) for each in text.split(",")]
    ends = [(int(each[1]), int(each[2] or each[1])) if each else (0, 0) for each in ranges]
    if not all(0 < first <= last for first, last in ends):
        raise ValueError(f"--batch-sizes must be sizes from 1 up or ranges of them, as in 1..8,16,32, got {text!r}")
    if max(last for _, last in ends) > MAX_SIZE:
        raise ValueError(f"--batch-sizes must be at most 2**31 - 1 = {MAX_SIZE}, got {text!r}")
    check_count(sum(last + 1 - first for first, last in ends))
    return sorted({size for first, last in ends for size in range(first, last + 1)})


def select(
    ops: list[str] | None, suite: Path | None, sweep: bool | None, *, has_batches: bool = False, **flags: Any
) -> list[Workload]:
    """Where the command `has_batches` of its own, a shape needs no first size."""
    given = {key: value for key, value in flags.items() if value is not None}
    if sum(map(bool, (suite, sweep, given.keys() & _SIZES))) > 1:
        raise ValueError("give only one of --suite, --sweep and a shape of your own")
    if given.keys() & _SIZES:
        if not ops:
            raise ValueError("name the operation that your shape is for, as in: top_k --rows 64 --n 50257 --k 40")
        return [
            make_workload(op, {BENCHMARKS[op].batch: 1} | given if has_batches else given) for op in map(parse_op, ops)
        ]
    workloads = [w for op in BENCHMARKS for w in sweeps.sweep(op)] if sweep else load_suite(suite or SUITE)
    if ops:
        picked = {id(w) for word in ops for w in _matching(word, workloads)}
        workloads = [w for w in workloads if id(w) in picked]
    for key in given:
        if not any(key in w.settings for w in workloads):
            raise ValueError(f"--{key.replace('_', '-')} applies to none of these rows")
    changes = [{key: value for key, value in given.items() if key in w.settings} for w in workloads]
    return [
        make_workload(w.op, {**w.settings, "name": w.name, **change}, Path() if "distribution" in change else w.folder)
        if change
        else w
        for w, change in zip(workloads, changes, strict=True)
    ]


def with_workloads(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these arguments. It gets the workloads that they pick, and whether they are a sweep."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        picks = {name: arguments.pop(name) for name in _PARAMETERS}
        workloads = select(**picks, has_batches=arguments.get("batch_sizes") is not None)
        for workload in workloads:
            workload.saved_array()  # A file that cannot be read is reported before anything is compiled.
        command(workloads, bool(picks["sweep"]), **arguments)

    own = list(inspect.signature(command).parameters.values())[2:]
    shared = [inspect.Parameter(name, own[0].kind, default=None, annotation=kind) for name, kind in _PARAMETERS.items()]
    wrapped.__signature__ = inspect.Signature([*shared, *own])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared, *own)}
    return wrapped
