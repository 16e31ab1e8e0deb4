"""The inputs in a folder tree."""

import stat
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES, visible
from .locations import VIDEO_SUFFIXES, real_path


@dataclass
class Survey:
    """`entries` are in order. Each is an input, with None, or something that might be one, with what is wrong."""

    entries: dict[Path, str | None] = field(default_factory=dict)
    photos_beside_videos: list[Path] = field(default_factory=list)


def find_inputs(root: Path) -> list[Path]:
    """A file itself. Under a folder: every video, and every folder that holds images but no video."""
    entries = survey(root).entries
    if problem := next(filter(None, entries.values()), None):
        raise InputError(problem)
    return list(entries)


def survey(root: Path, skip: Path | None = None) -> Survey:
    """As `find_inputs`, but an entry that cannot be read is noted and the search goes on. `skip` is not entered."""
    found = Survey()
    try:
        if not stat.S_ISDIR(root.stat().st_mode):
            return Survey({root: None})
    except (FileNotFoundError, ValueError):
        return Survey({root: f"There is no file or folder at {root}. Check the path."})
    except OSError as error:
        return Survey({root: _unreadable(root, error)})
    seen = {real_path(skip)} - {real_path(root)} if skip else set()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        if (real := real_path(folder)) not in seen:
            seen.add(real)
            waiting += reversed(_survey_folder(folder, found))
    return found if found.entries else Survey({root: f"There is no video and no image under {root}. Check the path."})


def _survey_folder(folder: Path, found: Survey) -> list[Path]:
    """Add what lies directly in `folder` to `found`, and return its subfolders."""
    try:
        paths = visible(folder)
    except OSError as error:
        found.entries[folder] = _unreadable(folder, error)
        return []
    subfolders, images, has_video = [], [], False
    for path in paths:
        suffix, problem = path.suffix.lower(), None
        try:
            mode = path.stat().st_mode
        except OSError as error:
            problem = _unreadable(path, error)
        else:
            if stat.S_ISDIR(mode):
                subfolders.append(path)
                continue
            if not stat.S_ISREG(mode):  # Opening a pipe would wait for ever.
                problem = f"{path} is not a plain file. Move it away, or name it as an input."
        if suffix in IMAGE_SUFFIXES:
            images.append(path)
        elif suffix in VIDEO_SUFFIXES:
            found.entries[path], has_video = problem, True
        elif problem and _may_be_folder(path):
            found.entries[path] = problem
    if has_video:
        found.photos_beside_videos += images
    elif images:
        found.entries[folder] = None
    return subfolders


def _may_be_folder(path: Path) -> bool:
    """A broken link with no suffix may stand for a disk that is not mounted."""
    try:
        return stat.S_ISLNK(path.lstat().st_mode) and not path.suffix
    except OSError:
        return True


def _unreadable(path: Path, error: OSError) -> str:
    return f"{path} cannot be read ({error.strerror}). Check its permissions and links, or move it away."
