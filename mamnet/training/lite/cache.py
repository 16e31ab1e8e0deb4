"""The deep encoder's features of each view, in a file of their own."""

import math
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

from runtime.video.stills.reader import read_still

from ...disk import file_identity, name_for, require_room
from ...lite.encoders import STRIDE, DeepEncoder
from .views import View

FORMAT = 1  # Raise it when the features, or the way that a view is rendered, change.
VIEWS_AT_ONCE = 4

# One byte a value. The features are normalised, so that adds 3% of noise, which training does not mind.
_STORED = torch.float8_e4m3fn


class FeatureCache:
    """A file's name is a digest of all that it depends on, so a changed frame or encoder never finds old features."""

    def __init__(self, folder: Path, size: int, encoder_digest: str) -> None:
        self.folder, self.size, self._encoder_digest = folder / f"features-v{FORMAT}", size, encoder_digest
        self._shape = (1 + (size // STRIDE) ** 2, DeepEncoder.CHANNELS)
        self.bytes_per_view = math.prod(self._shape)

    def _path(self, view: View) -> Path:
        frame = file_identity(view.video.frames[view.index])
        key = (self._encoder_digest, self.size, *frame, view.box, view.kind, view.seed)
        return self.folder / f"{name_for(key)}.fp8"

    def _is_stored(self, view: View) -> bool:
        """The size is checked too, since a power cut may have left the file unfinished."""
        path = self._path(view)
        return path.is_file() and path.stat().st_size == self.bytes_per_view

    def read(self, view: View) -> Tensor:
        """Tokens (1 + h·w, 1152), as bytes for `decode`."""
        return torch.from_numpy(np.fromfile(self._path(view), np.uint8)).view(self._shape)

    @staticmethod
    def decode(stored: Tensor) -> Tensor:
        return stored.view(_STORED).float()

    def fill(self, views: Sequence[View], encode: Callable[[Tensor], Tensor], bar: Progress) -> None:
        """Store the features of those `views` that are missing."""
        missing = [view for view in views if not self._is_stored(view)]
        require_room(self.folder, len(missing) * self.bytes_per_view)
        task = bar.add_task("Caching deep features", total=len(missing))
        for start in range(0, len(missing), VIEWS_AT_ONCE):
            chosen = missing[start : start + VIEWS_AT_ONCE]
            pixels = np.stack([view.render(read_still(view.video.frames[view.index]), self.size) for view in chosen])
            for view, tokens in zip(chosen, encode(torch.from_numpy(pixels)).to(_STORED).cpu(), strict=True):
                # Other ranks and runs may be reading, so the file gets its name only when it is whole.
                draft = self._path(view).with_suffix(f".{uuid.uuid4().hex}")
                draft.write_bytes(tokens.view(torch.uint8).numpy().tobytes())
                draft.replace(self._path(view))
            bar.advance(task, len(chosen))
        bar.remove_task(task)
