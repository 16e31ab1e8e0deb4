"""Progress on standard error: a bar on a terminal, or an occasional plain line in a log."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.text import Text

from .streams import printable, say

# The pause between two lines in a log is a tenth of the time elapsed so far, but within these limits in seconds.
SHORTEST_PAUSE, LONGEST_PAUSE = 10.0, 300.0

Item = TypeVar("Item")


class _Description(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(printable(task.description), no_wrap=True)


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_format_rate(task))


class Bar(progress.Progress):
    """Rich's `Progress`, with count, rate and time left. A task's `unit` field labels its rate, by default FPS."""

    def __init__(self, quiet: bool = False) -> None:
        console = Console(stderr=True)
        super().__init__(
            _Description(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _Rate(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,  # Otherwise Rich would send piped results to the terminal.
            disable=quiet or not console.is_terminal,
        )
        self._writes_lines = not quiet and not console.is_terminal
        self._ended = threading.Event()

    def start(self) -> None:
        if not self.disable:
            with suppress(OSError):
                super().start()
                self.console.show_cursor()  # Rich hides the cursor, and a killed process would leave it hidden.
        if self._writes_lines:
            self._ended = threading.Event()
            threading.Thread(target=self._write_lines, args=[self._ended], daemon=True).start()

    def stop(self) -> None:
        self._ended.set()
        if not self.disable:
            with suppress(OSError):
                super().stop()

    def refresh(self) -> None:
        with suppress(OSError):  # The work goes on if the terminal has been closed.
            super().refresh()

    def _write_lines(self, ended: threading.Event) -> None:
        start = time.monotonic()
        pause = SHORTEST_PAUSE
        while not ended.wait(pause):
            for task in self.tasks:
                if task.visible and not task.finished:
                    say(_format_log_line(task))
            elapsed = time.monotonic() - start
            pause = min(max(elapsed / 10, SHORTEST_PAUSE), LONGEST_PAUSE)


def counted(items: Iterable[Item], total: int, description: str, bar: progress.Progress) -> Iterator[Item]:
    """Yield `items`, and show how many are done. Rich's `track` would stop counting where no bar is drawn."""
    task = bar.add_task(description, total=total, unit="a second")
    try:
        for item in items:
            yield item
            bar.advance(task)
    finally:
        bar.remove_task(task)


def _format_log_line(task: progress.Task) -> str:
    """Return a line such as "Frames: 120/480, 24.0 FPS, 0:00:15 left", without the parts that are not known yet."""
    parts = [f"{task.completed:.0f}" + (f"/{task.total:.0f}" if task.total else "")]
    if task.speed:
        parts.append(_format_rate(task))
    if task.time_remaining:
        parts.append(f"{timedelta(seconds=round(task.time_remaining))} left")
    return f"{task.description}: {', '.join(parts)}"


def _format_rate(task: progress.Task) -> str:
    return f"{task.speed or 0:.1f} {task.fields.get('unit', 'FPS')}"
