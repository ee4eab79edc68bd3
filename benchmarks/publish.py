"""Redraws the plots in benchmarks/results, and rewrites the tables of docs/performance.md, from the records there.

A table goes between a line `<!-- NAME -->` and the next `<!-- end -->`, where NAME.json is a record.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_kernels.bench import plot, table
from jax_kernels.bench.record import load_record

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def markdown(rows: Sequence[Mapping[str, Any]], left: int = 2) -> str:
    def line(cells: Any) -> str:
        return "| " + " | ".join(re.sub(r"([|<>*`\[\]\\])", r"\\\1", str(cell)) for cell in cells) + " |\n"

    rule = ["---" if i < left else "--:" for i in range(len(rows[0]))]
    return line(rows[0]) + line(rule) + "".join(line(row.values()) for row in rows)


def awkward(name: str) -> str:
    """For each row of the suite, its time on each distribution as a multiple of that on normal data."""
    times: dict[str, dict[str, Any]] = {}
    for row in load_record(RESULTS / f"{name}.json").rows:
        times.setdefault(row.workload.name, {})[row.workload["distribution"]] = row.ours
    ratios = [
        {"top_k": name, **{kind: f"{time / row['normal']:.1f}" for kind, time in row.items() if kind != "normal"}}
        for name, row in times.items()
    ]
    return markdown(ratios, left=1)


def tables(name: str) -> str:
    if name == "tuning":
        columns = ("op", "shape", "default_us", "tuned_us", "gain")
        return markdown(
            [{key: row[key] for key in columns} for row in json.loads((RESULTS / "tuning.json").read_text())]
        )
    if name == "awkward":
        return awkward(name)
    record = load_record(RESULTS / f"{name}.json")
    return "\n".join(markdown(table.cells(record, op)) for op in table.operations(record))


def page() -> str:
    pattern = r"<!-- ([\w-]+) -->\n.*?<!-- end -->"
    return re.sub(
        pattern, lambda found: f"<!-- {found[1]} -->\n{tables(found[1])}<!-- end -->", PAGE.read_text(), flags=re.S
    )


if __name__ == "__main__":
    PAGE.write_text(page())
    for each in ("suite", "top_k-sweep", "matmul-sweep"):
        plot.draw(load_record(RESULTS / f"{each}.json"), RESULTS / f"{each}.png", is_sweep=each != "suite")
