"""The score on held-out data that chooses the best checkpoint."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from runtime.clips import CLIP_FRAMES
from runtime.images import resize

from ..datasets import Video
from ..footage import spread
from ..metrics import Score, average, score_frame
from .corpus import Window, read_window, windows

CLIPS_PER_VIDEO, LEAST_CLIPS = 4, 16


@torch.no_grad()
def validate(predict: Callable[[Tensor], Tensor], videos: list[Video], size: int, device: torch.device) -> Score:
    """Scores a few evenly spaced clips of each video. `predict` takes uint8 (T, S, S, 3) and gives maps (T, S, S)."""
    candidates: dict[str, list[Window]] = defaultdict(list)
    for video in videos:
        candidates[video.name] += windows(video, CLIP_FRAMES)
    by_video = []
    for clips in candidates.values():
        scores = []
        for index in spread(len(clips), max(CLIPS_PER_VIDEO, LEAST_CLIPS // len(candidates))):
            frames, labels, known = read_window(*clips[index])
            small = torch.from_numpy(np.stack([resize(frame, size, size) for frame in frames]))
            maps = predict(small.to(device)).cpu().numpy()
            scores += [score_frame(maps[t], labels[t]) for t in np.flatnonzero(known)]
        by_video.append(average(scores))
    return average(by_video)
