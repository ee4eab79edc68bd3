"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# Where standard error is not a terminal, the count cannot be overwritten, so a new line is printed only this often.
_LOG_SECONDS = 10


def track(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Yields the items, and shows how many are done."""
    is_live = total > 0 and sys.stderr.isatty()
    last_shown = time.monotonic()
    try:
        if is_live:
            print(f"{label}: 0/{total}", end="\r", file=sys.stderr, flush=True)
        for done, item in enumerate(items, 1):
            yield item
            if is_live or time.monotonic() - last_shown > _LOG_SECONDS:
                print(f"{label}: {done}/{total}", end="\r" if is_live else "\n", file=sys.stderr, flush=True)
                last_shown = time.monotonic()
    finally:
        if is_live:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
