"""What the two front ends' Index classes share: their arrays, and the checks on what they are given."""

from typing import NamedTuple, Self

from jax_kernels.kernels.search.planning.scoring import MAX_WIDTH
from jax_kernels.operations.index.scan import SCAN_DTYPES
from jax_kernels.operations.search.definition import check_metric
from jax_kernels.runtime import dtypes
from jax_kernels.runtime.shapes import Tensor

ROW_DTYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "float64")


class Leaves(NamedTuple):
    """An index's arrays. All but the frame have the rows along their first axis. scan.py makes the last four."""

    rows: Tensor
    scan: Tensor
    scales: Tensor
    terms: Tensor
    frame: Tensor


def checked_scan_dtype(database: Tensor, metric: object, scan_dtype: object) -> str:
    """Checks the arguments of a new index, and gives the name of its copy's dtype."""
    check_metric(metric)
    if len(database.shape) != 2 or not 0 < database.shape[1] <= MAX_WIDTH:
        raise ValueError(f"database must be [n, d] with d from 1 to {MAX_WIDTH}, got shape {tuple(database.shape)}")
    if dtypes.of(database) not in ROW_DTYPES:
        raise TypeError(f"database must have one of the dtypes {', '.join(ROW_DTYPES)}, got {dtypes.of(database)}")
    name = getattr(scan_dtype, "__name__", str(scan_dtype)).removeprefix("torch.")
    if name not in SCAN_DTYPES:
        raise ValueError(f"scan_dtype must be {' or '.join(SCAN_DTYPES)}, got {scan_dtype!r}")
    return name


class IndexBase:
    """The members of an Index that need no framework."""

    _leaves: Leaves
    _metric: str

    @classmethod
    def _of(cls, metric: str, leaves: Leaves) -> Self:
        made = object.__new__(cls)
        made._metric, made._leaves = metric, leaves
        return made

    @property
    def rows(self) -> Tensor:
        """The rows [n, d] as they were given, with those that were added after them."""
        return self._leaves.rows

    @property
    def metric(self) -> str:
        return self._metric

    @property
    def scan_dtype(self) -> str:
        return dtypes.of(self._leaves.scan)

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def __repr__(self) -> str:
        if not hasattr(self.rows, "dtype"):  # A pytree's leaves may be anything.
            return f"Index({self._leaves}, metric={self.metric!r})"
        shape = ",".join(map(str, self.rows.shape))
        return f"Index({dtypes.of(self.rows)}[{shape}], metric={self.metric!r}, scan_dtype={self.scan_dtype!r})"

    def _check_added(self, rows: Tensor) -> None:
        if len(rows.shape) != 2 or rows.shape[1] != self.rows.shape[1]:
            raise ValueError(
                f"rows must be [n, {self.rows.shape[1]}], as the index's are, got shape {tuple(rows.shape)}"
            )
        if dtypes.of(rows) != dtypes.of(self.rows):
            raise TypeError(f"rows must have the index's dtype, {dtypes.of(self.rows)}, got {dtypes.of(rows)}")
