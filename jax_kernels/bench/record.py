"""The stored record of a benchmark run: its rows, the device and the versions."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax_kernels.bench.cases import BENCHMARKS
from jax_kernels.bench.workload import Workload

FORMAT = 1
# Two runs on one model of card differ by up to about this much.
NOISE = 0.05


@dataclasses.dataclass(frozen=True)
class Row:
    """The measurements of one workload.

    Attributes:
      workload: what was measured.
      microseconds: the time of one call, for "ours" and for each peer.
      floor: the roofline in microseconds (see `Case.floor_microseconds`), or 0 on a host without a GPU.
      served_by: the kernel that served each of our calls, or why XLA did.
      host_microseconds: the host time of one call, which only the torch front end measures.
      notes: why the row or a peer was skipped.
      error: why the row failed, if it did.
      megabytes: the peak memory of one call, beside its inputs and results.
    """

    workload: Workload
    microseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    floor: float = 0
    served_by: str = ""
    host_microseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    error: str | None = None
    megabytes: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def ours(self) -> float | None:
        return self.microseconds.get("ours")

    @property
    def speed_up(self) -> float | None:
        """The fastest peer's time divided by ours."""
        peers = [time for name, time in self.microseconds.items() if name != "ours"]
        return min(peers) / self.ours if peers and self.ours else None

    @property
    def floor_share(self) -> float | None:
        """The roofline time divided by ours, so 1 means that the hardware is fully used."""
        return self.floor / self.ours if self.floor and self.ours else None


@dataclasses.dataclass(frozen=True)
class Record:
    device: str
    clock: str  # "device", or "wall" on a host without a GPU
    frontend: str
    date: str
    versions: dict[str, str]
    rows: tuple[Row, ...]

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        rows = [row | {"speed_up": self.rows[i].speed_up} for i, row in enumerate(fields.pop("rows"))]
        for row in rows:
            del row["workload"]["folder"]
        head = json.dumps({"format": FORMAT, **fields}, indent=1).removesuffix("\n}")
        return head + ',\n "rows": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n ]\n}\n"


def _parse_row(fields: dict[str, Any]) -> Row:
    kept = {key: value for key, value in fields.items() if key != "speed_up"}
    workload = Workload(**fields["workload"])
    # A setting that is newer than the record takes its default.
    workload = workload.with_settings(**BENCHMARKS[workload.op].defaults | dict(workload.settings))
    for time in (*fields["microseconds"].values(), fields["floor"]):
        if isinstance(time, bool) or not isinstance(time, int | float) or not time >= 0:
            raise ValueError(f"the times of row {workload.name} must be numbers, got {time!r}")
    workload.shape  # noqa: B018  (It raises if a size is missing.)
    kept.update(workload=workload, notes=tuple(fields["notes"]))
    return Row(**kept)


def load_record(path: Path) -> Record:
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format")
        if version == FORMAT:
            return Record(**fields | {"rows": tuple(map(_parse_row, fields["rows"]))})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a benchmark record: {error!r}") from None
    raise ValueError(f"{path} has format {version}, and this release reads format {FORMAT}")


def _our_times(record: Record) -> dict[tuple[str, str], float]:
    return {(row.workload.op, row.workload.shape): row.ours for row in record.rows if row.ours}


def check_comparable(old: Record, device: str, workloads: Sequence[Workload]) -> None:
    if old.device != device:
        raise ValueError(f"the earlier run was on {old.device}, and this one is on {device}; times do not compare")
    if not _our_times(old).keys() & {(workload.op, workload.shape) for workload in workloads}:
        raise ValueError("the earlier run has none of these rows")


def regressions(old: Record, new: Record, tolerance: float = NOISE) -> Iterator[str]:
    """Yields a message for each row that both runs have, and that is now slower or no longer runs."""
    before = _our_times(old)
    pairs = [(row, time) for row in new.rows if (time := before.get((row.workload.op, row.workload.shape)))]
    for row, time in pairs:
        if not row.ours:
            yield f"{row.workload.name} took {time:.1f} us, and no longer runs"
        elif row.ours > time * (1 + tolerance):
            yield f"{row.workload.name} took {time:.1f} us, and now takes {row.ours:.1f} us"
