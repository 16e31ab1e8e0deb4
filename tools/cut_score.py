"""Count missed and false scene cuts on uncut videos that are spliced together, with and without bars.

python -m tools.cut_score model.onnx VIDEO_FOLDER...
"""

import argparse
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import cv2
import numpy as np

from runtime import Engine
from runtime.images import decode, list_images
from runtime.views import RgbView

WIDTH, HEIGHT = 480, 270
SHOT_FRAMES, JUMP_FRAMES = 10, 25
# The rows and columns of black that are added on each side, to give a 9:16 frame and a frame with bars all round.
BARS = {"No bars": (0, 0), "Bars above and below": (292, 0), "Bars on all four sides": (136, 240)}

Shot = list[np.ndarray]


def read_video(folder: Path) -> Shot:
    frames = (cv2.cvtColor(decode(path, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB) for path in list_images(folder))
    return [cv2.resize(frame, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA) for frame in frames]


def mixed_shots(videos: list[Shot]) -> list[Shot]:
    """Take a shot from each video in turn, for as long as at least two videos have frames left."""
    split = [[video[t : t + SHOT_FRAMES] for t in range(0, len(video), SHOT_FRAMES)] for video in videos]
    rounds = [list(filter(None, shots)) for shots in zip_longest(*split)]
    return [shot for shots in rounds if len(shots) > 1 for shot in shots]


def jumping_shots(videos: list[Shot]) -> Iterator[list[Shot]]:
    """Yield pairs of shots of one video, with JUMP_FRAMES from the first's last frame to the second's first frame."""
    for video in videos:
        for end in range(SHOT_FRAMES, len(video) - JUMP_FRAMES + 1, 5):
            yield [video[end - SHOT_FRAMES : end], video[end - 1 + JUMP_FRAMES :][:1]]


def count_errors(engine: Engine, edits: list[list[Shot]], bars: tuple[int, int]) -> tuple[str, str]:
    """Play each edit, which is a list of shots, as one video. Describe its missed cuts and its false cuts."""
    rows, columns = bars
    found, expected = [], []
    for shots in edits:
        live = engine.live()
        frames = (frame for shot in shots for frame in shot)
        views = (
            RgbView(cv2.copyMakeBorder(each, rows, rows, columns, columns, cv2.BORDER_CONSTANT)) for each in frames
        )
        found += [live.prepare(view).after_cut for view in views][1:]
        expected += [t == 0 for shot in shots for t in range(len(shot))][1:]
    at_cuts, elsewhere = np.compress(expected, found), np.compress(np.logical_not(expected), found)
    return f"{np.sum(~at_cuts)} of {len(at_cuts):,}", f"{elsewhere.sum()} of {len(elsewhere):,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("videos", type=Path, nargs="+", help="Folders of frames, each of one uncut video.")
    arguments = parser.parse_args()
    videos = [read_video(folder) for folder in arguments.videos]
    print("| | Missed cuts between videos | Missed jump cuts | False cuts, short shots | False cuts, whole videos |")
    with Engine(arguments.engine) as engine:
        for name, bars in BARS.items():
            missed, false_in_shots = count_errors(engine, [mixed_shots(videos)], bars)
            missed_jumps, _ = count_errors(engine, list(jumping_shots(videos)), bars)
            _, false_in_videos = count_errors(engine, [[video] for video in videos], bars)
            print(f"| {name} | {missed} | {missed_jumps} | {false_in_shots} | {false_in_videos} |")


if __name__ == "__main__":
    main()
