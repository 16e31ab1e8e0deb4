"""Messages and progress bars for the long steps of an export or a benchmark."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from runtime.command import progress_bar
from runtime.progress import counted

Item = TypeVar("Item")


@dataclass(frozen=True)
class Reporter:
    """Tells the user what a long step is doing.

    `say` is called with each message. With `bars`, long loops also show a progress bar on standard error.
    """

    say: Callable[[str], None] = lambda message: None
    bars: bool = False

    def track(self, items: Sequence[Item], description: str) -> Iterator[Item]:
        """Yield `items`, with a progress bar that is labelled `description`."""
        with progress_bar(quiet=not self.bars) as bar:
            yield from counted(items, len(items), description, bar)


SILENT = Reporter()
