"""What every command shares: argument parsing, help, one-line errors, exit codes and output for the user."""

from __future__ import annotations

import logging
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

from cyclopts import App, Argument, ArgumentCollection, CycloptsError, Parameter, validators

from .errors import BackendError, ClosedPipeError, InputError, MamError, UsageError, is_out_of_memory, message_for
from .signals import handle_stop_signals
from .streams import flush_or_discard, open_closed_streams, print_now, printable, say

if TYPE_CHECKING:
    from rich.progress import Progress

__all__ = [
    "FIELDS_AS_OPTIONS", "POSITIONAL", "SEVERAL_VALUES", "Command", "Count", "ExitCode", "LogPrinter", "print_table",
    "progress_bar", "say",
]  # fmt: skip

# Annotate a dataclass with this to make each of its fields an option.
FIELDS_AS_OPTIONS = Parameter(name="*")
# Annotate a list with this to accept `--calib a b` as well as `--calib a --calib b`.
SEVERAL_VALUES = Parameter(consume_multiple=1, allow_leading_hyphen=False)
# Annotate a positional argument with this, or a misspelt option would be taken for its value.
POSITIONAL = Parameter(allow_leading_hyphen=False)

Count = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]

_PARSING_RULES = Parameter(
    allow_repeating=True,  # The last value counts, so a script can override its own defaults.
    allow_leading_hyphen=True,  # An option's value may be a file name such as -a.mp4.
    json_list=False,  # A value such as [1] or {a} is a file name, and not JSON.
    json_dict=False,
    negative_iterable=(),
)

# cyclopts 4, the last for Python 3.10, takes a lone "-" for an option. While it parses, this text replaces the "-".
# No real argument can contain a NUL character.
_ESCAPED_DASH = "\0-"

_HELP_WIDTH, _HELP_INDENT = 110, 30


class ExitCode(IntEnum):
    """The exit codes of a command that did not succeed."""

    FAILED = 1  # This is any failure without a code below, such as a full disk or a failed accuracy check.
    BAD_USAGE = 2
    BAD_INPUT = 3
    BATCH_INCOMPLETE = 4
    BACKEND_UNUSABLE = 5
    INTERRUPTED = 128 + 2  # A shell reports this code for a program that SIGINT ended.
    PIPE_CLOSED = 128 + 13  # A shell reports this code for a program that SIGPIPE ended.


class Command:
    """Turns a function into a program. Its parameters are the options, and its docstring is the help.

    An expected failure prints one line and exits with an `ExitCode`. `rewrite` may change the command line before it
    is parsed.
    """

    def __init__(self, function: Callable[..., None], rewrite: Callable[[Sequence[str]], list[str]] = list) -> None:
        self._function = function
        self._rewrite = rewrite

    def __call__(self, arguments: Sequence[str] | None = None) -> None:
        """Run the command with `arguments`, by default those of this process."""
        open_closed_streams()
        try:
            with handle_stop_signals(ExitCode.INTERRUPTED), _print_unhandled_logs():
                run = self.parse(sys.argv[1:] if arguments is None else arguments)
                run()
        except KeyboardInterrupt:
            say("Interrupted.")
            sys.exit(ExitCode.INTERRUPTED)
        except ClosedPipeError:
            flush_or_discard(sys.stdout)
            sys.exit(ExitCode.PIPE_CLOSED)
        except Exception as error:
            if not isinstance(error, MamError | ImportError | OSError) and not is_out_of_memory(error):
                raise  # This is a bug, so the traceback is wanted.
            say(f"error: {message_for(error)}")
            flush_or_discard(sys.stdout)
            sys.exit(_exit_code_for(error))
        finally:
            flush_or_discard(sys.stderr)

    def parse(self, arguments: Sequence[str]) -> Callable[[], None]:
        """Return the call that `arguments` ask for, without making it. Bad arguments raise `UsageError`."""
        app = App(
            default_command=self._function,
            default_parameter=_PARSING_RULES,
            config=_check_raw_values,
            help_flags=(),
            version_flags=(),
            print_error=False,
            exit_on_error=False,
        )
        options = list(takewhile(lambda argument: argument != "--", arguments))  # After "--", all are file names.
        if "--help" in options or "-h" in options:
            return partial(_print_help, app)
        if "--version" in options:
            return _print_version
        escaped = [_ESCAPED_DASH if argument == "-" else argument for argument in self._rewrite(arguments)]
        try:
            function, bound, _ = app.parse_args(escaped)
        except CycloptsError as error:
            cause = str(error).replace(repr(_ESCAPED_DASH), repr("-"))
            raise UsageError(f"{cause} See --help.") from None
        return partial(function, *bound.args, **bound.kwargs)


def _check_raw_values(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Restore each lone "-", and refuse values that cyclopts would misread. It calls this before converting them."""
    for argument in arguments:
        argument.tokens[:] = [
            token.evolve(value="-") if token.value == _ESCAPED_DASH else token for token in argument.tokens
        ]
        for token in argument.tokens:
            # cyclopts would silently round 2.5, and would take `--mode none` to mean the default mode.
            if _takes_integers(argument) and not re.fullmatch(r"\s*[-+]?\d+(_\d+)*\s*", token.value):
                raise UsageError(f"{argument.name} is {token.value!r}. Give a whole number.")
            choices = argument.get_choices()
            if choices and token.value not in choices:
                raise UsageError(f"{argument.name} is {token.value!r}. Choose from {', '.join(choices)}.")


def _takes_integers(argument: Argument) -> bool:
    return int in (argument.hint, *get_args(argument.hint))


def _print_help(app: App) -> None:
    """Print the help. The page that cyclopts makes would load Rich, and show Python types such as STR|PATHLIKE."""
    arguments = [argument for argument in app.assemble_argument_collection(parse_docstring=True) if argument.show]
    required = [_format_label(argument) for argument in arguments if argument.required]
    print("Usage:", Path(sys.argv[0]).name, *required, "[OPTIONS]")
    summary = app.help.partition("Args:")[0].strip()
    print(f"\n{textwrap.fill(' '.join(summary.split()), _HELP_WIDTH)}\n")
    rows = {_format_label(argument): _describe(argument) for argument in arguments}
    rows |= {"--version": "Show the toolkit's version.", "--help, -h": "Show this help."}
    for label, description in rows.items():
        start = f"  {label}  ".ljust(_HELP_INDENT)
        print(textwrap.fill(description, _HELP_WIDTH, initial_indent=start, subsequent_indent=" " * _HELP_INDENT))


def _format_label(argument: Argument) -> str:
    """Return an argument's name in the help, such as `INPUTS...`, `--raw`, `--size N` or `--backbone-file FILE`."""
    if argument.is_flag():
        is_on_by_default = argument.field_info.default is True
        return ", ".join(name for name in argument.names if is_on_by_default or name not in argument.negatives)
    value = "N" if _takes_integers(argument) else argument.name.rpartition("-")[2].upper()
    if argument.is_var_positional() or argument.parameter.consume_multiple:
        value += "..."
    return value if argument.field_info.is_positional_only else f"{', '.join(argument.names)} {value}"


def _describe(argument: Argument) -> str:
    words = (argument.parameter.help or "").split()
    if choices := argument.get_choices():
        words.append(f"[choices: {', '.join(choices)}]")
    default = argument.field_info.default
    if isinstance(default, str | int | float) and not argument.is_flag():
        words.append(f"[default: {default}]")
    return " ".join(words)


def _print_version() -> None:
    from importlib.metadata import version

    print(f"mam-vsod {version('mam-vsod')}")


class LogPrinter(logging.Handler):
    """Prints each logged warning or error as one line of plain text, after `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        super().__init__(logging.WARNING)
        self._prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        say(self._prefix + record.getMessage())


@contextmanager
def _print_unhandled_logs() -> Iterator[None]:
    """Replace Python's handler for loggers that have none, because it prints control characters unchanged."""
    previous, logging.lastResort = logging.lastResort, LogPrinter()
    try:
        yield
    finally:
        logging.lastResort = previous


def _exit_code_for(error: Exception) -> ExitCode:
    if is_out_of_memory(error):
        return ExitCode.FAILED
    if isinstance(error, UsageError):
        return ExitCode.BAD_USAGE
    if isinstance(error, InputError | FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError):
        return ExitCode.BAD_INPUT
    if isinstance(error, BackendError | ImportError):
        return ExitCode.BACKEND_UNUSABLE
    return ExitCode.FAILED


def progress_bar(quiet: bool = False) -> Progress:
    """Return a progress bar. If standard error is not a terminal, it writes an occasional plain line instead."""
    from .progress import Bar

    return Bar(quiet)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """Print a table on standard output, with its cells as plain text. Only `header` may contain line breaks."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(title=printable(title), box=box.SIMPLE_HEAD, title_justify="left")
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as captured:
        console.print(table)
    print_now(captured.get().removesuffix("\n"))
