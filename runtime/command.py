"""What every command shares: argument parsing, one-line errors and progress bars."""

from __future__ import annotations

import functools
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from .errors import MamError, describe, is_out_of_memory

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.table import Table


class _Command(TyperCommand):
    """Lets an option whose metavar ends in "..." take several values: `--calib a b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        greedy = {name for param in self.params if (param.metavar or "").endswith("...") for name in param.opts}
        spread: list[str] = []
        option = ""
        for arg in args:
            if arg.startswith("-"):
                option = arg.partition("=")[0]
            elif option in greedy and spread[-1] != option:
                spread.append(option)
            spread.append(arg)
        return super().parse_args(ctx, spread)


def command(function: Callable[..., None]) -> typer.Typer:
    """Make a command line program that ends expected failures with one line and exit status 1."""

    @functools.wraps(function)
    def guarded(**arguments: Any) -> None:
        # A service manager's SIGTERM and a closed terminal's SIGHUP must clean up as Ctrl-C does. nohup ignores that.
        stops = [signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else [])]
        previous = {
            stop: signal.signal(stop, signal.default_int_handler)
            for stop in stops
            if signal.getsignal(stop) != signal.SIG_IGN
        }
        try:
            function(**arguments)
        except KeyboardInterrupt:
            say("Interrupted.")
            raise typer.Exit(130) from None
        except Exception as error:
            if not isinstance(error, MamError | ImportError | OSError) and not is_out_of_memory(error):
                raise
            say(f"error: {describe(error)}")
            raise typer.Exit(1) from None
        finally:
            for stop, handler in previous.items():
                signal.signal(stop, handler)

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(cls=_Command, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})(
        guarded
    )
    return app


def say(message: str) -> None:
    """Tell the user, on standard error. File names in the message stay plain text."""
    print(message, file=sys.stderr, flush=True)


def progress_bar() -> Progress:
    """A bar with count, rate and time left. It draws only on a terminal."""
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Rate(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed or 0:.1f} {task.fields.get('unit', 'FPS')}")

    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        Rate(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Print a table on standard output, with its cells as plain text."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table: Table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left")
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
