"""Redraws the plots in benchmarks/results, and rewrites the manual's tables of figures, from the records there.

A table goes between a line `<!-- NAME -->` and the next `<!-- end -->`. NAME is a key of SUMMARIES or of
OTHER_TABLES, or else NAME.json is a record, which is then shown in full.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax_kernels.bench import plot, table
from jax_kernels.bench.record import Record, Row, load_record

RESULTS = Path(__file__).parent / "results"
PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/performance.md", "benchmarks/README.md")]
# These columns hold a suite's own thresholds, which are not measurements.
_THRESHOLDS = ("must", "most")


class Place(NamedTuple):
    """The name of a record, and that of a row in it."""

    record: str
    row: str


class Job(NamedTuple):
    """A line of a summary. A quantised job may be shown beside the peers of a row with the same sizes in bfloat16."""

    description: str
    place: Place
    in_bfloat16: Place | None = None


_DECODE_1, _DECODE_16 = Place("suite", "decode-1"), Place("suite", "decode-16")
SUMMARIES = {
    "headlines": [
        Job("Qwen3-30B-A3B's experts, 8,192 tokens", Place("experts", "qwen")),
        Job("The same, with all gradients", Place("experts", "qwen-train")),
        Job("Sampling with top-k and top-p, 64 rows of 151,936", Place("sampling", "chat-64")),
        Job("Exact float32 search, 1,024 queries in a million rows of 384", Place("search", "float-384")),
        Job("A language model's loss and gradients, 16,384 tokens of 1,024", Place("loss", "small-train")),
        Job("A layer with int4 weights, 16 tokens", Place("quantized", "int4-16"), _DECODE_16),
        Job("A plain bfloat16 product, 8,192 cubed", Place("suite", "square-8k")),
    ],
    "selections": [
        Job("top_k: 8 of 256, 65,536 rows of bfloat16", Place("suite", "route-256")),
        Job("top_k: 50 of 151,936, 64 rows", Place("suite", "sample-64")),
        Job("top_k: 2,048 of 32,768, 4,096 rows", Place("suite", "sparse-prefill")),
        Job("sample: top-k and top-p, one row of 128,256", Place("sampling", "chat-1")),
        Job("sample: top-k and top-p, 64 rows of 151,936", Place("sampling", "chat-64")),
        Job("sample: top-p alone, 64 rows of 151,936", Place("sampling", "nucleus-64")),
    ],
    "layers": [
        Job("matmul: 8,192 cubed", Place("suite", "square-8k")),
        Job("matmul: 16 tokens, 14,336 to 4,096", _DECODE_16),
        Job("matmul: 16,384 tokens, 768 to 3,072, with a bias and GELU", Place("suite", "bias-gelu")),
        Job("gated_matmul: 8,192 tokens, 4,096 to 14,336", Place("suite", "swiglu")),
        Job("ragged_dot: 32,768 rows in 128 groups, 2,048 to 768", Place("suite", "experts-128")),
        Job("ragged_dot: 16,384 rows in 8 groups, 4,096 to 14,336", Place("suite", "experts-8")),
        Job("moe: Qwen3-30B-A3B, 16 tokens", Place("experts", "qwen-decode")),
        Job("moe: Qwen3-30B-A3B, 8,192 tokens", Place("experts", "qwen")),
        Job("moe: Qwen3-30B-A3B, 8,192 tokens, with gradients", Place("experts", "qwen-train")),
        Job("moe: Mixtral, 8,192 tokens, with gradients", Place("experts", "mixtral-train")),
        Job("linear_cross_entropy: 8,192 tokens of 4,096, with gradients", Place("loss", "llama-train")),
        Job("linear_cross_entropy: 16,384 tokens of 1,024, with gradients", Place("loss", "small-train")),
        Job("linear_cross_entropy: the same, with 75% of the tokens ignored", Place("logprobs", "mostly-ignored")),
    ],
    "narrow-weights": [
        Job("matmul: fp8, one token, 4,096 to 14,336", Place("quantized", "fp8-1"), _DECODE_1),
        Job("matmul: int4, one token, 4,096 to 14,336", Place("quantized", "int4-1"), _DECODE_1),
        Job("matmul: int4, 16 tokens, 14,336 to 4,096", Place("quantized", "int4-16"), _DECODE_16),
        Job(
            "moe: Qwen3-30B-A3B in fp8, 16 tokens", Place("quantized", "blocks-decode"), Place("experts", "qwen-decode")
        ),
        Job("matmul: both operands in blocks of fp8, 4,096 tokens, 16,384 to 7,168", Place("quantized", "blocks-4096")),
    ],
    "searches": [
        Job("matmul_top_k: 256 queries, bfloat16 rows of 768, k = 100", Place("suite", "retrieve-768")),
        Job("matmul_top_k: 1,024 queries, float32 rows of 384, k = 10", Place("search", "float-384")),
        Job("knn: 1,024 queries by L2, float32 rows of 384, k = 10", Place("search", "no-norms")),
        Job("knn: 256 queries by cosine, with a mask, float32 rows of 768, k = 100", Place("search", "cosine")),
    ],
    "behind": [
        Job('linear_cross_entropy: gradients with reduction="none"', Place("logprobs", "llama-each")),
        Job(
            "moe: Qwen3-30B-A3B with fp8 weights, 8,192 tokens",
            Place("quantized", "blocks-8192"),
            Place("experts", "qwen"),
        ),
        Job("matmul: frozen int4, 1,024 tokens, with the gradient", Place("formats", "dense-frozen")),
        Job("matmul: int4, 512 tokens", Place("formats", "int4-512")),
        Job("matmul: int4, 4,096 tokens", Place("quantized", "int4-4096")),
        Job("matmul: fp8 weights, 4,096 tokens", Place("quantized", "fp8-4096")),
        Job("top_k: 8 of 4,096, 8 rows", Place("host", "8x4096x8")),
        Job("top_k: a whole sort of one row of a million", Place("top_k-sweep", "1x1000003x1000003")),
        Job("top_k: 8 of 128, 16,384 rows", Place("suite", "route-128")),
        Job("top_k: the largest of 4,097, 37 rows", Place("more", "maximum-37")),
        Job("matmul_top_k: 8 queries in 16,384 bfloat16 rows of 256", Place("host", "8x16384x256x8")),
        Job("matmul: 200 tokens, 4,096 to 14,336", Place("products", "m-200")),
        Job("matmul: fp8, 8,192 cubed", Place("suite", "fp8-8k")),
    ],
}
# Each of these has a second record, NAME-torch.json.
TIMED_FROM_TORCH = ("experts", "functions", "sampling", "search", "search-data", "loss", "logprobs", "formats")
CARDS = {
    "a100-jax": "a100, JAX",
    "a100-torch": "a100, torch",
    "rtx4090-jax": "rtx4090, JAX",
    "rtx4090-torch": "rtx4090, torch",
}


@functools.cache
def record(name: str) -> Record:
    return load_record(RESULTS / f"{name}.json")


def row_at(place: Place) -> Row:
    (row,) = (row for row in record(place.record).rows if row.workload.name == place.row)
    return row


def markdown(rows: Sequence[Mapping[str, object]], left: int = 2) -> str:
    """A table whose first `left` columns are aligned to the left, and whose others are aligned to the right."""

    def line(cells: Iterable[object]) -> str:
        return "| " + " | ".join(re.sub(r"([|<>*`\[\]\\])", r"\\\1", str(cell)) for cell in cells) + " |\n"

    rule = ["---" if i < left else "--:" for i in range(len(rows[0]))]
    return line(rows[0]) + line(rule) + "".join(line(row.values()) for row in rows)


def _microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def _beside_fastest_peer(job: Job) -> dict[str, str]:
    ours, peers = row_at(job.place).microseconds["ours"], row_at(job.in_bfloat16 or job.place).microseconds
    time, peer = min((time, peer) for peer, time in peers.items() if peer != "ours")
    speed_up = time / ours
    return {
        "Job on an H100": job.description,
        "Fastest peer timed": table.PEERS[peer] + (" in bfloat16" if job.in_bfloat16 else ""),
        "Ours, µs": _microseconds(ours),
        "Peer, µs": _microseconds(time),
        "Speed-up": f"{speed_up:.2f}" if speed_up < 2 else f"{speed_up:.1f}",
    }


def _awkward() -> str:
    """For each row of that suite, its time on each distribution as a multiple of its time on normal data."""
    times: dict[str, dict[str, float]] = {}
    for row in record("awkward").rows:
        times.setdefault(row.workload.name, {})[row.workload["distribution"]] = row.microseconds["ours"]
    ratios = [
        {"top_k": name, **{kind: f"{time / row['normal']:.1f}" for kind, time in row.items() if kind != "normal"}}
        for name, row in times.items()
    ]
    return markdown(ratios, left=1)


def _side_by_side(records: Mapping[str, str]) -> list[dict[str, str]]:
    """Our times in several records of one suite. Each record's name comes with the heading of its column."""

    def times(row: str) -> dict[str, str]:
        return {
            heading: _microseconds(row_at(Place(name, row)).microseconds["ours"]) for name, heading in records.items()
        }

    workloads = (row.workload for row in record(next(iter(records))).rows)
    return [{"row": f"{each.op}: {each.name}", "shape": each.shape, **times(each.name)} for each in workloads]


def _from_torch() -> str:
    suites = (_side_by_side({name: "JAX", f"{name}-torch": "torch"}) for name in TIMED_FROM_TORCH)
    return markdown([row for rows in suites for row in rows])


def _tuning() -> str:
    """The output of `jax-kernels tune --json`, which is not a benchmark record."""
    rows = json.loads((RESULTS / "tuning.json").read_bytes())
    return markdown([{key: row[key] for key in ("op", "shape", "default_us", "tuned_us", "gain")} for row in rows])


def _measurements(name: str, op: str) -> str:
    rows = table.cells(record(name), op)
    return markdown([{column: cell for column, cell in row.items() if column not in _THRESHOLDS} for row in rows])


OTHER_TABLES: dict[str, Callable[[], str]] = {
    "awkward": _awkward,
    "cards": lambda: markdown(_side_by_side(CARDS)),
    "from-torch": _from_torch,
    "tuning": _tuning,
}


def tables(name: str) -> str:
    if name in SUMMARIES:
        return markdown([_beside_fastest_peer(job) for job in SUMMARIES[name]])
    if name in OTHER_TABLES:
        return OTHER_TABLES[name]()
    return "\n".join(_measurements(name, op) for op in table.operations(record(name)))


def filled(page: Path) -> str:
    """The text of a page, with all its tables made anew."""
    pattern, text = r"<!-- ([\w-]+) -->\n.*?<!-- end -->", page.read_text("utf-8")
    return re.sub(pattern, lambda found: f"<!-- {found[1]} -->\n{tables(found[1])}<!-- end -->", text, flags=re.S)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
    for each in ("suite", "top_k-sweep", "matmul-sweep"):
        plot.draw(record(each), RESULTS / f"{each}.png", is_sweep=each != "suite")
