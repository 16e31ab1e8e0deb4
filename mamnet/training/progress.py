"""The long steps before training, on a progress bar or in a log."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.progress import Progress

Item = TypeVar("Item")


def counted(items: Iterable[Item], total: int, description: str, bar: Progress) -> Iterator[Item]:
    """Yield `items`, and show how many are done. Rich's own `track` stops counting where no bar is drawn."""
    task = bar.add_task(description, total=total, unit="a second")
    try:
        for item in items:
            yield item
            bar.advance(task)
    finally:
        bar.remove_task(task)
