"""The score on held-out data that chooses the best checkpoint."""

import numpy as np
import torch

from runtime.clips import CLIP_FRAMES
from runtime.images import resize

from ..datasets import Video
from ..metrics import Score, average, score_frame
from .batches import collate, read_window, windows
from .objective import Objective

CLIPS_PER_VIDEO = 4


@torch.no_grad()
def validate(objective: Objective, videos: list[Video], device: torch.device) -> Score:
    """Scores a few evenly spaced clips of each video."""
    objective.eval()
    by_video = []
    for video in videos:
        candidates, scores = windows(video, CLIP_FRAMES), []
        for index in np.unique(np.linspace(0, len(candidates) - 1, CLIPS_PER_VIDEO).astype(int)):
            frames, labels, known = read_window(*candidates[index])
            small = np.stack([resize(frame, objective.size, objective.size) for frame in frames])
            maps = objective.predict(collate([(small, small[..., 0], known)]).to(device)).cpu().numpy()
            scores += [score_frame(maps[t], labels[t]) for t in np.flatnonzero(known)]
        by_video.append(average(scores))
    objective.train()
    return average(by_video)
