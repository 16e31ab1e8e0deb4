"""An output's place: what may be replaced there, and the replacing itself."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...images import IMAGE_SUFFIXES
from ..reading.locations import is_folder, is_local, real_path
from ..reading.stamps import files_of

_REPLACED = "replaced"


@dataclass(frozen=True)
class Target:
    """A file, or a folder of PNG frames."""

    path: Path
    is_folder: bool
    overwrite: bool

    def check(self, inputs: Iterable[str | None]) -> None:
        """Refuse to change one of `inputs`, or to replace what the user did not ask to have replaced."""
        for source in inputs:
            if source and is_local(source) and would_change(self.path, Path(source)):
                raise InputError(f"Writing {self.path} would change the input {source}. Choose another output.")
        self._check_what_is_there()

    def _check_what_is_there(self) -> None:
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
        if not self.overwrite and not is_empty_folder:
            raise InputError(f"{path} exists. Add --overwrite to replace it.")

    def publish(self, draft: Path, scratch: Path) -> None:
        """Give a finished draft the output's name."""
        self._check_what_is_there()
        if not self.is_folder:
            draft.replace(self.path)
            return
        self.make_way(scratch)  # A rename cannot replace a folder that holds files.
        try:
            draft.rename(self.path)
        except OSError:
            if os.path.lexists(scratch / _REPLACED):
                (scratch / _REPLACED).rename(self.path)
            raise

    def make_way(self, scratch: Path) -> None:
        """Move what is being replaced into `scratch`, with which it is removed in the end."""
        if os.path.lexists(self.path):
            self.path.rename(scratch / _REPLACED)

    def put_back(self, scratch: Path) -> None:
        """Undo `make_way`, and remove the empty recording that was begun since."""
        if self.is_folder:
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)
        if os.path.lexists(scratch / _REPLACED):
            (scratch / _REPLACED).rename(self.path)


def would_change(output: Path, source: Path) -> bool:
    """Whether replacing `output` would destroy `source` or its frames, or writing it would add a frame to `source`."""
    try:
        if output.samefile(source):
            return True
    except (OSError, ValueError):
        pass
    output, source = real_path(output), real_path(source)
    if output in source.parents or (output.parent == source and output.suffix.lower() in IMAGE_SUFFIXES):
        return True
    # A folder of frames may hold links to frames that lie elsewhere.
    frames = files_of(source) if os.path.lexists(output) and is_folder(str(source)) else []
    return any(output in (real := real_path(frame), real.parent) for frame in frames if frame.is_symlink())
