"""The track IDs of boxes, and the flag at scene cuts."""

import json

import numpy as np
import pytest

from runtime import Engine
from runtime.video.job import process
from runtime.video.writing.boxes import Tracker

from .helpers import ball
from .videos import write_video


def track_ids(frames, rate=25):
    """Track the boxes of 1920x1080 frames, and return each frame's IDs."""
    tracker = Tracker()
    return [tracker.update(boxes, index / rate, 2203) for index, boxes in enumerate(frames)]


def test_an_id_does_not_depend_on_the_order_of_boxes():
    left, right = (100, 100, 80, 80), (900, 100, 82, 82)
    assert track_ids([[left, right], [right, left], [right]]) == [[1, 2], [2, 1], [2]]


def test_a_small_fast_object_keeps_its_id_through_a_bounce():
    assert track_ids([[(x, 500, 30, 30)] for x in [*range(0, 1800, 150), *range(1800, 0, -150)]]) == [[1]] * 24


@pytest.mark.parametrize("rate", [10, 60])
@pytest.mark.parametrize(("absence", "track_id"), [(0.6, 1), (1.3, 2)])
def test_an_id_outlasts_only_a_brief_dropout(rate, absence, track_id):
    frames = [[] if 0.5 < t < 0.5 + absence else [(round(800 * t), 500, 50, 50)] for t in np.arange(2 * rate) / rate]
    assert track_ids(frames, rate)[-1] == [track_id]


def test_an_object_elsewhere_does_not_take_over_a_lost_id():
    assert track_ids([[(100, 100, 80, 80)]] * 3 + [[(1500, 800, 80, 80)]]) == [[1], [1], [1], [2]]


def test_objects_that_cross_keep_their_ids():
    def boxes(t):
        a, b = 400 + 20 * t, 1000 - 20 * t
        return (
            [(a, 300, 100, 200), (b, 300, 100, 200)] if abs(a - b) > 100 else [(min(a, b), 300, abs(a - b) + 100, 200)]
        )

    assert track_ids(map(boxes, range(30)))[-1] == [1, 2]


def test_a_part_that_splits_off_and_joins_again_does_not_take_the_id():
    whole, split = [(100, 100, 200, 300)], [(100, 100, 90, 300), (195, 100, 105, 290)]
    result = track_ids([whole] * 10 + [split] * 2 + [whole] * 10)
    assert result[12:] == [[1]] * 10


def test_frames_that_are_seconds_apart_keep_ids():
    assert track_ids([[(100 + t, 100, 80, 80)] for t in range(3)], rate=0.2) == [[1]] * 3


def test_a_cut_is_flagged_and_no_id_crosses_it(toy, tmp_path):
    frames = [ball(t, seed=seed)[0] for seed in (0, 3, 0) for t in range(4)]
    for frame in frames[4:8]:
        frame[frame[..., 0] < 200] //= 4
    with Engine(toy, "cpu", threads=1) as engine:
        process(write_video(tmp_path / "in.mp4", frames), tmp_path / "out.jsonl", engine)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["frame"] for line in lines if line["cut"]] == [4, 8]
    assert [box["id"] for line in lines for box in line["boxes"]] == [1] * 4 + [2] * 4 + [3] * 4
    assert {line["version"] for line in lines} == {1}
