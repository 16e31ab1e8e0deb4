"""What every command shares: argument parsing, one-line errors, exit codes and progress."""

from __future__ import annotations

import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from .backends import Library
from .errors import BackendError, ClosedPipeError, InputError, MamError, UsageError, is_out_of_memory, message_for

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.table import Table

OPTIONAL_JSON_FILE = "[FILE.json]"

# The options of every command that opens an engine.
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if the engine can use one]")
]
LibraryOption = Annotated[Library | None, typer.Option(help="What runs an .onnx file. [default: the faster one]")]


class ExitCode(IntEnum):
    """How a command ends, if not with zero."""

    FAILED = 1  # For any reason but those below, such as a full disk or a failed check.
    BAD_USAGE = 2
    BAD_INPUT = 3
    BATCH_INCOMPLETE = 4
    BACKEND_UNUSABLE = 5
    INTERRUPTED = 130  # These two are what a shell reports of a program that SIGINT or SIGPIPE ended.
    PIPE_CLOSED = 141


def exit_code_for(error: Exception) -> ExitCode:
    if is_out_of_memory(error):
        return ExitCode.FAILED
    if isinstance(error, UsageError):
        return ExitCode.BAD_USAGE
    if isinstance(error, InputError | FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError):
        return ExitCode.BAD_INPUT
    return ExitCode.BACKEND_UNUSABLE if isinstance(error, BackendError | ImportError) else ExitCode.FAILED


class _Command(TyperCommand):
    """Adds two kinds of option, which are known by their metavar.

    One that ends in "..." takes several values: `--calib a b`. OPTIONAL_JSON_FILE takes the next argument only if that
    is a JSON file's name, and is otherwise "-".
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        metavars = {name: param.metavar or "" for param in self.params for name in param.opts}
        spread: list[str] = []
        option = ""
        for arg, following in zip(args, [*args[1:], ""], strict=False):
            if arg.startswith("-"):
                option = arg.partition("=")[0]
            elif metavars.get(option, "").endswith("...") and spread[-1] != option:
                spread.append(option)
            takes_no_value = metavars.get(arg) == OPTIONAL_JSON_FILE and not following.lower().endswith(".json")
            spread.append(f"{arg}=-" if takes_no_value else arg)
        return super().parse_args(ctx, spread)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"mam-vsod {version('mam-vsod')}")
        raise typer.Exit


_VERSION = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the toolkit's version and exit.")
]


def command(function: Callable[..., None]) -> typer.Typer:
    """Make a command line program that has --version, and ends expected failures with one line and an `ExitCode`."""

    @functools.wraps(function)
    def guarded(show_version: bool, **arguments: Any) -> None:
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
            raise typer.Exit(ExitCode.INTERRUPTED) from None
        except ClosedPipeError:
            _drop_unwritable_output()
            raise typer.Exit(ExitCode.PIPE_CLOSED) from None
        except Exception as error:
            if not isinstance(error, MamError | ImportError | OSError) and not is_out_of_memory(error):
                raise
            say(f"error: {message_for(error)}")
            _drop_unwritable_output()
            raise typer.Exit(exit_code_for(error)) from None
        finally:
            for stop, handler in previous.items():
                signal.signal(stop, handler)

    # Typer reads a command's options from its signature.
    signature = inspect.signature(function, eval_str=True)
    version = inspect.Parameter("show_version", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_VERSION)
    guarded.__signature__ = signature.replace(parameters=[*signature.parameters.values(), version])  # type: ignore[attr-defined]
    guarded.__annotations__ = function.__annotations__ | {version.name: _VERSION}
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(cls=_Command, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})(
        guarded
    )
    return app


def _drop_unwritable_output() -> None:
    """Python flushes standard output once more as it ends, and would then complain and change the exit code."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: str) -> None:
    """Tell the user, on standard error. File names in the message stay plain text."""
    print(message, file=sys.stderr, flush=True)


def progress_bar(quiet: bool = False) -> Progress:
    """A bar on a terminal. Anywhere else, a plain line now and then, and none in the first ten seconds."""
    from .progress import Bar

    return Bar(quiet)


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
