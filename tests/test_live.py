"""`Live`: frames that are pushed, photos, and the lower level that `mam-run` uses."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest

from runtime import AccuracyError, InputError
from runtime.refinement import RgbView

from .helpers import ROOT, ball, noise
from .stand_ins import CLIP, STREAM, fake_engine, redness
from .videos import balls, write_video

KINDS = pytest.mark.parametrize("spec", [CLIP, replace(CLIP, max_batch=3, network="lite"), STREAM])
RAW_AND_REFINED = pytest.mark.parametrize("refine", [False, True])


def pushed(live, frames):
    return [*(saliency for frame in frames for saliency in live.push(frame)), *live.flush()]


@KINDS
@RAW_AND_REFINED
def test_three_cameras_at_once_get_what_stream_gives_though_they_reuse_their_buffers(spec, refine):
    videos = [balls(length, seed=length) + [255 - frame for frame in balls(3)] for length in (6, 19, 24)]

    def camera(video):
        buffer = np.empty_like(video[0])
        for frame in video:
            buffer[:] = frame
            yield buffer

    with fake_engine(spec) as engine, ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda video: pushed(engine.live(refine=refine), camera(video)), videos)
        for maps, video in zip(results, videos, strict=True):
            assert len(maps) == len(video)
            np.testing.assert_array_equal(maps, list(engine.stream(video, refine=refine)))


@KINDS
@RAW_AND_REFINED
def test_a_refused_frame_changes_nothing_and_a_flush_starts_a_new_video(spec, refine):
    engine, frames, maps = fake_engine(spec), balls(9), []
    live = engine.live(refine=refine)
    assert live.flush() == []
    for frame in frames:
        for wrong in (frame / 255, frame[..., 0], frame[:0], None, [[1], [2, 3]]):
            with pytest.raises(InputError, match="Give uint8 RGB"):
                live.push(wrong)
        maps += live.push(frame)
    expected = list(engine.stream(frames, refine=refine))
    np.testing.assert_array_equal(maps + live.flush(), expected)
    np.testing.assert_array_equal(pushed(live, frames), expected)


@RAW_AND_REFINED
def test_after_a_failed_run_the_next_frame_starts_a_new_video(refine):
    engine = fake_engine(predict=lambda frame: redness(frame) * (1 if frame.any() else np.nan))
    live = engine.live(refine=refine)
    with pytest.raises(AccuracyError):
        for frame in np.zeros((20, 64, 96, 3), np.uint8):
            live.push(frame)
    np.testing.assert_array_equal(pushed(live, balls()), list(engine.stream(balls(), refine=refine)))


@pytest.mark.parametrize(
    ("spec", "refine", "most"), [(STREAM, False, 1), (STREAM, True, 1), (CLIP, False, 7), (CLIP, True, 16)]
)
def test_the_delay_is_the_documented_one(spec, refine, most):
    live = fake_engine(spec).live(refine=refine)
    ready = np.cumsum([len(live.push(frame)) for frame in balls(14) + [255 - ball()[0]] * 34])
    assert max(np.arange(1, 49) - ready) == most


@KINDS
def test_refinement_holds_few_frames_however_long_the_video(spec, monkeypatch):
    held = weakref.WeakValueDictionary()
    monkeypatch.setattr("runtime.live.RgbView", lambda frame: RgbView(held.setdefault(id(frame), frame)))
    counts = [len(held) for _ in fake_engine(spec).stream([ball()[0]] * 120, refine=True)]
    assert max(counts) <= (4 if spec.stream else 20 + 4 * spec.max_batch)


@KINDS
@RAW_AND_REFINED
def test_a_photo_is_a_video_of_one_frame(spec, refine):
    engine, (photo, mask) = fake_engine(spec), ball(0, 150, 201)
    saliency = engine.predict(photo[::-1], refine=refine)
    assert saliency.dtype == np.float32
    assert np.abs(saliency - mask[::-1] / 255).mean() < 0.01
    with pytest.raises(InputError, match="Give uint8 RGB"):
        engine.predict(noise(2, 8, 8), refine=refine)


@KINDS
@RAW_AND_REFINED
def test_the_three_steps_give_each_view_back_with_its_cut_flag_and_the_map_of_push(spec, refine):
    engine = fake_engine(spec)
    frames = balls(5, width=64) + [255 - frame for frame in balls(6, width=64)]
    views = [RgbView(frame) for frame in frames]
    live = engine.live(refine=refine)
    for _ in range(2):  # After `drain`, the first frame is again after no cut.
        prepared = [live.prepare(view) for view in views]  # This step may run far ahead of the next.
        results = [*(result for frame in prepared for result in live.infer(frame)), *live.drain()]
        assert all(result.frame.view is view for result, view in zip(results, views, strict=True))
        assert [t for t, result in enumerate(results) if result.frame.after_cut] == [5]
    maps = [result.alpha() / np.float32(255) if refine else result.low_res_map() for result in results]
    np.testing.assert_array_equal(maps, pushed(live, frames))


def test_a_cut_can_be_forced_except_before_the_first_frame():
    live, view = fake_engine().live(), RgbView(ball()[0])
    assert [live.prepare(view, force_cut).after_cut for force_cut in (True, False, True)] == [False, False, True]


def test_the_asyncio_example(toy, tmp_path):
    videos = [write_video(tmp_path / f"{n}.mp4", balls(5 + n, width=96 + 32 * n)) for n in range(3)]
    printed = subprocess.check_output([sys.executable, ROOT / "examples/async_cameras.py", toy, *videos], timeout=120)
    lines = np.array([line.split() for line in printed.splitlines()], int)
    for n in range(3):
        expected = [cv2.boundingRect(ball(t, 96 + 32 * n)[1]) for t in range(5 + n)]
        np.testing.assert_allclose(lines[lines[:, 0] == n, 1:], expected, atol=3)
