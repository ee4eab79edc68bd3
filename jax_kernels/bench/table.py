"""A record as rows of text."""

from jax_kernels.bench.record import Record, Row

PEERS = {
    "xla": "XLA",
    "unstable": "XLA unstable",
    "narrow": "XLA 16-bit",
    "torch": "torch",
    "flashlib": "FlashLib",
    "sonicmoe": "SonicMoE",
    "quack": "quack",
}
_FRAMEWORKS = ("xla", "unstable", "narrow", "torch")  # A row's `must` is over the fastest of these.


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _must(row: Row) -> str:
    must, times = row.workload.must, [time for peer, time in row.microseconds.items() if peer in _FRAMEWORKS]
    if must is None or not row.ours or not times:
        return ""
    return f"{must:g}" + (" missed" if min(times) / row.ours < must else "")


def _most(row: Row) -> str:
    most = row.workload.most
    return "" if most is None or not row.floor_share else f"{most:g}" + (" missed" if (row.ours or 0) > most else "")


def cells(record: Record, op: str) -> list[dict[str, str]]:
    """The rows of one operation, by column. Times are in microseconds. Empty columns are left out."""
    table = [
        {
            op: row.workload.name,
            "shape": row.workload.shape,
            "ours": _time(row.ours) or ("FAILED" if row.error else "skipped"),
            **{label: _time(row.microseconds.get(peer)) for peer, label in PEERS.items()},
            "speed-up": f"{row.speed_up:.2f}" if row.speed_up else "",
            "must": _must(row),
            "most": _most(row),
            "of floor": f"{row.floor_share:.0%}" if row.floor_share else "",
            **{f"MB, {label}": _time(row.megabytes.get(name)) for name, label in {"ours": "ours", **PEERS}.items()},
            **{f"host, {name}": _time(row.host_microseconds.get(name)) for name in ("ours", "torch", "empty op")},
        }
        for row in record.rows
        if row.workload.op == op
    ]
    return [{key: text for key, text in row.items() if any(other[key] for other in table)} for row in table]


def operations(record: Record) -> list[str]:
    return list(dict.fromkeys(row.workload.op for row in record.rows))


def remarks(record: Record) -> list[str]:
    return [f"{row.workload.name}: {text}" for row in record.rows for text in (*row.notes, row.error) if text]
