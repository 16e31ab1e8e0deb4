"""An output's final path: checking what may be replaced there, and moving the finished output into place."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES
from ..reading.discovery import files_of
from ..reading.locations import is_file, is_folder, is_local, real_path

_BACKUP = "replaced"  # The previous output has this name while it is in the temporary folder.


@dataclass(frozen=True)
class Target:
    """The path of an output file, or of a folder of PNG frames.

    In the methods, `scratch` is a temporary folder on the same file system, which the caller deletes afterwards.
    """

    path: Path
    is_folder: bool
    overwrite: bool
    is_recording: bool = False  # Whether the source may be live, so that an earlier output cannot be made again.

    def check(self, inputs: Iterable[str | None]) -> None:
        """Raise if the output would change one of `inputs`, or replace something without the user's consent."""
        for source in inputs:
            if source and is_local(source) and _would_change(self.path, Path(source)):
                raise InputError(f"Writing {self.path} would change the input {source}. Choose another output.")
        self._check_existing_output()

    def check_frame_names(self, source: str) -> None:
        """Raise if an existing folder has PNG files that are not named as the frames of `source` would be."""
        if not (self.is_folder and self.path.is_dir()):
            return
        stems = {file.stem for file in files_of(Path(source))} if is_folder(source) else set()
        for file in self.path.glob("*.png"):
            if file.stem not in stems and not re.fullmatch(r"\d{6,7}", file.stem):
                raise InputError(
                    f"{self.path} holds other images, such as {file.name}, so it is not replaced. "
                    f"Choose another output, or give -o {self.path}/ with the slash to write inside it."
                )

    def _check_existing_output(self) -> None:
        path = self.path
        if not (path.is_symlink() or path.exists()):
            return
        if not (path.is_dir() if self.is_folder else path.is_file()):
            kind = "folder" if self.is_folder else "plain file"
            raise InputError(f"{path} exists and is not a {kind}. Choose another output.")
        entries = [entry for entry in path.iterdir() if entry.name != ".DS_Store"] if self.is_folder else []
        if any(entry.suffix != ".png" or entry.is_dir() for entry in entries):
            raise InputError(f"{path} holds more than PNG frames, so it is not replaced. Choose another output.")
        is_empty_folder = self.is_folder and not entries and not path.is_symlink()
        if self.overwrite or is_empty_folder:
            return
        if self.is_recording:
            raise InputError(
                f"{path} exists, and may be the only copy of a recording. Choose another output. "
                "Add --overwrite only if that recording may be lost."
            )
        raise InputError(f"{path} exists. Add --overwrite to replace it.")

    def publish(self, temporary: Path, scratch: Path) -> None:
        """Rename the finished output from its `temporary` path to the final one."""
        self._check_existing_output()
        if not self.is_folder:
            temporary.replace(self.path)
            return
        try:
            self.make_way(scratch)  # A rename cannot replace a folder that contains files.
            temporary.rename(self.path)
        finally:
            if not os.path.lexists(self.path):  # The rename failed, or Ctrl-C came before it.
                self._restore_backup(scratch)

    def make_way(self, scratch: Path) -> None:
        """Move the previous output, if there is one, into `scratch`."""
        if os.path.lexists(self.path):
            self.path.rename(scratch / _BACKUP)

    def put_back(self, scratch: Path) -> None:
        """Delete a live recording that has no frames, and restore the output that `make_way` moved."""
        if self.is_folder:
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)
        self._restore_backup(scratch)

    def _restore_backup(self, scratch: Path) -> None:
        if os.path.lexists(scratch / _BACKUP):
            (scratch / _BACKUP).rename(self.path)


def may_be_live(source: str) -> bool:
    """Return whether the source is a camera, URL, pipe or device, which may never deliver the same frames again."""
    return not is_local(source) or (os.path.lexists(source) and not is_file(source) and not is_folder(source))


def _would_change(output: Path, source: Path) -> bool:
    """Return whether writing `output` would destroy `source` or its frames, or would add a frame to `source`."""
    with suppress(OSError, ValueError):
        if output.samefile(source):
            return True
    output, source = real_path(output), real_path(source)
    if output in source.parents or (output.parent == source and output.suffix.lower() in IMAGE_SUFFIXES):
        return True
    # A folder of frames may contain symbolic links to the output, or to files in it.
    frames = files_of(source) if os.path.lexists(output) and is_folder(str(source)) else []
    linked_files = (real_path(frame) for frame in frames if frame.is_symlink())
    return any(output in (file, file.parent) for file in linked_files)
