"""Labels for plain footage, made by a checkpoint that the user already has."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import torch

from runtime.clips import CLIP_FRAMES
from runtime.errors import AccuracyError
from runtime.files import atomic, write_json
from runtime.images import resize
from runtime.scenes import is_cut

from .. import checkpoint
from ..base import Network
from ..datasets import Video
from ..footage import find_sources, most_clips, sample_clips
from .disk import identity, name_for, require_room
from .precision import mixed_precision
from .recipe import Settings

FORMAT = 1
MOST_CLIPS = 2000
CLIPS_PER_MINUTE = 24  # Of a time budget, on a CPU. The starter labels them in a fifth of it on one Zen 5 core.
TRAINED_SIZE = 288  # A teacher's maps get worse below it, however small its student is.
STORED_SCALE = 2  # Frames are stored larger than the network takes them, so that crops of them are sharp too.
_LIST = "clips.json"
_BYTES_PER_PIXEL = 0.6  # Of a stored frame and its label, at most.


@dataclass(frozen=True)
class Teacher:
    network: Network
    settings: Settings
    device: torch.device

    def label_footage(self, later_bytes_per_frame: int, say: Callable[[str], None]) -> list[Video]:
        """Clips from all over `settings.videos`, each named after its source. They are kept in the cache.

        That must also have room for what training will add to it, `later_bytes_per_frame`.
        """
        settings, total = self.settings, MOST_CLIPS
        if settings.minutes and self.device.type == "cpu":
            total = min(math.ceil(CLIPS_PER_MINUTE * settings.minutes), total)
        sources = find_sources(settings.videos, most=max(total, 2))
        counts = _share_out(total, [most_clips(source) for source in sources])
        digest = checkpoint.digest(checkpoint.state_of(self.network))
        work = [
            (source, count, self._folder(source, count, digest)) for source, count in zip(sources, counts, strict=True)
        ]
        missing = [(source, count, folder) for source, count, folder in work if not (folder / _LIST).is_file()]
        frame_bytes = int(_BYTES_PER_PIXEL * self._stored_size**2) + later_bytes_per_frame
        require_room(settings.cache_folder, sum(count for _, count, _ in missing) * CLIP_FRAMES * frame_bytes)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for number, (source, count, folder) in enumerate(missing, 1):
            say(f"Labelling {count} clips of {_name(source)} ({number} of {len(missing)}).")
            self._label(source, count, folder)
        return [
            Video(_name(source), *(tuple(folder / f"{stem}.{kind}" for stem in stems) for kind in ("jpg", "png")))  # type: ignore[arg-type]
            for source, _, folder in work
            for stems in json.loads((folder / _LIST).read_bytes())
        ]

    @property
    def _stored_size(self) -> int:
        return max(STORED_SCALE * self.settings.size, TRAINED_SIZE)

    def _folder(self, source: Video | Path, count: int, digest: str) -> Path:
        """It is named after all that its content depends on."""
        files = [source] if isinstance(source, Path) else source.frames
        key = (digest, self.settings.size, count, [identity(file) for file in files])
        return self.settings.cache_folder / f".labels-v{FORMAT}" / name_for(key)  # Hidden, so never taken for footage.

    def _label(self, source: Video | Path, count: int, folder: Path) -> None:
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
