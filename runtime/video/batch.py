"""Many inputs into one folder. A second run does only what is unfinished."""

import hashlib
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from ..backends import check_device
from ..engine import Engine
from ..errors import InputError, MamError, describe
from ..files import StrPath
from ..spec import read_spec
from .discovery import is_local
from .job import write_output
from .ledger import Record
from .naming import Task, plan_tasks
from .pipeline import Progress
from .settings import Settings


@dataclass(frozen=True)
class Outcome:
    """`skipped` means that the output was there and up to date."""

    task: Task
    status: Literal["done", "skipped", "stale", "failed"]
    message: str = ""
    frames: int = 0


@dataclass
class Worker:
    """Does tasks with one engine, which it opens on first need."""

    engine_path: Path
    engine_digest: str
    settings: Settings
    overwrite: bool
    device: str | None = None
    threads: int | None = None

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.engine_path, self.device, self.threads)

    def settled(self, task: Task) -> Outcome | None:
        """The outcome, if the task needs no work."""
        if not task.output.exists():
            return None
        reason = Record(task, self.engine_digest, self.settings).staleness()
        if reason is None:
            return Outcome(task, "skipped")
        return (
            None
            if self.overwrite
            else Outcome(task, "stale", f"{task.output} is stale: {reason}. Add --overwrite to redo it.")
        )

    def do(self, task: Task, progress: Progress = lambda done, total: None) -> Outcome:
        # Asked again here, since a worker may have died between finishing a task and saying so.
        if outcome := self.settled(task):
            return outcome
        engine = self.engine  # Its failure is no fault of this input, and ends the run.
        try:
            record = Record(task, self.engine_digest, self.settings)
            prefix = f".mam-{record.key}-"
            for leftover in task.output.parent.glob(f"{prefix}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            settings = replace(self.settings, format=task.format)
            frames = write_output(
                task.source, task.output, task.is_folder, engine, settings, self.overwrite, progress, threading.Event(),
                prefix, record.write,
            )  # fmt: skip
        except Exception as error:  # One bad file must not stop the rest, however it fails.
            return Outcome(task, "failed", describe(error) if isinstance(error, MamError | OSError) else repr(error))
        return Outcome(task, "done", frames=frames)

    def close(self) -> None:
        if "engine" in self.__dict__:
            self.engine.close()


def process_all(
    inputs: Sequence[StrPath],
    folder: StrPath,
    engine: StrPath,
    settings: Settings | None = None,
    overwrite: bool = False,
    device: str | None = None,
    threads: int | None = None,
    ray: str | None = None,
    progress: Progress = lambda done, total: None,
) -> Iterator[Outcome]:
    """Yield each input's outcome. `inputs` are files, folder trees, cameras or URLs. `ray` is an address or "local"."""
    settings, path = settings or Settings(), Path(engine).absolute()
    check_device(device)
    spec = read_spec(path)
    if settings.mode == "motion":
        spec.require_motion()
    if settings.background and Path(settings.background).is_file():
        settings = replace(settings, background=str(Path(settings.background).resolve()))
    tasks = plan_tasks([str(source) for source in inputs], Path(folder), settings)
    _protect_inputs(tasks)
    worker = Worker(path, hashlib.sha256(path.read_bytes()).hexdigest(), settings, overwrite, device, threads)
    waiting = []
    for task in tasks:
        if outcome := worker.settled(task):
            yield outcome
        else:
            waiting.append(task)
    if ray and waiting:
        from .cluster import spread

        yield from spread(worker, waiting, ray)
        return
    try:
        for task in waiting:
            yield worker.do(task, progress)
    finally:
        worker.close()


def _protect_inputs(tasks: Sequence[Task]) -> None:
    """No output may take the place of any input, or of a folder above one."""
    sources = [Path(task.source).resolve() for task in tasks if is_local(task.source)]
    taken = {path for source in sources for path in (source, *source.parents)}
    if clash := next((task.output for task in tasks if task.output.resolve() in taken), None):
        raise InputError(f"Writing {clash} would replace an input. Choose another output folder.")
