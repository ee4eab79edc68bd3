"""The command-line arguments by which `bench`, `precompile` and `tune` select their workloads."""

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
from jax_kernels.jax.dimensions import check_combination_count

_SIZE_NAMES = [size for benchmark in BENCHMARKS.values() for size in benchmark.sizes]
_OPTION_NAMES = [option for benchmark in BENCHMARKS.values() for option in benchmark.options]


def _option(kind: Any, text: str, *names: str) -> Any:
    return Annotated[kind, typer.Option(*names, help=text, show_default=False)]


def _positional_names(text: str) -> Any:
    return Annotated[list[str] | None, typer.Argument(help=text, metavar="OP", show_default=False)]


def _setting_option(name: str) -> Any:
    """The command-line option for one setting. Its help says what the setting means to each operation that has it."""
    settings = {
        op: setting
        for op, benchmark in BENCHMARKS.items()
        if (setting := {**benchmark.sizes, **benchmark.options}.get(name))
    }
    ops_by_help: dict[str, list[str]] = {}
    for op, setting in settings.items():
        ops_by_help.setdefault(setting.help, []).append(op)
    text = " ".join(f"For {', '.join(ops)}: {meaning}." for meaning, ops in ops_by_help.items())
    default = next(iter(settings.values())).value
    flag = name.replace("_", "-")
    spellings = [f"--{flag}/--no-{flag}" if default is True else f"--{flag}"]
    if len(name) == 1:
        spellings.append(f"-{name}")
    return _option(type(default) | None, f"Your own shape. {text}" if name in _SIZE_NAMES else text, *spellings)


_PARAMETERS = {
    "ops": _positional_names(f"Operations ({', '.join(BENCHMARKS)}) or names of rows. By default, every row."),
    "suite": _option(Path | None, "A TOML file of your own rows, in place of the built-in suite."),
    "sweep": _option(bool | None, "A grid of other shapes, for top_k and matmul.", "--sweep"),
    **{name: _setting_option(name) for name in dict.fromkeys([*_SIZE_NAMES, *_OPTION_NAMES])},
}


def _matching_workloads(word: str, workloads: list[Workload]) -> list[Workload]:
    """The workloads that have this name, or else all those of the operation that has it."""
    named = [workload for workload in workloads if workload.name.lower() == word.lower()]
    matches = named or [workload for workload in workloads if workload.op == parse_op(word)]
    if not matches:
        raise ValueError(f"there are no rows for {word!r} here")
    return matches


def parse_sizes(text: str) -> list[int]:
    """Parses the value of --batch-sizes, such as "1..8,16,32", into sorted distinct sizes."""
    matches = [re.fullmatch(r"\s*(\d+)\s*(?:(?:\.\.|-)\s*(\d+)\s*)?", item) for item in text.split(",")]
    ranges = [(int(match[1]), int(match[2] or match[1])) if match else (0, 0) for match in matches]
    if not all(0 < first <= last for first, last in ranges):
        raise ValueError(f"--batch-sizes must be sizes from 1 up or ranges of them, as in 1..8,16,32, got {text!r}")
    if max(last for _, last in ranges) > MAX_SIZE:
        raise ValueError(f"--batch-sizes must be at most 2**31 - 1 = {MAX_SIZE}, got {text!r}")
    check_combination_count(sum(last + 1 - first for first, last in ranges))
    return sorted({size for first, last in ranges for size in range(first, last + 1)})


def _overridden(workload: Workload, overrides: dict[str, Any]) -> Workload:
    """The workload with those of the flags' values that are settings of its operation."""
    changes = {key: value for key, value in overrides.items() if key in workload.settings}
    if not changes:
        return workload
    folder = Path() if "distribution" in changes else workload.folder  # A flag's path starts at the working folder.
    return make_workload(workload.op, {**workload.settings, "name": workload.name, **changes}, folder)


def select(
    ops: list[str] | None, suite: Path | None, sweep: bool | None, *, has_batch_sizes: bool = False, **flags: Any
) -> list[Workload]:
    """The workloads that the command line selects, with the settings that its flags override.

    If the command was given --batch-sizes (`has_batch_sizes`), the user's own shape may leave out its first size.
    """
    overrides = {key: value for key, value in flags.items() if value is not None}
    if sum(map(bool, (suite, sweep, overrides.keys() & _SIZE_NAMES))) > 1:
        raise ValueError("give only one of --suite, --sweep and a shape of your own")
    if overrides.keys() & _SIZE_NAMES:
        if not ops:
            raise ValueError("name the operation that your shape is for, as in: top_k --rows 64 --n 50257 --k 40")
        return [
            make_workload(op, {BENCHMARKS[op].batch_size_name: 1} | overrides if has_batch_sizes else overrides)
            for op in map(parse_op, ops)
        ]
    if sweep:
        workloads = [workload for op in BENCHMARKS for workload in sweeps.sweep(op)]
    else:
        workloads = load_suite(suite or SUITE)
    if ops:
        selected_ids = {id(workload) for word in ops for workload in _matching_workloads(word, workloads)}
        workloads = [workload for workload in workloads if id(workload) in selected_ids]
    for key in overrides:
        if not any(key in workload.settings for workload in workloads):
            raise ValueError(f"--{key.replace('_', '-')} applies to none of these rows")
    return [_overridden(workload, overrides) for workload in workloads]


def with_workloads(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the selection arguments to a typer command.

    The command's first two parameters receive the selected workloads, and whether they are a sweep.
    """

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        selection = {name: arguments.pop(name) for name in _PARAMETERS}
        workloads = select(**selection, has_batch_sizes=arguments.get("batch_sizes") is not None)
        for workload in workloads:
            workload.saved_array()  # A file that cannot be read is reported before anything is compiled.
        command(workloads, bool(selection["sweep"]), **arguments)

    command_parameters = list(inspect.signature(command).parameters.values())[2:]
    selection_parameters = [
        inspect.Parameter(name, command_parameters[0].kind, default=None, annotation=kind)
        for name, kind in _PARAMETERS.items()
    ]
    wrapped.__signature__ = inspect.Signature([*selection_parameters, *command_parameters])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {
        parameter.name: parameter.annotation for parameter in (*selection_parameters, *command_parameters)
    }
    return wrapped
