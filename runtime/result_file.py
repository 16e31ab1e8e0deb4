"""The file that `--json` names in `mam-run`, `mam-bench` and `mam-eval`."""

import os
import re
from pathlib import Path
from typing import Any

from .errors import InputError
from .files import atomic, scratch_in, write_json

_HEAD_BYTES = 256  # A result's first key lies within this many bytes.


class ResultFile:
    """A JSON file that replaces nothing but an empty file or an earlier result of the same command.

    Args:
        path: Where to write the result.
        format_key: The first key in each of this command's results, such as "mam_vsod_run".
    """

    def __init__(self, path: Path, format_key: str) -> None:
        self.path, self._format_key = path, format_key

    def check(self) -> None:
        """Raise if the file cannot be written. Call this before the work, so that a bad path wastes no time."""
        self._check_replaceable()
        with scratch_in(self.path.parent):
            pass

    def write(self, result: dict[str, Any]) -> None:
        self._check_replaceable()
        with atomic(self.path) as temporary:
            write_json(temporary, result)

    def _check_replaceable(self) -> None:
        if os.path.lexists(self.path) and not (self.path.is_file() and self._is_empty_or_earlier_result()):
            raise InputError(
                f"--json would replace {self.path}, which is not an earlier result of this command. "
                "Choose another name, or remove it."
            )

    def _is_empty_or_earlier_result(self) -> bool:
        with self.path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        return not head or bool(re.match(rb'\s*\{\s*"%s"' % self._format_key.encode(), head))
