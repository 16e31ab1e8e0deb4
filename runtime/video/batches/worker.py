"""The worker that processes a batch's tasks, either in this process or in a Ray actor."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from ...backends import Library
from ...engine import Engine
from ...errors import MamError, first_line, is_out_of_memory, message_for
from ...files import BusyError, claim
from ..job import Progress, kept_despite, no_progress, run
from ..reading.locations import is_url
from ..settings import DEFAULT_FPS, Settings
from ..threads import StopRequest
from ..writing.target import Target, may_be_live
from .manifest import Manifest
from .planning import Task

Status = Literal["done", "skipped", "stale", "failed"]


@dataclass(frozen=True)
class Outcome:
    """What happened to one input of a batch.

    Attributes:
        task: The input, as `task.name`, and its output path, as `task.output`.
        status: "done" if the output was written, "skipped" if it was already up to date, "stale" if it exists but is
            out of date, or "failed".
        message: Why the task is stale or failed. For a task that is done, any warnings, such as audio that was dropped.
        frames: The number of frames written. For a failed task, it is the length of the recording that was kept.
        busy: Whether the task failed only because another run is writing the same output.
        damaged_frames: How many of the frames were damaged in the input, and concealed by the decoder.
        stopped: Whether Ctrl-C ended this recording before its live source ended.
    """

    task: Task
    status: Status
    message: str = ""
    frames: int = 0
    busy: bool = False
    damaged_frames: int = 0
    stopped: bool = False


@dataclass(kw_only=True)
class Worker:
    """Processes tasks with one engine, which it opens for the first task. A bad input has a failed `Outcome`."""

    engine_path: Path
    engine_checksum: str
    settings: Settings
    overwrite: bool
    device: str | None = None
    threads: int | None = None
    library: Library | None = None
    _engine: Engine | None = field(default=None, init=False)

    def check_existing(self, task: Task) -> Outcome | None:
        """Return the outcome if an existing output settles the task, or None if the task must be processed."""
        if not os.path.lexists(task.output):
            return None
        try:
            reason = Manifest(task, self.engine_checksum, self.settings).stale_reason()
        except Exception as error:
            return _failure(task, error)
        if reason is None:
            return Outcome(task, "skipped")
        if self.overwrite:
            return None
        if may_be_live(task.source):  # The output may be the only copy of a recording.
            advice = "Move it away, or choose another output folder."
        else:
            advice = "Add --overwrite to redo it."
        return Outcome(task, "stale", f"{task.output} is stale: {reason}. {advice}")

    def check_earlier_video(self, task: Task) -> Outcome:
        """Return the outcome for a folder of images that an earlier run read as a video, and this run would not."""
        outcome = self.check_existing(task)
        if outcome and outcome.status != "stale":
            return outcome
        return Outcome(
            task,
            "stale",
            f"{task.output} is stale, and was made by reading {task.name} as a video. Add --fps {DEFAULT_FPS} "
            "--overwrite to redo it that way, or move it away to process the images as photos.",
        )

    def process(self, task: Task, progress: Progress = no_progress, stop: StopRequest | None = None) -> Outcome:
        """Process one task. This raises only after Ctrl-C or if the engine cannot be opened, which ends a batch."""
        if self._engine is None:
            self._engine = Engine(self.engine_path, self.device, self.threads, library=self.library)
        try:
            with claim(task.output):
                # Check again, because another run, or a worker that died before it could report, may have finished it.
                if outcome := self.check_existing(task):
                    return outcome
                manifest = Manifest(task, self.engine_checksum, self.settings)
                write_manifest = partial(manifest.write, manifest.fingerprint_input())
                settings = replace(self.settings, format=task.format)
                target = Target(task.output, task.is_folder, self.overwrite, may_be_live(task.source))
                result = run(
                    task.source,
                    target,
                    self._engine,
                    settings,
                    progress=progress,
                    stop=stop,
                    on_complete=write_manifest,
                )
        except Exception as error:
            return _failure(task, error)
        notes = " ".join(result.notes)
        return Outcome(task, "done", notes, result.frames, damaged_frames=result.damaged_frames, stopped=result.stopped)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


def run_and_retry_busy(
    process: Callable[[Sequence[Task]], Iterable[Outcome]], tasks: Sequence[Task]
) -> Iterator[Outcome]:
    """Run the tasks, and at the end retry the ones that another run had locked. This lets two runs share a batch."""
    busy = []
    for outcome in process(tasks):
        if outcome.busy:
            busy.append(outcome.task)
        else:
            yield outcome
    yield from process(busy)


def _failure(task: Task, error: Exception) -> Outcome:
    if isinstance(error, MamError | OSError) or is_out_of_memory(error):
        message = message_for(error)
    elif is_url(task.source):  # Another library's message could quote the URL's password.
        message = type(error).__name__
    else:
        message = f"{type(error).__name__}: {first_line(error)}"
    kept = kept_despite(error)
    return Outcome(task, "failed", message, kept.frames, isinstance(error, BusyError), kept.damaged_frames)
