"""The options that `mam-bench` and `mam-eval` share."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from runtime.errors import UsageError
from runtime.files import atomic

Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Record the result.")]
Backbone = Annotated[Path | None, Option(help="The shipped weights' encoder, in place of the download.")]


def json_draft(stack: ExitStack, json: Path | None) -> Path | None:
    """Opened before the work, so that an unwritable folder fails at once."""
    if json and json.exists() and json.suffix.lower() != ".json":
        raise UsageError(f"--json would replace {json}. Give a name that ends in .json.")
    return stack.enter_context(atomic(json)) if json else None
