"""Plots a benchmark record. It needs matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jax_kernels.bench import table
from jax_kernels.bench.record import Record, Row

_FASTER_COLOUR, _SLOWER_COLOUR, _NEUTRAL_COLOUR = "#2b6cb0", "#c05621", "#718096"
_TIE = 0.02  # A speed-up that is this close to 1 is drawn as a tie.
_DARK_SHARE = 0.55  # Beyond this share of the way to either end of the colour map, a cell needs white text.


def _bar_colour(speed_up: float) -> str:
    if abs(speed_up - 1) <= _TIE:
        return _NEUTRAL_COLOUR
    return _FASTER_COLOUR if speed_up > 1 else _SLOWER_COLOUR


def _draw_bars(
    axes: Axes, rows: Sequence[Row], values: Sequence[float], label_format: str, colours: list[str], base: float = 0
) -> None:
    axes.barh(range(len(rows)), [value - base for value in values], left=base, color=colours)
    for position, value in enumerate(values):
        label = label_format.format(value)
        axes.annotate(label, (max(value, base), position), (3, 0), textcoords="offset points", va="center", size=8)
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_suite(figure: Figure, rows: Sequence[Row]) -> None:
    figure.set_size_inches(9, 1.3 + 0.23 * len(rows))
    floor_shares = [row.floor_share or 0 for row in rows]
    left, *right = figure.subplots(1, 2 if any(floor_shares) else 1, sharey=True, squeeze=False)[0]
    speed_ups = [row.speed_up or 0 for row in rows]
    colours = list(map(_bar_colour, speed_ups))
    _draw_bars(left, rows, speed_ups, "{:.2f}x", colours, base=1)
    left.set_xscale("log", base=2)
    left.set_xlim(0.8 * min(1, *speed_ups), 1.6 * max(1, *speed_ups))
    left.xaxis.set_major_formatter("{x:g}x")
    left.set_yticks(range(len(rows)), [f"{row.workload.op}  {row.workload.name}" for row in rows], fontsize=8)
    left.axvline(1, color="black", linewidth=0.8)
    left.invert_yaxis()
    left.set_xlabel("speed-up over the fastest peer; grey is a tie")
    for axes in right:
        _draw_bars(axes, rows, floor_shares, "{:.0%}", [_NEUTRAL_COLOUR])
        axes.set_xlabel("floor / our time")


def _draw_heat_map(
    axes: Axes, cells: dict[tuple[Any, Any], float], labels: tuple[str, str], colour_limit: float
) -> None:
    """Draws speed-ups that are keyed by (y, x). The colours span 1 / `colour_limit` to `colour_limit`."""
    y_values, x_values = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    grid = np.array([[cells.get((y, x), np.nan) for x in x_values] for y in y_values])
    axes.imshow(grid, cmap="RdBu", norm=LogNorm(1 / colour_limit, colour_limit), aspect="auto")
    for (y, x), speed_up in np.ndenumerate(grid):
        if not np.isnan(speed_up):
            colour = "white" if abs(math.log(speed_up)) > _DARK_SHARE * math.log(colour_limit) else "black"
            label = f"{speed_up:.2f}" if speed_up < 10 else f"{speed_up:.0f}"
            axes.text(x, y, label, ha="center", va="center", color=colour, fontsize=8)
    axes.set(xticks=range(len(x_values)), xticklabels=x_values, yticks=range(len(y_values)), yticklabels=y_values)
    axes.set(ylabel=labels[0], xlabel=labels[1])
    axes.tick_params(labelsize=8)


def _draw_sweep(figure: Figure, rows: Sequence[Row]) -> None:
    speed_ups = {
        op: [(row.workload, row.speed_up or np.nan) for row in rows if row.workload.op == op]
        for op in ("top_k", "matmul")
    }
    op_count = sum(map(bool, speed_ups.values()))
    subfigures = iter(figure.subfigures(op_count, 1, squeeze=False)[:, 0])
    figure.set_size_inches(12, 3.6 * op_count)
    if speed_ups["top_k"]:
        row_counts = list(dict.fromkeys(workload["rows"] for workload, _ in speed_ups["top_k"]))
        panels = next(subfigures).subplots(1, len(row_counts), squeeze=False)[0]
        for axes, row_count in zip(panels, row_counts, strict=True):
            points = sorted(
                (workload["k"] == workload["n"], workload["k"], workload["n"], speed_up)
                for workload, speed_up in speed_ups["top_k"]
                if workload["rows"] == row_count
            )
            cells = {(n, "n" if is_full_sort else k): speed_up for is_full_sort, k, n, speed_up in points}
            _draw_heat_map(axes, cells, ("n", "k"), 100)
            axes.tick_params("x", labelrotation=45)
            axes.set_title(f"top_k speed-up, rows = {row_count}", fontsize=10)
    if speed_ups["matmul"]:
        axes = next(subfigures).subplots()
        cells = {(workload.name, workload["m"]): speed_up for workload, speed_up in speed_ups["matmul"]}
        _draw_heat_map(axes, cells, ("", "m"), 1.5)
        axes.set_title("matmul speed-up", fontsize=10)


def draw(record: Record, path: Path, *, is_sweep: bool = False) -> None:
    rows = [row for row in record.rows if row.speed_up]
    if not rows:
        raise ValueError("no row was timed beside a peer, so there is nothing to plot")
    peers = ", ".join(label for peer, label in table.PEERS.items() if any(peer in row.microseconds for row in rows))
    with matplotlib.rc_context({"text.parse_math": False}):  # Rows' names are text, dollar signs and all.
        figure = Figure(layout="constrained")
        (_draw_sweep if is_sweep else _draw_suite)(figure, rows)
        figure.suptitle(f"jax-kernels on {record.device}, against {peers}", fontsize=11)
        figure.savefig(path, dpi=110)
