"""From the inputs that were named to a batch's tasks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, list_images
from ..reading.discovery import not_a_plain_file, survey
from ..reading.locations import is_file, is_folder, is_local, real_path, stem_of
from ..settings import Settings
from ..stills.sequences import is_sequence
from .naming import Task, name_outputs


@dataclass(frozen=True)
class TaskList:
    """`problems` says why some of the tasks cannot be done. `passed_over` look like media, but are no input."""

    tasks: list[Task]
    problems: dict[Task, str]
    passed_over: list[Path]


def plan_tasks(inputs: Sequence[str], folder: Path, settings: Settings, is_done: Callable[[Task], bool]) -> TaskList:
    """A tree keeps its shape under `folder`. Each photo is a task, unless its folder `is_done` as a whole."""
    places: dict[str, Path] = {}
    photos: dict[str, Path] = {}
    unreadable: dict[str, str] = {}
    passed_over: list[Path] = []
    for given in inputs:
        if not is_local(given):
            places[given] = Path(stem_of(given))
            continue
        root = Path(given).absolute()
        if real_path(root) == real_path(folder):
            raise InputError(f"In {folder}, outputs could not be told from inputs. Choose another output folder.")
        found = survey(root, skip=folder)
        passed_over += found.passed_over
        for path in found.photos_beside_videos:
            photos.setdefault(_absolute(path), _place(path, root))
        for path, problem in found.entries.items():
            places.setdefault(_absolute(path), _place(path, root))
            if problem:
                unreadable[_absolute(path)] = problem
    # What cannot be read gets no output, so it must not push another input off its plain name.
    failing = name_outputs({source: places.pop(source) for source in unreadable}, folder, settings)
    for task in name_outputs(places, folder, settings):
        if is_folder(task.source) and not is_done(task) and (files := _unrelated_photos(Path(task.source), settings)):
            place = places.pop(task.source)
            photos |= {_absolute(path): place / stem_of(str(path)) for path in files}
    photos = {source: place for source, place in photos.items() if source not in places}
    for source in [source for source in photos if not is_file(source)]:  # Opening a pipe would wait for ever.
        unreadable[source] = not_a_plain_file(source)
        failing += name_outputs({source: photos.pop(source)}, folder, settings)
    tasks = name_outputs(places | photos, folder, settings, photos)
    problems = _clashes_with_inputs(tasks, {Path(source).parent for source in photos})
    problems |= {task: unreadable[task.source] for task in failing}
    return TaskList(tasks + failing, problems, [path for path in passed_over if _absolute(path) not in places])


def _place(path: Path, root: Path) -> Path:
    return (Path() if path == root else path.relative_to(root).parent) / stem_of(str(path))


def _unrelated_photos(folder: Path, settings: Settings) -> list[Path]:
    """Empty if the folder's pictures are a video's frames."""
    files = list_images(folder)
    video_wanted = settings.fps is not None or settings.format in ("mp4", "mov", "webm")
    return [] if is_sequence(files, video_wanted) else files


def _absolute(path: Path) -> str:
    """A link to a file keeps its own name."""
    return str(real_path(path) if is_folder(str(path)) else real_path(path.parent) / path.name)


def _clashes_with_inputs(tasks: Sequence[Task], photo_folders: set[Path]) -> dict[Task, str]:
    """No output may take the place of any input or of a folder above one, nor join a folder's frames or photos."""
    sources = {real_path(task.source) for task in tasks if is_local(task.source)} | photo_folders
    taken = {path for source in sources for path in (source, *source.parents)}
    return {
        task: f"Writing {task.output} would replace an input, or add to one. Choose another output folder."
        for task in tasks
        if (output := real_path(task.output)) in taken or (output.parent in sources and output.suffix in IMAGE_SUFFIXES)
    }
