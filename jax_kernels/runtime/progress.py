"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# A log is not a terminal: it gets a line now and then.
_LOG_SECONDS = 10


def track(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Yields the items, and shows how many are done."""
    live = total > 0 and sys.stderr.isatty()
    shown = time.monotonic()
    try:
        if live:
            print(f"{label}: 0/{total}", end="\r", file=sys.stderr, flush=True)
        for done, item in enumerate(items, 1):
            yield item
            if live or time.monotonic() - shown > _LOG_SECONDS:
                print(f"{label}: {done}/{total}", end="\r" if live else "\n", file=sys.stderr, flush=True)
                shown = time.monotonic()
    finally:
        if live:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
