"""Many inputs into one folder. A second run does only what is unfinished, and two at once share the work."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..backends import check_device
from ..files import StrPath, remove_leftovers
from ..spec import read_spec
from .batches import ledger
from .batches.cluster import spread
from .batches.naming import plan_tasks
from .batches.worker import Outcome, Worker, in_two_rounds
from .job import Progress, log, no_progress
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
) -> Iterator[Outcome]:
    """Yield each input's outcome. `inputs` are files, folder trees, cameras or URLs. `ray` is an address or "local"."""
    settings, path = settings or Settings(), Path(engine).absolute()
    check_device(device)
    spec = read_spec(path)
    if settings.mode == "motion":
        spec.require_motion()
    if settings.background and is_file(settings.background):
        settings = replace(settings, background=str(Path(settings.background).resolve()))
    plan = plan_tasks([location_of(source) for source in inputs], Path(folder), settings)
    _warn_of_unused_photos(plan.unused_photos)
    for parent in {Path(folder), *(task.output.parent for task in plan.tasks)}:
        remove_leftovers(parent)
        remove_leftovers(parent / ledger.FOLDER)
    worker = Worker(path, hashlib.sha256(path.read_bytes()).hexdigest(), settings, overwrite, device, threads)
    waiting = []
    for task in plan.tasks:
        if task in plan.problems:
            yield Outcome(task, "failed", plan.problems[task])
        elif outcome := worker.outcome_without_work(task):
            yield outcome
        else:
            waiting.append(task)
    if ray and waiting:
        yield from spread(worker, waiting, ray)
        return
    with closing(worker):
        yield from in_two_rounds(lambda tasks: (worker.do(task, progress) for task in tasks), waiting)


def _warn_of_unused_photos(photos: Sequence[Path]) -> None:
    for parent, count in Counter(photo.parent for photo in photos).items():
        log.warning(
            f"Photos beside videos are not processed: {count} in {parent}. To have them done, name them as inputs."
        )
