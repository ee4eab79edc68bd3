"""Tables and JSON on standard output. What users typed is shown as text, never as markup."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
# A file or a pipe has no width, so lines there are not wrapped.
_UNWRAPPED_WIDTH = 1000


def print_table(rows: Sequence[Mapping[str, Any]], left_aligned: int | None = None) -> None:
    """Prints rows under the first row's keys. With `left_aligned`, the columns after that many are aligned right."""
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, heading in enumerate(rows[0]):
        is_left = left_aligned is None or number < left_aligned
        table.add_column(Text(heading), justify="left" if is_left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text("".join(c if c.isprintable() else "?" for c in str(cell))) for cell in row.values()))
    Console(width=None if Console().is_terminal else _UNWRAPPED_WIDTH).print(table)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))
