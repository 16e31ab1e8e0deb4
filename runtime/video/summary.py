"""What `mam-run` says of its outputs: lines for a person, and JSON for a program."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from ..command import say
from ..errors import ClosedPipeError, MamError, message_for
from ..files import STANDARD_STREAM, atomic, print_now, write_json
from .batches.worker import Outcome, Status
from .job import VideoRun, log
from .reading.locations import display_name

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class _Entry:
    input: str
    output: str
    status: Status
    message: str = ""
    frames: int = 0
    damaged_frames: int = 0


class Summary:
    """If `quiet`, it says only warnings and errors. `problems` are the lines for a batch's failed and stale outputs."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._start = quiet, time.perf_counter()
        self._entries: list[_Entry] = []
        self.problems: list[str] = []

    def add(self, outcome: Outcome) -> None:
        """One of a batch's."""
        name, output, message = outcome.task.name, str(outcome.task.output), outcome.message
        counts = {"frames": outcome.frames, "damaged_frames": outcome.damaged_frames}
        self._entries.append(_Entry(input=name, output=output, status=outcome.status, message=message, **counts))
        if outcome.status == "done":
            self._say(f"Wrote {output}: {outcome.frames} frames")
            if message:
                log.warning(message)
        elif outcome.status != "skipped":
            is_named = name in message or outcome.status == "stale"
            self.problems.append(f"error: {message}" if is_named else f"error: {name}: {message}")

    def add_only(self, run: VideoRun, output: str, overwrite: bool) -> None:
        """Do the one run that there is. Its failure is noted, and raised."""
        name, start = display_name(run.source), time.perf_counter()
        try:
            written = run.to(output, overwrite)
        except (MamError, OSError) as error:
            if not isinstance(error, ClosedPipeError):
                self._entries.append(_Entry(input=name, output=output, status="failed", message=message_for(error)))
            raise
        counts = {"frames": written.frames, "damaged_frames": written.damaged_frames}
        self._entries.append(
            _Entry(input=name, output=output, status="done", message=" ".join(written.notes), **counts)
        )
        rate = written.frames / (time.perf_counter() - start)
        where = "boxes" if output == STANDARD_STREAM else output
        self._say(f"Wrote {where}: {written.frames} frames at {rate:.1f} FPS on {run.engine.device}")

    def say_totals(self) -> None:
        for line in self.problems:
            say(line)
        totals = ", ".join(f"{count} {status}" for status, count in self._counts().items())
        if damaged := [entry.damaged_frames for entry in self._entries if entry.damaged_frames]:
            totals += f". Damaged frames: {sum(damaged)}, in {len(damaged)} of those done"
        self._say(totals)

    @contextmanager
    def saved_to(self, place: str | None) -> Iterator[None]:
        """When the block ends, write the JSON to a file or to standard output, unless no input was reached."""
        if place is None:
            yield
            return
        failure: BaseException | None = None
        # Entered first, so that a file that cannot be written is known before the work.
        with nullcontext() if place == STANDARD_STREAM else atomic(Path(place)) as draft:
            try:
                yield
            except BaseException as error:
                if not self._entries:
                    raise
                failure = error
            if draft:
                write_json(draft, self._as_json(failure is None))
            else:
                print_now(json.dumps(self._as_json(failure is None)))
        if failure:
            raise failure

    def _as_json(self, ran_to_the_end: bool) -> dict[str, Any]:
        return {
            "mam_vsod_run": FORMAT,
            "complete": ran_to_the_end and not self.problems,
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
