"""What counts as a scene cut, and that an engine with key frames never lets a map depend on another shot."""

import json
from itertools import pairwise, product

import cv2
import numpy as np
import pytest

from runtime.active_picture import read_sample
from runtime.arrays import HostMemory
from runtime.scenes import CutDetector, find_cuts, is_cut
from runtime.spec import Spec
from runtime.video.job import process
from runtime.views import RgbView

from .fake_gpu import GpuArray, fake_driver, on_cpu, on_fake, resize_on_the_cpu, to_host
from .helpers import ball, noise
from .stand_ins import discs, fake_engine
from .videos import write_video

SIZE = 96
SHARED, LITE = Spec(SIZE, 3, motion=True, share_deep=4), Spec(SIZE, 1, motion=True, network="lite")


def scene(seed, right=0, down=0):
    """A 288x288 frame of a larger random image, as seen by a camera that has panned by this many pixels."""
    image = cv2.resize(noise(18, 18, seed=seed), (576, 576), interpolation=cv2.INTER_CUBIC)
    return image[down : down + 288, right : right + 288]


def fade(frame, level, steps=25):
    """The frames of a fade from a blank frame of this grey level."""
    return [np.rint(level + (frame - float(level)) * t / steps).astype(np.uint8) for t in range(steps + 1)]


@pytest.mark.parametrize("dimming", [1, 9])
@pytest.mark.parametrize(("right", "down"), [(24, 0), (0, 24), (50, 31)])
def test_a_fast_pan_is_no_cut_and_another_scene_is_one_even_in_the_dark(dimming, right, down):
    start, panned, other = (frame // dimming for frame in (scene(0), scene(0, right, down), scene(1, right, down)))
    assert not is_cut(start, panned)
    assert not is_cut(panned, start)
    assert is_cut(start, other)


@pytest.mark.parametrize("level", [0, 255])
def test_a_fade_is_no_cut_and_a_jump_to_a_blank_frame_is_one(level):
    frames = fade(scene(0), level)
    assert not any(is_cut(a, b) or is_cut(b, a) for a, b in pairwise(frames))
    assert is_cut(frames[-1], frames[0])


def test_a_cut_in_the_middle_of_a_fade_is_found():
    assert is_cut(fade(scene(0), 0)[5], fade(scene(1), 0)[6])


@pytest.mark.parametrize(("x", "expected"), [(85, False), (140, True), (210, True)])
def test_a_subject_that_jumps_in_front_of_a_still_background_is_a_cut(x, expected):
    before, after = (discs((288, 288), (at, 144, 70), background=scene(0))[0] for at in (80, x))
    assert is_cut(before, after) == expected


def cuts_in(frames):
    detector = CutDetector()
    return [t for t, frame in enumerate(frames) if detector.push(read_sample(RgbView(frame)))]


def blended(weight):
    """A mix of two scenes. A step in `weight` changes the whole frame in a way that no fade or pan explains."""
    return cv2.addWeighted(scene(0), 1 - weight, scene(1), weight, 0)


def test_a_small_jump_is_a_cut_in_a_calm_shot():
    frames = [blended(weight) for weight in (0, 0, 0.3, 0.3)]
    assert not is_cut(frames[1], frames[2])
    assert cuts_in(frames) == [2]
    assert find_cuts([read_sample(RgbView(frame)) for frame in frames]) == [False, True, False]


@pytest.mark.parametrize("repeats", [1, 5])
def test_sustained_fast_change_is_not_a_run_of_cuts_and_other_footage_after_it_is_a_cut(repeats):
    frames = np.repeat([blended(weight) for weight in (0, 0.4) * 4], repeats, 0)
    assert is_cut(frames[0], frames[-1])
    assert cuts_in([*frames, scene(2)]) == [repeats, len(frames)]  # Only the first step has no fast motion before it.


def test_a_small_object_that_pops_up_in_a_still_scene_is_no_cut():
    assert cuts_in([scene(0)] * 3 + [discs((288, 288), (99, 99, 45), background=scene(0))[0]]) == []


def test_a_fast_pan_has_motion_in_an_engine_with_key_frames():
    clip = np.array([cv2.resize(scene(0, 24 * t), (SIZE, SIZE)) for t in range(4)])
    assert on_cpu(LITE).motion(clip).any((1, 2)).all()
    assert [motion.any() for motion in on_cpu(LITE).stream_motion(clip)] == [True, True, True, False]


def test_boxes_flag_the_cut_and_neither_the_fade_nor_the_pan_before_it(tmp_path):
    frames = [*fade(scene(0), 0, steps=10), scene(0, 24), scene(0, 48), scene(1)]
    process(write_video(tmp_path / "in.mp4", frames), tmp_path / "out.jsonl", fake_engine())
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [line["frame"] for line in lines if line["cut"]] == [13]


def shot(number, length):
    frames = np.array([ball(t, SIZE, SIZE, seed=number)[0] for t in range(length)])
    return 255 - frames if number % 2 else frames


def shots_of(cuts):
    """A clip's shots, with a cut after each frame for which `cuts` is true."""
    ends = [0, *(np.flatnonzero(cuts) + 1), len(cuts) + 1]
    return [shot(number, end - start) for number, (start, end) in enumerate(pairwise(ends))]


def alone(spec, frames, call):
    """A shot's maps from a clip of its own, padded with its last frame. No motion leaves a shot."""
    maps = getattr(on_cpu(spec), call)(frames[np.minimum(np.arange(4), len(frames) - 1)])
    return maps[: len(frames)] if call == "__call__" else [*maps[: len(frames) - 1], np.zeros_like(maps[0])]


@pytest.fixture(params=["CPU", "GPU with host arrays", "GPU arrays"])
def placement(request, monkeypatch):
    """How to open an engine, give it an array, and read its result."""
    if request.param == "CPU":
        yield on_cpu, np.asarray, np.asarray
        return
    for fake in fake_driver(None, monkeypatch):
        resize_on_the_cpu(fake, monkeypatch)
        on_gpu = (lambda values, fake=fake: GpuArray(fake, values), to_host)
        yield (
            lambda spec, fake=fake: on_fake(fake, spec),
            *(on_gpu if request.param == "GPU arrays" else [np.array] * 2),
        )


@pytest.mark.parametrize("call", ["__call__", "motion"])
@pytest.mark.parametrize("spec", [SHARED, LITE])
def test_every_pattern_of_cuts_in_a_clip(placement, spec, call):
    open_engine, give, read = placement
    patterns = list(product([False, True], repeat=3))
    clips = np.array([np.concatenate(shots_of(cuts)) for cuts in patterns])
    assert [tuple(is_cut(a, b) for a, b in pairwise(clip)) for clip in clips] == patterns
    expected = np.array([np.concatenate([alone(spec, s, call) for s in shots_of(cuts)]) for cuts in patterns])
    expected = expected[:, :3] if call == "motion" else expected
    with open_engine(spec) as engine:
        np.testing.assert_array_equal(read(getattr(engine, call)(give(clips))), expected)
        np.testing.assert_array_equal(read(getattr(engine, call)(give(clips[5]))), expected[5])
        assert getattr(engine, call)(give(clips[:0])).shape[0] == 0


@pytest.mark.parametrize("call", ["stream", "stream_motion"])
@pytest.mark.parametrize("spec", [SHARED, LITE])
def test_a_stream_is_its_shots_one_after_another(placement, spec, call):
    open_engine, give, read = placement
    shots = [shot(number, length) for number, length in enumerate([1, 6, 2, 1, 4, 5, 3])]
    expected = [result for frames in shots for result in getattr(on_cpu(spec), call)(frames)]
    with open_engine(spec) as engine:
        results = getattr(engine, call)(map(give, np.concatenate(shots)))
        np.testing.assert_array_equal([*map(read, results)], expected)


@pytest.mark.parametrize(
    ("spec", "cuts", "runs"),
    [(SHARED, [0, 0, 0], [3, 1]), (SHARED, [0, 1, 0], [3, 1, 2]), (Spec(SIZE, 3), [1, 1, 1], [3, 1])],
)
def test_only_a_cut_in_an_engine_with_key_frames_costs_a_run(spec, cuts, runs):
    clips = np.array([shot(0, 4), np.concatenate(shots_of(cuts)), shot(1, 4), shot(2, 4)])
    made = []
    on_cpu(spec, made)(clips)
    assert made == runs


def test_of_gpu_clips_only_32_rows_a_frame_come_to_the_host(monkeypatch):
    spec = Spec(288, share_deep=2)
    for fake in fake_driver(None, monkeypatch):
        with on_fake(fake, spec) as engine:
            engine(GpuArray(fake, np.full((4, 288, 288, 3), 9, np.uint8)))
        assert fake.host_bytes == 4 * 32 * 288 * 3 + 4 * spec.outputs["check"].shape[1]
        del engine


@pytest.mark.parametrize("size", [32, 64, 288])
def test_the_same_rows_are_read_on_the_gpu_as_on_the_host(monkeypatch, size):
    frames = noise(3, size, size)
    for fake in fake_driver(None, monkeypatch):
        with on_fake(fake, Spec(32)) as engine:
            memory = engine.backend.memory
            rows = memory.read_rows(memory.borrow(GpuArray(fake, frames)).as_contiguous(), 32)
        np.testing.assert_array_equal(rows, HostMemory().read_rows(frames, 32))
        del engine, memory
