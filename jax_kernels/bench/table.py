"""Formats a benchmark record as rows of text."""

from jax_kernels.bench.record import Record, Row

# Each peer's name, as --peers and records have it, and its heading in a table.
PEERS = {
    "xla": "XLA",
    "unstable": "XLA unstable",
    "narrow": "XLA 16-bit",
    "torch": "torch",
    "flashlib": "FlashLib",
    "sonicmoe": "SonicMoE",
    "quack": "quack",
    "humming": "humming",
}
# A workload's least speed-up, `must`, is measured against the fastest of these.
_FRAMEWORK_PEERS = ("xla", "unstable", "narrow", "torch")


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _min_speed_up_cell(row: Row) -> str:
    must, times = row.workload.must, [time for peer, time in row.microseconds.items() if peer in _FRAMEWORK_PEERS]
    if must is None or not row.ours or not times:
        return ""
    return f"{must:g}" + (" missed" if min(times) / row.ours < must else "")


def _max_time_cell(row: Row) -> str:
    most = row.workload.most
    if most is None or not row.ours or not row.floor:  # A row has no floor if it was timed on a CPU.
        return ""
    return f"{most:g}" + (" missed" if row.ours > most else "")


def cells(record: Record, op: str) -> list[dict[str, str]]:
    """The rows of one operation, by column. Times are in microseconds. Empty columns are left out."""
    table = [
        {
            op: row.workload.name,
            "shape": row.workload.shape,
            "ours": _format_number(row.ours) or ("FAILED" if row.error else "skipped"),
            **{label: _format_number(row.microseconds.get(peer)) for peer, label in PEERS.items()},
            "speed-up": f"{row.speed_up:.2f}" if row.speed_up else "",
            "must": _min_speed_up_cell(row),
            "most": _max_time_cell(row),
            "of floor": f"{row.floor_share:.0%}" if row.floor_share else "",
            **{
                f"MB, {label}": _format_number(row.megabytes.get(name))
                for name, label in {"ours": "ours", **PEERS}.items()
            },
            **{
                f"host, {name}": _format_number(row.host_microseconds.get(name))
                for name in ("ours", "torch", "empty op")
            },
        }
        for row in record.rows
        if row.workload.op == op
    ]
    return [{key: text for key, text in row.items() if any(other[key] for other in table)} for row in table]


def operations(record: Record) -> list[str]:
    return list(dict.fromkeys(row.workload.op for row in record.rows))


def remarks(record: Record) -> list[str]:
    return [f"{row.workload.name}: {text}" for row in record.rows for text in (*row.notes, row.error) if text]
