"""Doing a batch's tasks, here or on another machine."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from ...backends import Library
from ...engine import Engine
from ...errors import MamError, first_line, message_for
from ...files import BusyError, claim
from ..job import Conversion, Progress, VideoRun, no_progress
from ..reading.locations import is_url
from ..settings import Settings
from ..writing.target import Target
from .ledger import Record
from .naming import Task

Status = Literal["done", "skipped", "stale", "failed"]


@dataclass(frozen=True)
class Outcome:
    """`skipped` means that the output was there and up to date. With `done`, `message` says what was left out."""

    task: Task
    status: Status
    message: str = ""
    frames: int = 0
    busy: bool = False  # It failed only because another run is writing the same output.
    damaged_frames: int = 0  # Of `frames`, those that were concealed.


@dataclass(kw_only=True)
class Worker:
    """Does tasks with one engine, which it opens on first need. One bad input never raises, however it fails."""

    engine_path: Path
    engine_digest: str
    settings: Settings
    overwrite: bool
    device: str | None = None
    threads: int | None = None
    library: Library | None = None

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.engine_path, self.device, self.threads, library=self.library)

    def outcome_without_work(self, task: Task) -> Outcome | None:
        """None if the task is still to be done."""
        if not os.path.lexists(task.output):
            return None
        try:
            reason = Record(task, self.engine_digest, self.settings).staleness()
        except Exception as error:
            return _failure(task, error)
        if reason is None:
            return Outcome(task, "skipped")
        if self.overwrite:
            return None
        return Outcome(task, "stale", f"{task.output} is stale: {reason}. Add --overwrite to redo it.")

    def do(self, task: Task, progress: Progress = no_progress) -> Outcome:
        engine = self.engine  # Its failure is no fault of this input, and ends the run.
        try:
            with claim(task.output):
                # Asked again, since another run, or a worker that died before it could say so, may have done it.
                if outcome := self.outcome_without_work(task):
                    return outcome
                record = Record(task, self.engine_digest, self.settings)
                target = Target(task.output, task.is_folder, self.overwrite)
                settings = replace(self.settings, format=task.format)
                on_complete = partial(record.write, record.stamp_input())
                run = VideoRun(source=task.source, engine=engine, settings=settings, progress=progress)
                written = Conversion(run, target, on_complete).write()
        except Exception as error:
            return _failure(task, error)
        return Outcome(task, "done", " ".join(written.notes), written.frames, damaged_frames=written.damaged_frames)

    def close(self) -> None:
        if "engine" in self.__dict__:
            self.engine.close()


def in_two_rounds(run: Callable[[Sequence[Task]], Iterable[Outcome]], tasks: Sequence[Task]) -> Iterator[Outcome]:
    """Leave the tasks that another run is doing until the end, when they may be done. So two runs share the work."""
    busy = []
    for outcome in run(tasks):
        if outcome.busy:
            busy.append(outcome.task)
        else:
            yield outcome
    yield from run(busy)


def _failure(task: Task, error: Exception) -> Outcome:
    if isinstance(error, MamError | OSError):
        message = message_for(error)
    else:  # Another library's message may quote any part of a URL.
        message = type(error).__name__ + ("" if is_url(task.source) else f": {first_line(error)}")
    return Outcome(task, "failed", message, busy=isinstance(error, BusyError))
