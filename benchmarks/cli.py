"""`mam-bench` and `mam-eval`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from runtime import Engine
from runtime.backends import Library
from runtime.command import SEVERAL_VALUES, Command, Count, progress_bar, say
from runtime.errors import AccuracyError, UsageError
from runtime.result_file import ResultFile


@Command
def bench_main(
    *,
    engine: Annotated[Sequence[Path], SEVERAL_VALUES],
    ckpt: Path | None = None,
    batch: Annotated[Sequence[int], SEVERAL_VALUES] = (),
    runs: Count = None,
    device: str | None = None,
    library: Library | None = None,
    compile: bool = True,
    memory: bool = True,
    backbone_file: Path | None = None,
    json: Path | None = None,
) -> None:
    """Print the paper's table of MACs and latency for this machine. Exit with 1 if an engine's results are wrong.

    Args:
        engine: Engine files, all made from one checkpoint.
        ckpt: The engines' checkpoint. By default the one that model.json names.
        batch: More batch sizes at which to measure FPS.
        runs: The number of timed runs. By default 10 on a CPU, and 200 on a GPU.
        device: cpu, cuda or cuda:N. By default a GPU, if the engine can use one.
        library: The library that runs an .onnx file. By default the faster one.
        compile: On a GPU, also measure torch.compile, which takes minutes to tune.
        memory: Measure the loading time and the peak memory, in a new process for each row.
        backbone_file: A local copy of the shipped weights' encoder, in place of the download.
        json: Also write the results to this file. It may replace only earlier results.
    """
    from .speed import benchmark
    from .tables import print_speed

    json_file = _check_json_file(json, "mam_vsod_benchmark")
    result = benchmark(
        engine, ckpt, batches=batch, runs=runs, device=device, compiled=compile, memory=memory, say=say,
        backbone_file=backbone_file, library=library, bars=True,
    )  # fmt: skip
    try:
        print_speed(result)
    finally:  # The results are saved even if the reader of standard output has exited.
        if json_file:
            json_file.write(result)
    advice = "Export or build it again."
    if failed := [row for row in result["rows"] if row["parity"] is False]:
        raise AccuracyError(
            " ".join(f"{row['name']} is too far from PyTorch. {row.get('second_opinion', advice)}" for row in failed)
        )


@Command
def eval_main(
    *,
    data: Path,
    engine: Annotated[Sequence[Path], SEVERAL_VALUES] = (),
    ckpt: Path | None = None,
    pred: Path | None = None,
    refine: bool = False,
    split: str | None = None,
    size: int = 288,
    device: str | None = None,
    library: Library | None = None,
    backbone_file: Path | None = None,
    json: Path | None = None,
) -> None:
    """Score maps with the authors' S-measure, MAE and max F, and with boundary F and flicker.

    An engine's motion head is scored too.

    Args:
        data: A labelled data set.
        engine: Engine files to score and compare.
        ckpt: A checkpoint, `lite` or `starter`, to run in PyTorch.
        pred: A folder of finished maps, as <video>/<frame>.png.
        refine: Score refined maps, which are those that mam-run draws.
        split: The split to score. By default val, or all of a data set that has no splits.
        size: The input size for --ckpt.
        device: cpu, cuda or cuda:N. By default a GPU, if the engine can use one.
        library: The library that runs an .onnx file. By default the faster one.
        backbone_file: A local copy of the shipped weights' encoder, in place of the download.
        json: Also write the scores to this file. It may replace only earlier scores.
    """
    if not (engine or ckpt or pred):
        raise UsageError("There is nothing to score. Give --engine, --ckpt or --pred.")
    if refine and not (engine or ckpt):
        raise UsageError("--refine runs the network again, so it cannot improve --pred. Give --engine or --ckpt.")
    from mamnet.datasets import find_videos, require_split

    from . import accuracy

    videos = find_videos(data, split or "val")
    if split:
        require_split(data, split)
    json_file = _check_json_file(json, "mam_vsod_scores")
    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(path, device, library=library)) for path in engine]
        networks = list(zip(engine, engines, strict=True))
        if ckpt:
            networks.append((ckpt, stack.enter_context(accuracy.checkpoint_engine(ckpt, size, device, backbone_file))))
        candidates = [(path, refine, accuracy.from_engine(opened, refine)) for path, opened in networks]
        if pred:
            candidates.append((pred, False, accuracy.from_folder(pred, videos)))
        motion_videos = accuracy.with_motion_labels(videos)
        motion_engines = {index: opened for index, opened in enumerate(engines) if opened.spec.motion and motion_videos}
        frames = len(candidates) * sum(len(video.frames) for video in videos)
        frames += len(motion_engines) * sum(len(video.frames) for video in motion_videos)
        with progress_bar() as bar:
            advance = partial(bar.advance, bar.add_task("Frames", total=frames))
            results: list[dict[str, Any]] = [
                {"name": str(name), "refined": refined, **accuracy.evaluate(videos, source, advance)}
                for name, refined, source in candidates
            ]
            for result, (_, opened) in zip(results, networks, strict=False):
                result["library"] = opened.backend.library
            for index, opened in motion_engines.items():
                results[index]["motion"] = accuracy.evaluate_motion(motion_videos, opened, advance)
    for other in results[1:]:
        other["difference"] = accuracy.difference(other, results[0])
    try:
        accuracy.print_scores(results)
    finally:  # The scores are saved even if the reader of standard output has exited.
        if json_file:
            json_file.write({"mam_vsod_scores": accuracy.FORMAT, **results[0], "others": results[1:]})


def _check_json_file(path: Path | None, format_key: str) -> ResultFile | None:
    """Return the file that `--json` names, if any, after checking that it may be written."""
    if path is None:
        return None
    file = ResultFile(path, format_key)
    file.check()
    return file
