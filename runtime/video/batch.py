"""Many inputs into one folder. A second run does only what is unfinished, and two at once share the work."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..backends import Library, check_device
from ..errors import UsageError
from ..files import STANDARD_STREAM, StrPath, remove_leftovers
from ..spec import read_spec
from .batches import ledger
from .batches.cluster import spread
from .batches.naming import Task
from .batches.planning import plan_tasks
from .batches.worker import Outcome, Worker, in_two_rounds
from .job import Progress, log, no_progress
from .reading.discovery import describe_passed_over
from .reading.locations import is_file, location_of
from .settings import Settings

__all__ = ["Outcome", "process_all"]


def process_all(
    inputs: Sequence[StrPath],
    folder: StrPath,
    engine: StrPath,
    settings: Settings | None = None,
    overwrite: bool = False,
    device: str | None = None,
    threads: int | None = None,
    ray: str | None = None,
    progress: Progress = no_progress,
    *,
    library: Library | None = None,
) -> Iterator[Outcome]:
    """Yield each input's outcome. `inputs` are files, folder trees, cameras or URLs. `ray` is an address or "local"."""
    settings, path = settings or Settings(), Path(engine).absolute()
    check_device(device)
    if ray and STANDARD_STREAM in inputs:
        raise UsageError("Ray's workers cannot read standard input. Leave out --ray, or name a file.")
    spec = read_spec(path)
    if settings.mode == "motion":
        spec.require_motion()
    if settings.background and is_file(settings.background):
        settings = replace(settings, background=str(Path(settings.background).resolve()))
    worker = Worker(
        engine_path=path,
        engine_digest=hashlib.sha256(path.read_bytes()).hexdigest(),
        settings=settings,
        overwrite=overwrite,
        device=device,
        threads=threads,
        library=library,
    )

    def is_done(task: Task) -> bool:
        outcome = worker.outcome_without_work(task)
        return outcome is not None and outcome.status == "skipped"

    listed = plan_tasks([location_of(source) for source in inputs], Path(folder), settings, is_done)
    for parent in {Path(folder), *(task.output.parent for task in listed.tasks)}:
        remove_leftovers(parent)
        remove_leftovers(parent / ledger.FOLDER)
    waiting = []
    for task in listed.tasks:
        if task in listed.problems:
            yield Outcome(task, "failed", listed.problems[task])
        elif outcome := worker.outcome_without_work(task):
            yield outcome
        else:
            waiting.append(task)
    if ray and waiting:
        yield from spread(worker, waiting, ray)
    else:
        with closing(worker):
            yield from in_two_rounds(lambda tasks: (worker.do(task, progress) for task in tasks), waiting)
    for sentence in describe_passed_over(listed.passed_over):  # Last, so that it stands with the summary.
        log.warning(sentence)
