"""One input to one output, which appears under its name only when it is complete."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..engine import Engine
from ..errors import InputError
from ..files import StrPath, flush, scratch_in
from ..images import IMAGE_SUFFIXES, visible
from .discovery import display_name, is_local
from .pipeline import Pipeline, Progress
from .settings import Settings
from .threads import interruptibly


def is_image(source: str) -> bool:
    return is_local(source) and Path(source).suffix.lower() in IMAGE_SUFFIXES and not Path(source).is_dir()


def process(
    source: StrPath,
    output: StrPath,
    engine: Engine,
    settings: Settings | None = None,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
    stop: threading.Event | None = None,
) -> int:
    """Turn a video, image, folder of frames, camera or URL into the file `output`, and return the number of frames.

    With the format png, an `output` that does not end in .png is a folder of frames. Ctrl-C or `stop` ends a live
    source and keeps the recording. For any other source they raise KeyboardInterrupt and leave nothing.
    """
    settings, path = settings or Settings(), Path(output)
    suffix = path.suffix.lower().removeprefix(".")
    folder = settings.format == "png" and suffix != "png"
    if not folder:
        if settings.format not in (None, suffix):
            raise InputError(f"{path} does not end in .{settings.format}. Change its name or the format.")
        settings = replace(settings, format=suffix)
    return write_output(str(source), path, folder, engine, settings, overwrite, progress, stop or threading.Event())


def write_output(
    source: str,
    path: Path,
    folder: bool,
    engine: Engine,
    settings: Settings,
    overwrite: bool,
    progress: Progress,
    stop: threading.Event,
    prefix: str = ".mam-",
    before_rename: Callable[[Path], None] = lambda draft: None,
) -> int:
    """`process`, with the format settled. The draft lies in a folder beside `path` whose name starts with `prefix`."""
    assert settings.format
    inputs = [name for name in (source, settings.background) if name and is_local(name)]
    _check_target(inputs, path, folder, overwrite)
    if settings.mode == "motion":
        engine.spec.require_motion()
    pipeline = Pipeline(engine, settings, stop, progress)
    with scratch_in(path.parent, prefix) as scratch:
        draft = scratch / "draft"
        try:
            interruptibly(lambda: pipeline.run(source, draft, str(settings.format), folder), stop)
            if not folder:
                flush(draft)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        _check_target(inputs, path, folder, overwrite)
        before_rename(draft)
        if folder and path.exists():
            path.replace(scratch / "replaced")
        draft.replace(path)
    if pipeline.lost:
        raise InputError(f"{pipeline.lost} The {pipeline.frames} frames before that are in {path}.")
    return pipeline.frames


def holds(target: Path, source: Path) -> bool:
    """Whether replacing `target` would destroy `source`, or writing it would add a frame to `source`."""
    if target.exists() and source.exists() and target.samefile(source):
        return True
    target, source = target.resolve(), source.resolve()
    return target in source.parents or (target.parent == source and target.suffix.lower() in IMAGE_SUFFIXES)


def _check_target(inputs: list[str], path: Path, folder: bool, overwrite: bool) -> None:
    for source in inputs:
        if holds(path, Path(source)):
            raise InputError(f"Writing {path} would change the input {display_name(source)}. Choose another output.")
    if not path.exists():
        return
    if path.is_dir() != folder or not (folder or path.is_file()):
        raise InputError(f"{path} exists and is not a {'folder' if folder else 'plain file'}. Choose another output.")
    if folder and any(
        entry.suffix != ".png" or entry.is_dir() for entry in path.iterdir() if entry.name != ".DS_Store"
    ):
        raise InputError(f"{path} holds more than PNG frames, so it is not replaced. Choose another output.")
    if not overwrite and (not folder or visible(path)):
        raise InputError(f"{path} exists. Add --overwrite to replace it.")
