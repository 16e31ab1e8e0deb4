"""Pseudo-labels for unlabelled footage, predicted by a teacher network and kept in the cache folder."""

import json
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import torch
from rich.progress import Progress

from runtime.clips import CLIP_FRAMES
from runtime.errors import AccuracyError
from runtime.files import atomic, write_json
from runtime.images import resize
from runtime.progress import counted
from runtime.scenes import is_cut

from .. import checkpoint, pretrained
from ..base import Network
from ..datasets import Video
from ..disk import cache_name, file_identity, require_free_space
from ..footage import find_sources, most_clips, sample_clips
from .devices import mixed_precision
from .recipe import Settings

CACHE_FORMAT = 1
MAX_CLIPS = 2000
# On a CPU, each minute of --minutes allows this many clips. The starter labels them in 12 seconds on one Zen 5 core.
CLIPS_PER_MINUTE = 24
MIN_TEACHER_SIZE = 288  # A teacher's maps get worse below this input size, so it is used even for a smaller student.
STORED_SCALE = 2  # Frames are stored this many times larger than the input size, so that crops of them stay sharp.
_BYTES_PER_PIXEL = 0.6  # An upper estimate for a stored JPEG frame and its PNG label together.
_MANIFEST = "clips.json"  # For each clip of one source, it lists the file names of the frames without their suffix.


def load_teacher(settings: Settings) -> Network | None:
    if not settings.teacher:
        return None
    return pretrained.load_network(settings.teacher, settings.teacher_backbone_file, "--teacher-backbone-file")


@dataclass(frozen=True)
class Teacher:
    network: Network
    settings: Settings
    device: torch.device

    def label_footage(self, extra_bytes_per_frame: int, bar: Progress) -> list[Video]:
        """Return labelled clips from all over `settings.videos`. Each clip is a `Video` with the name of its source.

        The check for free space includes the `extra_bytes_per_frame` that training will later add to the cache.
        """
        settings, total = self.settings, MAX_CLIPS
        if settings.minutes and self.device.type == "cpu":
            total = min(math.ceil(CLIPS_PER_MINUTE * settings.minutes), total)
        sources = [_without_labels(source) for source in find_sources(settings.videos, most=max(total, 2))]
        counts = _allocate_clips(total, list(counted(map(most_clips, sources), len(sources), "Measuring videos", bar)))
        digest = checkpoint.digest(checkpoint.state_of(self.network))
        folders = [self._folder(source, count, digest) for source, count in zip(sources, counts, strict=True)]
        missing = [index for index, folder in enumerate(folders) if not (folder / _MANIFEST).is_file()]

        stored_size = max(STORED_SCALE * settings.size, MIN_TEACHER_SIZE)
        frames = sum(counts[index] for index in missing) * CLIP_FRAMES
        bytes_per_frame = int(_BYTES_PER_PIXEL * stored_size**2) + extra_bytes_per_frame
        require_free_space(settings.cache_folder, frames * bytes_per_frame)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        task = bar.add_task("Labelling the footage", total=frames)
        for index in missing:
            folders[index].mkdir(parents=True, exist_ok=True)
            manifest = []
            for number, sample in enumerate(sample_clips(sources[index], counts[index], stored_size)):
                manifest.append(self._label_clip(_until_first_cut(sample.pixels), number, folders[index]))
                bar.advance(task, CLIP_FRAMES)
            # The manifest is written last, so that an interrupted run labels this source again.
            with atomic(folders[index] / _MANIFEST) as temporary:
                write_json(temporary, manifest)
        bar.remove_task(task)
        return [clip for source, folder in zip(sources, folders, strict=True) for clip in _stored_clips(source, folder)]

    def _folder(self, source: Video | Path, count: int, digest: str) -> Path:
        """Return the folder for this source's labelled clips. Its name is a hash of everything that they depend on."""
        files = [source] if isinstance(source, Path) else source.frames
        key = (digest, self.settings.size, count, [file_identity(file) for file in files])
        # The parent folder is hidden, so that a later search for footage does not find these frames.
        return self.settings.cache_folder / f".labels-v{CACHE_FORMAT}" / cache_name(key)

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
            raise AccuracyError(f"The teacher {self.settings.teacher} gives NaN. Use one from before it diverged.")
        return maps.cpu().numpy()


def _stored_clips(source: Video | Path, folder: Path) -> list[Video]:
    name = str(source) if isinstance(source, Path) else source.name
    return [
        Video(name, tuple(folder / f"{stem}.jpg" for stem in stems), tuple(folder / f"{stem}.png" for stem in stems))
        for stems in json.loads((folder / _MANIFEST).read_bytes())
    ]


def _without_labels(source: Video | Path) -> Video | Path:
    """Drop a video's own labels, because `sample_clips` would otherwise take clips only from around them."""
    return source if isinstance(source, Path) else replace(source, labels=(None,) * len(source.frames))


def _until_first_cut(clip: np.ndarray) -> np.ndarray:
    cuts = [t for t, pair in enumerate(pairwise(clip), 1) if is_cut(*pair)]
    return clip[: min(cuts, default=len(clip))]


def _allocate_clips(total: int, available: list[int]) -> list[int]:
    """Divide `total` clips evenly among the sources, at least two each. Long sources make up for short ones."""
    counts = [0] * len(available)
    for done, index in enumerate(np.argsort(available, kind="stable")):
        even_share = (total - sum(counts)) // (len(available) - done)
        counts[index] = min(available[index], max(even_share, 2))
    return counts
