"""Pseudo-labels for unlabelled footage, which a teacher network predicts.

Training reads frames in random order, so the cache folder keeps a JPEG copy of each labelled frame beside its label.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import torch
from rich.progress import Progress

from runtime.clips import CLIP_FRAMES
from runtime.errors import AccuracyError
from runtime.files import flush, write_json
from runtime.images import resize
from runtime.progress import counted
from runtime.scenes import is_cut

from .. import checkpoint, pretrained
from ..base import Network
from ..datasets import Video
from ..disk import cache_name, file_identity, require_free_space
from ..footage import FOOTAGE_COPIES, find_sources, most_clips, sample_clips
from .devices import mixed_precision
from .recipe import Settings
from .views import FEATURES_FOLDER

MAX_CLIPS = 2000
# On a CPU, each minute of --minutes allows this many clips. The starter labels them in 12 seconds on one Zen 5 core.
CLIPS_PER_MINUTE = 24
MIN_TEACHER_SIZE = 288  # A teacher's maps get worse below this input size, so a teacher never runs at a smaller one.
STORED_SCALE = 2  # Frames are stored this many times larger than the input size, so that crops of them stay sharp.
_BYTES_PER_PIXEL = 0.6  # An upper estimate for a stored JPEG frame and its PNG label together.
_MANIFEST = "clips.json"  # Lists the frames of each clip of one source video, as file names without a suffix.
_HIDDEN_COPIES = ".labels-v1"  # Release 0.2.0 kept the copies of the footage in a folder of this name.


def load_teacher(settings: Settings) -> Network | None:
    if not settings.teacher:
        return None
    return pretrained.load_network(settings.teacher, settings.teacher_backbone_file, "--teacher-backbone-file")


@contextmanager
def cleaning_up_copies(settings: Settings, say: Callable[[str], None]) -> Iterator[None]:
    """Delete the copies of the footage and their features if the block succeeds, or else tell the user where they are.

    An unfinished run keeps them so that it resumes quickly, and so does a run with --cache, which other runs may share.
    """
    cache = settings.cache_folder
    try:
        yield
        shutil.rmtree(cache / _HIDDEN_COPIES, ignore_errors=True)
        if not settings.cache:
            for name in (FOOTAGE_COPIES, FEATURES_FOLDER):
                shutil.rmtree(cache / name, ignore_errors=True)
            with suppress(OSError):  # The folder stays if the user has other files in it.
                cache.rmdir()
    finally:
        for folder in (cache / FOOTAGE_COPIES, cache / _HIDDEN_COPIES):
            if folder.exists():
                say(f"Copies of frames of your footage remain in {folder}. Deleting that folder only costs time.")


@dataclass(frozen=True)
class Teacher:
    """Labels the footage in `settings.videos` with `network`."""

    network: Network
    settings: Settings
    device: torch.device

    @property
    def _clip_budget(self) -> int:
        if self.settings.minutes and self.device.type == "cpu":
            return min(math.ceil(CLIPS_PER_MINUTE * self.settings.minutes), MAX_CLIPS)
        return MAX_CLIPS

    def digest(self) -> str:
        """Return a checksum of the teacher's weights."""
        return checkpoint.digest(checkpoint.state_of(self.network))

    def find_footage(self) -> list[Video | Path]:
        """Return the video files and the folders of frames that are to be labelled."""
        sources = find_sources(self.settings.videos, most=max(self._clip_budget, 2))
        # A video's existing labels are dropped, because `sample_clips` would take clips only from around them.
        return [x if isinstance(x, Path) else replace(x, labels=(None,) * len(x.frames)) for x in sources]

    def label_footage(self, extra_bytes_per_frame: int, bar: Progress) -> list[Video]:
        """Return labelled clips from all over `settings.videos`. Each clip is a `Video` with the name of its source.

        The check for free space includes the `extra_bytes_per_frame` that training will later add to the cache.
        """
        settings, sources, digest = self.settings, self.find_footage(), self.digest()
        available = list(counted(map(most_clips, sources), len(sources), "Measuring videos", bar))
        counts = _allocate_clips(self._clip_budget, available)
        folders = [self._folder(source, count, digest) for source, count in zip(sources, counts, strict=True)]
        missing = [index for index, folder in enumerate(folders) if not folder.is_dir()]

        stored_size = max(STORED_SCALE * settings.size, MIN_TEACHER_SIZE)
        frames = sum(counts[index] for index in missing) * CLIP_FRAMES
        bytes_per_frame = int(_BYTES_PER_PIXEL * stored_size**2) + extra_bytes_per_frame
        require_free_space(settings.cache_folder, frames * bytes_per_frame)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        task = bar.add_task("Labelling the footage", total=frames)
        for index in missing:
            with _complete_or_absent(folders[index]) as folder:
                manifest = []
                for number, sample in enumerate(sample_clips(sources[index], counts[index], stored_size)):
                    manifest.append(self._label_clip(_until_first_cut(sample.pixels), number, folder))
                    bar.advance(task, CLIP_FRAMES)
                write_json(folder / _MANIFEST, manifest)
                flush(folder / _MANIFEST)
        bar.remove_task(task)
        return [clip for source, folder in zip(sources, folders, strict=True) for clip in _stored_clips(source, folder)]

    def _folder(self, source: Video | Path, count: int, digest: str) -> Path:
        """Return the folder for this source's labelled clips. Its name is a hash of everything that they depend on."""
        files = [source] if isinstance(source, Path) else source.frames
        key = (digest, self.settings.size, count, [file_identity(file) for file in files])
        return self.settings.cache_folder / FOOTAGE_COPIES / cache_name(key)

    def _label_clip(self, frames: np.ndarray, number: int, folder: Path) -> list[str]:
        """Write each frame and its predicted mask to `folder`, and return their file names without the suffix."""
        stems = [f"{number:05d}-{t}" for t in range(len(frames))]
        for stem, frame, saliency in zip(stems, frames, self._predict(frames), strict=True):
            mask = (resize(saliency, *frame.shape[:2]) > 0.5) * np.uint8(255)
            (folder / f"{stem}.jpg").write_bytes(cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes())
            (folder / f"{stem}.png").write_bytes(cv2.imencode(".png", mask)[1].tobytes())
        return stems

    @torch.no_grad()
    def _predict(self, frames: np.ndarray) -> np.ndarray:
        size = max(self.settings.size, MIN_TEACHER_SIZE)
        clip = torch.from_numpy(np.stack([resize(frame, size, size) for frame in frames]))[None].to(self.device)
        # Some checkpoints overflow in FP16, so a GPU stays in FP32. A CPU may use bfloat16, which has FP32's range.
        with mixed_precision(torch.device("cpu")):
            maps = self.network(clip)[0].float()
        if not maps.isfinite().all():
            raise AccuracyError(f"The teacher {self.settings.teacher} gives NaN. Use an earlier checkpoint of it.")
        return maps.cpu().numpy()


@contextmanager
def _complete_or_absent(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which is renamed to `folder` if the block succeeds.

    Other processes may be filling the same cache. If one of them creates `folder` first, its folder is kept.
    """
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as scratch:
        temporary = Path(scratch, folder.name)
        temporary.mkdir()
        yield temporary
        try:
            temporary.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def _stored_clips(source: Video | Path, folder: Path) -> list[Video]:
    name = str(source) if isinstance(source, Path) else source.name
    return [
        Video(name, tuple(folder / f"{stem}.jpg" for stem in stems), tuple(folder / f"{stem}.png" for stem in stems))
        for stems in json.loads((folder / _MANIFEST).read_bytes())
    ]


def _until_first_cut(clip: np.ndarray) -> np.ndarray:
    cuts = [t for t, pair in enumerate(pairwise(clip), 1) if is_cut(*pair)]
    return clip[: min(cuts, default=len(clip))]


def _allocate_clips(total: int, available: list[int]) -> list[int]:
    """Divide `total` clips evenly among the sources, at least two each. Long sources make up for short ones."""
    counts = [0] * len(available)
    for sources_done, index in enumerate(np.argsort(available, kind="stable")):
        even_count = (total - sum(counts)) // (len(available) - sources_done)
        counts[index] = min(available[index], max(even_count, 2))
    return counts
