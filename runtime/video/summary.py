"""The summary of a `mam-run`: messages on standard error, and optionally JSON."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from ..command import say
from ..engine import Engine
from ..errors import ClosedPipeError, MamError, message_for
from ..files import STANDARD_STREAM, atomic, print_now, write_json
from .batches.worker import Outcome, Status
from .job import Progress, claim_output, log, run
from .reading.locations import display_name
from .settings import Settings

FORMAT = 1


@dataclass(frozen=True)
class _Entry:
    """One item of the "outputs" list in the JSON."""

    input: str
    output: str
    status: Status
    message: str = ""
    frames: int = 0
    damaged_frames: int = 0


class Summary:
    """Collects the result of each input and reports it. If `quiet`, only warnings and errors are printed."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._start = time.perf_counter()
        self._entries: list[_Entry] = []
        self.problems: list[str] = []  # It has an error line for each failed or stale output of a batch.

    def add(self, outcome: Outcome) -> None:
        """Record the outcome of one input of a batch."""
        name, output, message = outcome.task.name, str(outcome.task.output), outcome.message
        self._entries.append(_Entry(name, output, outcome.status, message, outcome.frames, outcome.damaged_frames))
        if outcome.status == "done":
            self._say(f"Wrote {output}: {outcome.frames} frames")
            if message:
                log.warning(message)
        elif outcome.status != "skipped":
            names_a_file = name in message or outcome.status == "stale"
            self.problems.append(f"error: {message}" if names_a_file else f"error: {name}: {message}")

    def run_single(
        self, source: str, output: str, engine: Engine, settings: Settings, overwrite: bool, progress: Progress
    ) -> None:
        """Process the single input of a run that is not a batch. A failure is recorded and then raised again."""
        name = display_name(source)
        start = time.perf_counter()
        try:
            with claim_output(source, output, engine, settings, overwrite) as target:
                written = run(source, target, engine, settings, progress=progress)
        except (MamError, OSError) as error:
            if not isinstance(error, ClosedPipeError):
                self._entries.append(_Entry(name, output, "failed", message_for(error)))
            raise
        for note in written.notes:
            log.warning(note)
        message = " ".join(written.notes)
        self._entries.append(_Entry(name, output, "done", message, written.frames, written.damaged_frames))
        rate = written.frames / (time.perf_counter() - start)
        where = "boxes" if output == STANDARD_STREAM else output
        self._say(f"Wrote {where}: {written.frames} frames at {rate:.1f} FPS on {engine.device}")

    def say_totals(self) -> None:
        for line in self.problems:
            say(line)
        totals = ", ".join(f"{count} {status}" for status, count in self._counts().items())
        damaged = [entry.damaged_frames for entry in self._entries if entry.damaged_frames]
        if damaged:
            totals += f". Damaged frames: {sum(damaged)}, in {len(damaged)} of those done"
        self._say(totals)

    @contextmanager
    def saved_to(self, destination: str | None) -> Iterator[None]:
        """When the block ends, write the JSON to `destination`: a file, "-" for standard output, or None for nowhere.

        The JSON is also written if the block fails, unless it fails before any input has a result.
        """
        if destination is None:
            yield
            return
        failure: BaseException | None = None
        # The file is prepared first, so that an unwritable path is reported before any work is done.
        with nullcontext() if destination == STANDARD_STREAM else atomic(Path(destination)) as temporary:
            try:
                yield
            except BaseException as error:
                if not self._entries:
                    raise
                failure = error
            content = self._as_json(finished=failure is None)
            if temporary:
                write_json(temporary, content)
            else:
                print_now(json.dumps(content))
        if failure:
            raise failure

    def _as_json(self, finished: bool) -> dict[str, Any]:
        return {
            "mam_vsod_run": FORMAT,
            "complete": finished and not self.problems,
            **self._counts(),
            "frames": sum(entry.frames for entry in self._entries),
            "damaged_frames": sum(entry.damaged_frames for entry in self._entries),
            "seconds": round(time.perf_counter() - self._start, 3),
            "outputs": [asdict(entry) for entry in self._entries],
        }

    def _counts(self) -> dict[str, int]:
        return {status: sum(entry.status == status for entry in self._entries) for status in get_args(Status)}

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(message)
