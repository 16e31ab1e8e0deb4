"""Processing many inputs into one output folder."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..backends import Library, check_device
from ..errors import UsageError
from ..files import STANDARD_STREAM, StrPath, remove_leftovers
from ..spec import read_spec
from .batches.cluster import run_on_ray
from .batches.planning import BatchPlan, Task, plan_batch
from .batches.worker import Outcome, Worker, run_and_retry_busy
from .job import Progress, log, no_progress
from .reading.discovery import MANIFEST_FOLDER, describe_earlier_outputs, describe_unsupported
from .reading.locations import is_file, location_of
from .settings import Settings
from .threads import StopRequest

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
    workers_per_gpu: int | None = None,
    on_plan: Callable[[BatchPlan], None] = lambda plan: None,
) -> Iterator[Outcome]:
    """Process many inputs into one folder. The work is done as you iterate over the result.

    A bad input does not stop the others. A second run does only what is unfinished, and two runs at once share the
    work. After Ctrl-C, a recording is kept and its outcome is yielded, and then the remaining inputs are abandoned
    with KeyboardInterrupt.

    Args:
        inputs: Videos, images, folder trees, cameras or URLs.
        folder: The output folder. Each output is named after its input, and a tree keeps its structure.
        engine: The path of an engine file.
        settings: What to make of each input. The default is an overlay.
        overwrite: Whether to redo stale outputs, instead of reporting them.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU is used if there is one.
        threads: The number of cores for each CPU engine. The default is all of them, or one with `ray`.
        ray: The address of a Ray cluster to spread the inputs over, or "local" to start one on this machine.
        progress: Called after each frame with the number of frames done and the total for that input, which is None
            if it is unknown. It is not called with `ray`.
        library: "onnxruntime" or "openvino", to choose which of them runs an ONNX file.
        workers_per_gpu: With `ray`, how many inputs each GPU processes at once. The default is 4, or fewer if a node
            has less than two cores for each worker.
        on_plan: Called before any work with the plan, which lists the `tasks` and the `unsupported` media files.

    Yields:
        The `Outcome` of each input.
    """
    settings = settings or Settings()
    engine_path = Path(engine).absolute()
    check_device(device)
    if ray and STANDARD_STREAM in inputs:
        raise UsageError("Ray's workers cannot read standard input. Leave out --ray, or name a file.")
    spec = read_spec(engine_path)
    if ray and (spec.cpu_only or (device is None and library == "openvino")):
        device = "cpu"  # Otherwise the workers would be placed on GPUs that they cannot use.
    if workers_per_gpu is not None:
        _check_workers_per_gpu(workers_per_gpu, ray, device)
    if settings.mode == "motion":
        spec.require_motion()
    if settings.background and is_file(settings.background):
        settings = replace(settings, background=str(Path(settings.background).resolve()))
    worker = Worker(
        engine_path=engine_path,
        engine_checksum=hashlib.sha256(engine_path.read_bytes()).hexdigest(),
        settings=settings,
        overwrite=overwrite,
        device=device,
        threads=threads,
        library=library,
    )

    plan = plan_batch([location_of(source) for source in inputs], Path(folder), settings)
    on_plan(plan)
    for output_folder in {Path(folder), *(task.output.parent for task in plan.tasks)}:
        remove_leftovers(output_folder)
        remove_leftovers(output_folder / MANIFEST_FOLDER)
    if len(plan.tasks) > len(plan.errors):
        with suppress(OSError):  # This marks an output folder, even if all of its outputs are in subfolders.
            Path(folder, MANIFEST_FOLDER).mkdir(parents=True)
    pending = []
    for task in plan.tasks:
        if task in plan.errors:
            yield Outcome(task, "failed", plan.errors[task])
        elif task in plan.earlier_videos:
            yield worker.check_earlier_video(task)
        elif outcome := worker.check_existing(task):
            yield outcome
        else:
            pending.append(task)
    if ray and pending:
        yield from run_on_ray(worker, pending, ray, workers_per_gpu)
    else:
        with closing(worker):
            yield from run_and_retry_busy(partial(_run_in_turn, worker, progress, StopRequest()), pending)
    # These warnings come last, so that they appear next to the summary.
    for warning in describe_earlier_outputs(plan.earlier_outputs) + describe_unsupported(plan.unsupported):
        log.warning(warning)


def _run_in_turn(worker: Worker, progress: Progress, stop: StopRequest, tasks: Sequence[Task]) -> Iterator[Outcome]:
    for task in tasks:
        if stop.is_set():  # Ctrl-C ended the previous task's recording, which it does without an exception.
            raise KeyboardInterrupt
        yield worker.process(task, progress, stop)


def _check_workers_per_gpu(count: int, ray: str | None, device: str | None) -> None:
    if count < 1:
        raise UsageError(f"--workers-per-gpu is {count}. Give 1 or more.")
    if not ray:
        raise UsageError("--workers-per-gpu needs Ray. Add --ray local, or leave it out.")
    if device == "cpu":
        raise UsageError("--workers-per-gpu is for GPUs, and this run is on the CPU. Leave it out, or use --threads.")
