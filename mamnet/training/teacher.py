"""Labels for plain footage, made by a checkpoint that the user already has."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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

from .. import checkpoint
from ..base import Network
from ..datasets import Video
from ..disk import file_identity, name_for, require_room
from ..footage import find_sources, most_clips, sample_clips
from .precision import mixed_precision
from .recipe import Settings

FORMAT = 1
MOST_CLIPS = 2000
# On a CPU, each of --minutes allows this many clips. The starter labels them in 12 seconds on one Zen 5 core.
CLIPS_PER_MINUTE = 24
TRAINED_SIZE = 288  # A teacher runs at this size or more, even for a small student, as its maps get worse below it.
STORED_SCALE = 2  # Frames are stored larger than the network takes them, so that crops of them are sharp too.
_LIST = "clips.json"
_BYTES_PER_PIXEL = 0.6  # A stored frame and its label take at most this much.


@dataclass(frozen=True)
class Teacher:
    network: Network
    settings: Settings
    device: torch.device

    def label_footage(self, later_bytes_per_frame: int, bar: Progress) -> list[Video]:
        """Clips from all over `settings.videos`, each named after its source. They are kept in the cache.

        The cache must also have room for the `later_bytes_per_frame` that training will add to it.
        """
        settings, total = self.settings, MOST_CLIPS
        if settings.minutes and self.device.type == "cpu":
            total = min(math.ceil(CLIPS_PER_MINUTE * settings.minutes), total)
        sources = [_without_labels(source) for source in find_sources(settings.videos, most=max(total, 2))]
        counts = _share_out(total, list(counted(map(most_clips, sources), len(sources), "Measuring videos", bar)))
        digest = checkpoint.digest(checkpoint.state_of(self.network))
        work = [
            (source, count, self._folder(source, count, digest)) for source, count in zip(sources, counts, strict=True)
        ]
        missing = [(source, count, folder) for source, count, folder in work if not (folder / _LIST).is_file()]
        frame_bytes = int(_BYTES_PER_PIXEL * self._stored_size**2) + later_bytes_per_frame
        frames = sum(count for _, count, _ in missing) * CLIP_FRAMES
        require_room(settings.cache_folder, frames * frame_bytes)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        labelling = bar.add_task("Labelling the footage", total=frames)
        for source, count, folder in missing:
            self._label(source, count, folder, partial(bar.advance, labelling, CLIP_FRAMES))
        bar.remove_task(labelling)
        return [
            Video(_name(source), *(tuple(folder / f"{stem}.{kind}" for stem in stems) for kind in ("jpg", "png")))  # type: ignore[arg-type]
            for source, _, folder in work
            for stems in json.loads((folder / _LIST).read_bytes())
        ]

    @property
    def _stored_size(self) -> int:
        return max(STORED_SCALE * self.settings.size, TRAINED_SIZE)

    def _folder(self, source: Video | Path, count: int, digest: str) -> Path:
        """Where this source's labelled clips are kept. The name changes with anything that they depend on."""
        files = [source] if isinstance(source, Path) else source.frames
        key = (digest, self.settings.size, count, [file_identity(file) for file in files])
        return self.settings.cache_folder / f".labels-v{FORMAT}" / name_for(key)  # Hidden, so never taken for footage.

    def _label(self, source: Video | Path, count: int, folder: Path, after_clip: Callable[[], None]) -> None:
        """The list of clips is written last, so a killed run labels this source again."""
        stored_size, clips = self._stored_size, []
        folder.mkdir(parents=True, exist_ok=True)
        for number, sample in enumerate(sample_clips(source, count, stored_size)):
            shot = _first_shot(sample.pixels)
            clips.append([f"{number:05d}-{t}" for t in range(len(shot))])
            for stem, frame, saliency in zip(clips[-1], shot, self._maps(shot), strict=True):
                label = (resize(saliency, stored_size, stored_size) > 0.5) * np.uint8(255)
                (folder / f"{stem}.jpg").write_bytes(cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes())
                (folder / f"{stem}.png").write_bytes(cv2.imencode(".png", label)[1].tobytes())
            after_clip()
        with atomic(folder / _LIST) as draft:
            write_json(draft, clips)

    @torch.no_grad()
    def _maps(self, frames: np.ndarray) -> np.ndarray:
        size = max(self.settings.size, TRAINED_SIZE)
        clip = torch.from_numpy(np.stack([resize(frame, size, size) for frame in frames]))[None].to(self.device)
        # Some checkpoints overflow FP16, so a GPU computes in FP32. Bfloat16 has the range of FP32.
        with mixed_precision(torch.device("cpu")):
            maps = self.network(clip)[0].float()
        if not maps.isfinite().all():
            raise AccuracyError(f"The teacher {self.settings.teacher} gives NaN. Use one from before it diverged.")
        return maps.cpu().numpy()


def _without_labels(source: Video | Path) -> Video | Path:
    """Clips of a labelled video would be taken only from around its labels."""
    return source if isinstance(source, Path) else replace(source, labels=(None,) * len(source.frames))


def _first_shot(clip: np.ndarray) -> np.ndarray:
    cuts = [t for t, pair in enumerate(pairwise(clip), 1) if is_cut(*pair)]
    return clip[: min(cuts, default=len(clip))]


def _name(source: Video | Path) -> str:
    return str(source) if isinstance(source, Path) else source.name


def _share_out(total: int, lengths: list[int]) -> list[int]:
    """Equal shares of `total`, at least two each. What a short source cannot fill goes to the longer ones."""
    counts = [0] * len(lengths)
    for done, index in enumerate(np.argsort(lengths, kind="stable")):
        counts[index] = min(lengths[index], max((total - sum(counts)) // (len(lengths) - done), 2))
    return counts
