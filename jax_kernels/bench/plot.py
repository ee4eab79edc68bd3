"""A record as a picture. Needs matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jax_kernels.bench import table
from jax_kernels.bench.record import Record, Row

_AHEAD, _BEHIND, _LEVEL = "#2b6cb0", "#c05621", "#718096"
_NOISE = 0.02  # Two runs differ by this much, so a speed-up that is this close to 1 is a tie.


def _bars(axes: Any, rows: Sequence[Row], values: Sequence[float], style: str, colours: Any, base: float = 0) -> None:
    axes.barh(range(len(rows)), [value - base for value in values], left=base, color=colours)
    for place, value in enumerate(values):
        axes.annotate(
            style.format(value), (max(value, base), place), (3, 0), textcoords="offset points", va="center", size=8
        )
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _suite(figure: Figure, rows: Sequence[Row]) -> None:
    figure.set_size_inches(9, 1.3 + 0.23 * len(rows))
    floors = [row.floor_share or 0 for row in rows]
    left, *right = figure.subplots(1, 1 + any(floors), sharey=True, squeeze=False)[0]
    gains = [row.speed_up or 0 for row in rows]
    colours = [_LEVEL if abs(gain - 1) <= _NOISE else _AHEAD if gain > 1 else _BEHIND for gain in gains]
    _bars(left, rows, gains, "{:.2f}x", colours, base=1)
    left.set_xscale("log", base=2)
    left.set_xlim(0.8 * min(1, *gains), 1.6 * max(1, *gains))
    left.xaxis.set_major_formatter("{x:g}x")
    left.set_yticks(range(len(rows)), [f"{row.workload.op}  {row.workload.name}" for row in rows], fontsize=8)
    left.axvline(1, color="black", linewidth=0.8)
    left.invert_yaxis()
    left.set_xlabel("speed-up over the fastest peer; grey is a tie")
    for axes in right:
        _bars(axes, rows, floors, "{:.0%}", _LEVEL)
        axes.set_xlabel("floor / our time")


def _heat(axes: Any, cells: dict[tuple[Any, Any], float], labels: tuple[str, str], reach: float) -> None:
    down, across = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    grid = np.array([[cells.get((y, x), np.nan) for x in across] for y in down])
    axes.imshow(grid, cmap="RdBu", norm=LogNorm(1 / reach, reach), aspect="auto")
    for (y, x), gain in np.ndenumerate(grid):
        if not np.isnan(gain):
            colour = "white" if abs(math.log(gain)) > 0.55 * math.log(reach) else "black"
            axes.text(
                x, y, f"{gain:.2f}" if gain < 10 else f"{gain:.0f}", ha="center", va="center", color=colour, fontsize=8
            )
    axes.set(xticks=range(len(across)), xticklabels=across, yticks=range(len(down)), yticklabels=down)
    axes.set(ylabel=labels[0], xlabel=labels[1])
    axes.tick_params(labelsize=8)


def _sweep(figure: Figure, rows: Sequence[Row]) -> None:
    gains = {
        op: [(row.workload, row.speed_up or np.nan) for row in rows if row.workload.op == op]
        for op in ("top_k", "matmul")
    }
    parts = iter(figure.subfigures(sum(map(bool, gains.values())), 1, squeeze=False)[:, 0])
    figure.set_size_inches(12, 3.6 * sum(map(bool, gains.values())))
    if gains["top_k"]:
        counts = list(dict.fromkeys(w["rows"] for w, _ in gains["top_k"]))
        for axes, count in zip(next(parts).subplots(1, len(counts), squeeze=False)[0], counts, strict=True):
            own = sorted((w["k"] == w["n"], w["k"], w["n"], gain) for w, gain in gains["top_k"] if w["rows"] == count)
            _heat(axes, {(n, "n" if is_whole else k): gain for is_whole, k, n, gain in own}, ("n", "k"), 100)
            axes.tick_params("x", labelrotation=45)
            axes.set_title(f"top_k speed-up, rows = {count}", fontsize=10)
    if gains["matmul"]:
        axes = next(parts).subplots()
        _heat(axes, {(w.name, w["m"]): gain for w, gain in gains["matmul"]}, ("", "m"), 1.5)
        axes.set_title("matmul speed-up", fontsize=10)


def draw(record: Record, path: Path, *, is_sweep: bool = False) -> None:
    rows = [row for row in record.rows if row.speed_up]
    if not rows:
        raise ValueError("no row was timed beside a peer, so there is nothing to plot")
    peers = ", ".join(label for peer, label in table.PEERS.items() if any(peer in row.microseconds for row in rows))
    with matplotlib.rc_context({"text.parse_math": False}):  # Rows' names are text, dollar signs and all.
        figure = Figure(layout="constrained")
        (_sweep if is_sweep else _suite)(figure, rows)
        figure.suptitle(f"jax-kernels on {record.device}, against {peers}", fontsize=11)
        figure.savefig(path, dpi=110)
