"""Redraws the plots in benchmarks/results, and rewrites the tables of figures in the manual, from the records there.

A table goes between a line `<!-- NAME -->` and the next `<!-- end -->`. NAME.json is a record, or NAME is "headlines".
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_kernels.bench import plot, table
from jax_kernels.bench.record import load_record

RESULTS = Path(__file__).parent / "results"
PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/performance.md")]
# A job, and its record and row.
HEADLINES = {
    "Qwen3-30B-A3B's experts, 8,192 tokens": ("experts", "qwen"),
    "The same, with all gradients": ("experts", "qwen-train"),
    "Sampling with top-k and top-p, 64 rows of 151,936": ("sampling", "chat-64"),
    "Exact float32 search, 1,024 queries in a million rows of 384": ("search", "float-384"),
    "A language model's loss and gradients, 16,384 tokens of 1,024": ("loss", "small-train"),
    "A layer with int4 weights, 16 tokens": ("quantized", "int4-16"),
    "A plain bfloat16 product, 8,192 cubed": ("suite", "square-8k"),
}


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


def headlines() -> str:
    lines = []
    for job, (record, name) in HEADLINES.items():
        (row,) = (row for row in load_record(RESULTS / f"{record}.json").rows if row.workload.name == name)
        time, peer = min((time, peer) for peer, time in row.microseconds.items() if peer != "ours")
        times = {"Ours, µs": f"{row.ours:,.0f}", "Peer, µs": f"{time:,.0f}", "Speed-up": f"{row.speed_up:.1f}"}
        lines.append({"Job on an H100": job, "Fastest peer timed": table.PEERS[peer], **times})
    return markdown(lines)


def tables(name: str) -> str:
    if name == "headlines":
        return headlines()
    if name == "tuning":
        columns = ("op", "shape", "default_us", "tuned_us", "gain")
        return markdown(
            [{key: row[key] for key in columns} for row in json.loads((RESULTS / "tuning.json").read_text())]
        )
    if name == "awkward":
        return awkward(name)
    record = load_record(RESULTS / f"{name}.json")
    return "\n".join(markdown(table.cells(record, op)) for op in table.operations(record))


def filled(page: Path) -> str:
    pattern = r"<!-- ([\w-]+) -->\n.*?<!-- end -->"
    return re.sub(
        pattern, lambda found: f"<!-- {found[1]} -->\n{tables(found[1])}<!-- end -->", page.read_text(), flags=re.S
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page))
    for each in ("suite", "top_k-sweep", "matmul-sweep"):
        plot.draw(load_record(RESULTS / f"{each}.json"), RESULTS / f"{each}.png", is_sweep=each != "suite")
