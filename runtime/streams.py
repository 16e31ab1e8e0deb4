"""Printing on standard output and standard error, which may be closed or may be a terminal."""

import os
import re
import sys
from contextlib import suppress
from typing import TextIO

from .errors import ClosedPipeError

# These are the control characters, Unicode's line separators and text direction overrides, and the surrogates with
# which Python represents the bytes of a file name that are not valid UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STANDARD_ERROR_DESCRIPTOR = 2


def printable(text: str) -> str:
    r"""Replace control characters with escapes such as \n, so that a file name cannot add lines or drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Print one line of plain text for the user on standard error. If that fails, the line is dropped."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def show(line: str) -> None:
    """Print one line of plain text on standard output."""
    print_now(printable(line))


def print_now(text: str) -> None:
    """Print text unchanged on standard output and flush it, so that the next program in a pipeline gets it at once."""
    try:
        print(f"{text}\n", end="", flush=True)  # A single write, so that Ctrl-C cannot separate a line from its end.
    except BrokenPipeError:
        raise ClosedPipeError("Standard output was closed before all was written.") from None


def open_closed_streams() -> None:
    """Connect each standard stream that the process was started without to the null device.

    Otherwise the next file to be opened would get that stream's descriptor, and libraries would print into the file.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STANDARD_ERROR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115


def discard(stream: TextIO) -> None:
    """Send the stream's buffered text and all later text to the null device, so that no flush can block or fail."""
    with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


def flush_or_discard(stream: TextIO) -> None:
    """Empty the stream's buffer. If Python's own flush at exit failed instead, it would change the exit code."""
    try:
        stream.flush()
    except OSError:
        discard(stream)
