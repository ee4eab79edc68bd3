"""The arguments by which bench, precompile and tune pick their workloads."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jax_kernels.bench import sweeps
from jax_kernels.bench.workload import DISTRIBUTIONS, KEYS, SUITE, Workload, load_suite, make_workload, parse_op

_SIZES = {key for sizes, _ in KEYS.values() for key in sizes}


def _option(kind: Any, text: str, *names: str) -> Any:
    return Annotated[kind, typer.Option(*names, help=text, show_default=False)]


def _names(text: str) -> Any:
    return Annotated[list[str] | None, typer.Argument(help=text, metavar="OP", show_default=False)]


_PARAMETERS = {
    "ops": _names(f"Operations ({', '.join(KEYS)}) or names of rows. By default, every row."),
    "suite": _option(Path | None, "A TOML file of your own rows, in place of the built-in suite."),
    "sweep": _option(bool | None, "A grid of other shapes, for top_k and matmul.", "--sweep"),
    "rows": _option(int | None, "Your own shape: rows of top_k."),
    "m": _option(int | None, "Your own shape: rows of a product.", "--m", "-m"),
    "n": _option(int | None, "Your own shape: a row's length, or a product's columns.", "--n", "-n"),
    "k": _option(int | None, "Your own shape: entries to select, or a product's depth.", "--k", "-k"),
    "d": _option(int | None, "Your own shape: the width of matmul_top_k's rows.", "--d", "-d"),
    "groups": _option(int | None, "Your own shape: ragged_dot's groups."),
    "dtype": _option(str | None, "Such as float32, bf16, fp16 or e4m3."),
    "distribution": _option(str | None, f"top_k's data: {', '.join(DISTRIBUTIONS)}, or a .npy or .npz file."),
    "length": _option(int | None, "Give top_k this as every row's length."),
    "transpose_a": _option(bool | None, "matmul's a is [k, m].", "--transpose-a"),
    "transpose_b": _option(bool | None, "matmul's b is [n, k].", "--transpose-b"),
    "bias": _option(bool | None, "matmul has a bias.", "--bias"),
    "skewed": _option(bool | None, "ragged_dot's group sizes follow Zipf's law.", "--skewed"),
    "backward": _option(bool | None, "Time ragged_dot's two gradients.", "--backward"),
    "repeats": _option(int | None, "Each of matmul_top_k's rows stands this many times in a run."),
    "activation": _option(str | None, "relu, silu, gelu_tanh or gelu_exact."),
}


def _matching(word: str, workloads: list[Workload]) -> list[Workload]:
    named = [w for w in workloads if w.name.lower() == word.lower()]
    found = named or [w for w in workloads if w.op == parse_op(word)]
    if not found:
        raise ValueError(f"there are no rows for {word!r} here")
    return found


def select(ops: list[str] | None, suite: Path | None, sweep: bool | None, **flags: Any) -> list[Workload]:
    given = {key: value for key, value in flags.items() if value is not None}
    if sum(map(bool, (suite, sweep, given.keys() & _SIZES))) > 1:
        raise ValueError("give only one of --suite, --sweep and a shape of your own")
    if given.keys() & _SIZES:
        if not ops:
            raise ValueError("name the operation that your shape is for, as in: top_k --rows 64 --n 50257 --k 40")
        return [make_workload(parse_op(op), given) for op in ops]
    workloads = [w for op in KEYS for w in sweeps.sweep(op)] if sweep else load_suite(suite or SUITE)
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
        workloads = select(**picks)
        for workload in workloads:
            workload.saved_array()  # A file that cannot be read is reported before anything is compiled.
        command(workloads, bool(picks["sweep"]), **arguments)

    own = list(inspect.signature(command).parameters.values())[2:]
    shared = [inspect.Parameter(name, own[0].kind, default=None, annotation=kind) for name, kind in _PARAMETERS.items()]
    wrapped.__signature__ = inspect.Signature([*shared, *own])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared, *own)}
    return wrapped
