"""The summary of a `mam-run`: messages on standard error, and optionally JSON."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from ..errors import UsageError, message_for
from ..files import STANDARD_STREAM
from ..result_file import ResultFile
from ..streams import print_now, say
from .batches.planning import BatchPlan
from .batches.worker import Outcome, Status
from .job import RunResult, kept_despite, log
from .reading.locations import real_path

FORMAT_KEY, FORMAT = "mam_vsod_run", 1
_UNFINISHED = "unfinished"  # The status of an input that has no outcome, because the run was stopped or failed first.


@dataclass(frozen=True)
class _Entry:
    """One item of the "outputs" list in the JSON."""

    input: str
    output: str
    status: str = _UNFINISHED
    message: str = ""
    frames: int = 0
    damaged_frames: int = 0
    stopped: bool = False


class Summary:
    """Collects the result of each input and reports it.

    Args:
        quiet: Whether to print only warnings and errors.
        destination: Where the JSON goes: a file's name, "-" for standard output, or None for nowhere.
    """

    def __init__(self, quiet: bool, destination: str | None) -> None:
        self._quiet = quiet
        self._prints_json = destination == STANDARD_STREAM
        self._file = ResultFile(Path(destination), FORMAT_KEY) if destination and not self._prints_json else None
        self._start = time.perf_counter()
        self._entries: dict[object, _Entry] = {}  # A batch's entries are keyed by their tasks.
        self._passed_over: list[Path] = []
        self._earlier_outputs: list[Path] = []
        self.problems: list[str] = []  # This has an error line for each failed or stale output of a batch.

    def begin_batch(self, plan: BatchPlan) -> None:
        """List every input of a batch as unfinished, and the files that the batch leaves out."""
        self._check_file(task.output for task in plan.tasks)
        self._entries = {task: _Entry(task.name, str(task.output)) for task in plan.tasks}
        self._passed_over, self._earlier_outputs = plan.unsupported, plan.earlier_outputs

    def add(self, outcome: Outcome) -> None:
        """Record the outcome of one input of a batch."""
        name, output, message = outcome.task.name, str(outcome.task.output), outcome.message
        self._entries[outcome.task] = _Entry(
            name, output, outcome.status, message, outcome.frames, outcome.damaged_frames, outcome.stopped
        )
        if outcome.status == "done":
            self._say(f"Wrote {output}: {outcome.frames} frames")
            if message:
                log.warning(message)
        elif outcome.status != "skipped":
            names_a_file = name in message or outcome.status == "stale"
            self.problems.append(f"error: {message}" if names_a_file else f"error: {name}: {message}")

    def say_totals(self) -> None:
        """Print a batch's errors, and then how many inputs have each status."""
        if not self._entries:
            return
        for line in self.problems:
            say(line)
        counts = self._counts().items()
        totals = ", ".join(f"{count} {status}" for status, count in counts if count or status != _UNFINISHED)
        damaged = [entry.damaged_frames for entry in self._entries.values() if entry.damaged_frames]
        if damaged:
            totals += f". Damaged frames: {sum(damaged)}, in {len(damaged)} of those done"
        self._say(totals)

    @contextmanager
    def single_input(self, name: str, output: str, passed_over: list[Path]) -> Iterator[None]:
        """Record a run that is not a batch. The block calls `add_single` if it succeeds."""
        self._check_file([Path(output)])
        self._passed_over = passed_over
        try:
            yield
        except BaseException as error:
            status, message = ("failed", message_for(error)) if isinstance(error, Exception) else (_UNFINISHED, "")
            kept = kept_despite(error)
            self._entries[name] = _Entry(name, output, status, message, kept.frames, kept.damaged_frames)
            raise

    def add_single(self, name: str, output: str, result: RunResult, seconds: float, device: str) -> None:
        """Record the result of a run that is not a batch. It took `seconds` on `device`."""
        self._entries[name] = _Entry(
            name, output, "done", " ".join(result.notes), result.frames, result.damaged_frames, result.stopped
        )
        for note in result.notes:
            log.warning(note)
        where = "boxes" if output == STANDARD_STREAM else output
        self._say(f"Wrote {where}: {result.frames} frames at {result.frames / seconds:.1f} FPS on {device}")

    @contextmanager
    def saving_json(self) -> Iterator[None]:
        """Write the JSON when the block ends.

        It is also written after a failure, so that no earlier summary is mistaken for this run's. Only bad usage
        writes nothing.
        """
        try:
            yield
        except UsageError:
            raise
        except BaseException as error:
            self._write_json(message_for(error) if isinstance(error, Exception) else "Interrupted.")
            raise
        self._write_json("")

    def _check_file(self, outputs: Iterable[Path]) -> None:
        if not self._file:
            return
        path = real_path(self._file.path)
        places = {path, *path.parents}
        names = {place.name for place in places}  # Comparing names first saves resolving every path of a large batch.
        for output in outputs:
            if (output.name in names or output.is_symlink()) and real_path(output) in places:
                raise UsageError(f"--json {self._file.path} would be inside the output {output}. Put it beside that.")
        self._file.check()

    def _write_json(self, error: str) -> None:
        if self._file:
            self._file.write(self._as_json(error))
        elif self._prints_json:
            print_now(json.dumps(self._as_json(error)))

    def _as_json(self, error: str) -> dict[str, Any]:
        entries = self._entries.values()
        all_finished = all(entry.status in ("done", "skipped") and not entry.stopped for entry in entries)
        return {
            FORMAT_KEY: FORMAT,
            "complete": all_finished and not error and not self._passed_over,
            "error": error,
            **self._counts(),
            "frames": sum(entry.frames for entry in entries),
            "damaged_frames": sum(entry.damaged_frames for entry in entries),
            "seconds": round(time.perf_counter() - self._start, 3),
            "outputs": [asdict(entry) for entry in entries],
            "passed_over": [str(path) for path in self._passed_over],
            "earlier_outputs": [str(path) for path in self._earlier_outputs],
        }

    def _counts(self) -> dict[str, int]:
        statuses = [entry.status for entry in self._entries.values()]
        return {status: statuses.count(status) for status in (*get_args(Status), _UNFINISHED)}

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(message)
