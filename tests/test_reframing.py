"""`--mode crop`: the window's size, its path on synthetic maps, and whole files."""

from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from runtime import Engine, InputError
from runtime.video import reframing
from runtime.video.frame import Frame, planes
from runtime.video.job import process
from runtime.video.reframing import CropWindow, window_for
from runtime.video.settings import Settings
from runtime.video.stages import MappedFrame
from runtime.views import Region

from .helpers import ball, write_image
from .videos import balls, needs_ffmpeg, probe, read_audio, read_pngs, read_video, write_video

WIDTH, HEIGHT, WINDOW = 256, 144, 80  # A 9:16 window of a video is 80 wide.


@pytest.fixture(scope="module")
def engine(toy):
    with Engine(toy, "cpu", threads=1) as engine:
        yield engine


def blank_frame(width=WIDTH, height=HEIGHT, seconds=0, duration=0.04, pixel_aspect=1, colour=0):
    frame = av.VideoFrame(width, height, "gbrp")
    frame.colorspace, frame.color_range = 0, 2
    for plane in planes(frame):
        plane[:] = colour
    return Frame(frame, round(seconds * 1e4), round(duration * 1e4), Fraction(1, 10000), Fraction(pixel_aspect))


def discs(objects):
    saliency = np.zeros((HEIGHT, WIDTH), np.float32)
    for x, radius in objects:
        cv2.circle(saliency, (round(x), HEIGHT // 2), round(radius), 1, cv2.FILLED)
    return saliency


def reframed(mapped, live=False, rate=25, aspect=None):
    header = SimpleNamespace(live=live, rate=Fraction(rate))
    return reframing.reframed(mapped, Settings("crop", "mp4", aspect=aspect), header)


@pytest.fixture
def path_of(monkeypatch):
    """path_of(objects): the window's centre in each frame, given a function from seconds to (x, radius) pairs."""
    monkeypatch.setattr(CropWindow, "cut_out", lambda window, _, offset: offset + window.length / 2)

    def get(objects, seconds=6, times=None, cut_at=None, live=False):
        times = np.arange(25 * seconds) / 25 if times is None else times
        durations = np.diff(times, append=times[-1] + 0.04)
        mapped = (
            MappedFrame(blank_frame(seconds=t, duration=duration), discs(objects(t)), t == cut_at)
            for t, duration in zip(times, durations, strict=True)
        )
        return np.array([result.frame for result in reframed(mapped, live)])

    return get


@pytest.mark.parametrize(
    ("size", "pixel_aspect", "aspect", "kind", "wanted"),
    [
        ((1920, 1080), 1, "9:16", "mp4", (608, 1080)),
        ((1080, 1920), 1, "16:9", "mp4", (1080, 608)),
        ((1080, 1920), 1, "1:1", "mp4", (1080, 1080)),
        ((1440, 1080), Fraction(4, 3), "1:1", "mp4", (810, 1080)),
        ((1920, 1080), 1, "2.39:1", "mp4", (1920, 804)),
        ((97, 63), 1, "1:1", "mp4", (62, 62)),
        ((97, 63), 1, "1:1", "png", (63, 63)),
        ((853, 479), 1, "853:479", "mp4", (853, 479)),
        ((854, 480), 1, "16:9", "png", (854, 480)),
        ((50, 1), 1, "9:16", "mp4", (2, 1)),
    ],
)
def test_the_window_is_the_largest_of_its_aspect(size, pixel_aspect, aspect, kind, wanted):
    window = window_for(blank_frame(*size, pixel_aspect=pixel_aspect), Settings("crop", kind, aspect=aspect))
    assert (window.width, window.height) == wanted


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("objects", "centre"),
    [
        pytest.param(lambda t: [], 128, id="nothing"),
        pytest.param(lambda t: [(180 + 3 * np.sin(40 * t), 15)], 180, id="jitter"),
        pytest.param(lambda t: [] if 2 < t < 2.8 else [(60, 15)], 60, id="dropout"),
        pytest.param(lambda t: [(60, 15), *[(200, 25)] * int(2 < t < 2.8)], 60, id="passer-by"),
        pytest.param(lambda t: [(60, 18 + 3 * np.cos(2 * t)), (200, 18 - 3 * np.cos(2 * t))], 60, id="rivals"),
        pytest.param(lambda t: [(150, 10), (186, 10)], 168, id="a pair that fits"),
        pytest.param(lambda t: [(90, 21), (162, 19)], 90, id="a pair that does not"),
        pytest.param(lambda t: [(5, 10)], WINDOW / 2, id="at the edge"),
    ],
)
def test_the_window_stays_still_at_the_right_position(path_of, objects, centre, live):
    path = path_of(objects, 4, live=live)
    assert np.ptp(path) == 0
    assert path[0] == pytest.approx(centre, abs=4)


@pytest.mark.parametrize(("live", "lag"), [(False, 12), (True, 24)])
def test_a_pan_follows_its_subject_and_eases_in_and_out(path_of, live, lag):
    def x(t):
        return 50 + 75 * np.clip(t - 2, 0, 2)

    path = path_of(lambda t: [(x(t), 12)], live=live)
    steps = np.diff(path)
    assert np.abs(path - x(np.arange(150) / 25)).max() < lag
    assert (steps >= 0).all()
    assert not steps[:35].any()
    assert not steps[-15:].any()
    assert np.abs(np.diff(steps)).max() < 0.2 * steps.max()  # The subject is at full speed within one frame.


def test_in_a_file_the_window_starts_moving_before_its_subject(path_of):
    path = path_of(lambda t: [(60 if t < 3 else 150, 12)])
    assert path[0] + 10 < path[74] < path[-1] - 10
    assert np.diff(path).max() < WINDOW / 10


def test_the_window_jumps_at_a_cut_and_not_around_it(path_of):
    path = path_of(lambda t: [(60 if t < 2 else 200, 12)], 4, cut_at=2)
    assert np.flatnonzero(np.diff(path)).tolist() == [49]


def test_the_window_returns_to_the_centre_when_its_subject_is_gone(path_of):
    path = path_of(lambda t: [(200, 12)] * int(t < 2))
    assert (path[0], path[-1]) == (pytest.approx(200, abs=2), WIDTH / 2)


def test_the_path_is_the_same_at_any_frame_rate(path_of):
    def objects(t):
        return [(128 + 70 * np.sin(t), 12)]

    uneven = np.cumsum(np.random.default_rng(0).choice([0.01, 0.02, 0.1], 130))
    usual = np.interp(uneven, np.arange(150) / 25, path_of(objects))
    assert np.abs(path_of(objects, times=uneven) - usual)[uneven < 5].max() < WINDOW / 10


def test_a_wild_subject_never_takes_the_window_out_of_the_frame(path_of):
    places = np.random.default_rng(0).choice([0, 100, WIDTH], 20)
    path = path_of(lambda t: [(places[int(t / 0.7)], 12)], 14)
    assert WINDOW / 2 - 1e-6 <= path.min() < path.max() <= WIDTH - WINDOW / 2 + 1e-6


def test_someone_taller_than_the_window_keeps_their_head(monkeypatch):
    monkeypatch.setattr(CropWindow, "cut_out", lambda window, _, offset: offset)
    saliency = np.zeros((320, 180), np.float32)
    saliency[80:110, 80:100] = saliency[110:300, 60:120] = 1
    (result,) = reframed([MappedFrame(blank_frame(180, 320), saliency, False)], aspect="16:9")
    assert 50 < result.frame < 78


@pytest.mark.parametrize("is_vertical", [False, True])
def test_a_slow_pan_moves_by_sub_pixel_steps_in_all_planes(is_vertical):
    turn = np.transpose if is_vertical else np.asarray
    frame = av.VideoFrame(*((32, 128) if is_vertical else (128, 32)), "yuv420p")
    for plane in map(turn, planes(frame)):
        plane[:] = 128 + 100 * np.sin((np.arange(plane.shape[1]) + 0.5) * 128 / plane.shape[1] / 5)
    whole = Frame(frame, 0, 1, Fraction(1), Fraction(1))
    window = CropWindow(32, 32, Region(0, 0, frame.width, frame.height), (32, 32))
    for offset in [0, 0.3, 40, 40.25, 40.5, 41, 41.7, 95.6, 96]:
        for plane in map(turn, planes(window.cut_out(whole, offset).av_frame)):
            wanted = 128 + 100 * np.sin(((np.arange(plane.shape[1]) + 0.5) * 32 / plane.shape[1] + offset) / 5)
            assert np.abs(plane - wanted)[:, 1:-1].max() < 2.5


@pytest.mark.parametrize(("live", "room", "most"), [(False, 1000, 50), (True, 1000, 8), (False, 5, 5)])
def test_the_look_ahead_is_bounded_in_seconds_and_bytes(monkeypatch, live, room, most):
    monkeypatch.setattr(
        reframing, "MAX_BUFFERED_BYTES", room * sum(plane.buffer_size for plane in blank_frame().av_frame.planes)
    )
    read = []
    mapped = (read.append(t) or MappedFrame(blank_frame(seconds=t / 25), discs([]), False) for t in range(70))
    buffered = [len(read) - done for done, _ in enumerate(reframed(mapped, live), 1)]
    assert len(buffered) == 70
    assert most <= max(buffered) <= most + 1


def test_frames_that_are_buffered_when_a_source_fails_are_kept():
    def failing():
        yield from (MappedFrame(blank_frame(seconds=t / 25), discs([]), False) for t in range(5))
        raise InputError("lost")

    kept = []
    with pytest.raises(InputError, match="lost"):
        kept.extend(reframed(failing(), live=True))
    assert len(kept) == 5


def redness(frames):
    return ((frames[..., 0] > 180) & (frames[..., 1] < 80)).sum((-1, -2))


@needs_ffmpeg
@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_crop_keeps_its_subject_timestamps_pixel_aspect_and_audio(engine, tmp_path, kind):
    def wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    frames, pts = balls(width=161, height=63), [0, 5, 45, 50, 1620, 1660, 1665, 1700, 2900]
    source = write_video(tmp_path / "in.mkv", frames, "libx264", "yuv444p", pts, "aac", wide_pixels)
    process(source, output := tmp_path / f"out.{kind}", engine, Settings("crop", aspect="16:9"))
    before, after = probe(source), probe(output)
    assert after["times"] == pytest.approx(before["times"], abs=0.008)
    shown = [after["video"][key] for key in ("width", "height", "sample_aspect_ratio", "pix_fmt")]
    assert shown == [56, 62, "2:1", "yuv420p"]
    assert len(read_audio(output)) == pytest.approx(len(read_audio(source)), abs=2100)
    assert redness(read_video(output)).min() > 0.85 * redness(frames[0])


@needs_ffmpeg
def test_a_rotated_video_is_cropped_as_it_is_shown(engine, tmp_path):
    source = write_video(tmp_path / "in.mp4", balls(2, width=160), setup=lambda stream: stream.set_display_rotation(90))
    process(source, tmp_path / "out.mp4", engine, Settings("crop", aspect="4:3"))
    assert read_video(tmp_path / "out.mp4").shape == (2, 48, 64, 3)
    assert redness(read_video(tmp_path / "out.mp4")).min() > 0.85 * redness(ball(width=160)[0])


def test_each_photo_is_cropped_alone_and_without_loss(engine, tmp_path):
    photos = [ball(width=160)[0], ball(width=160)[0][:, ::-1], ball(width=51, height=151)[0]]
    for name, photo in zip("abc", photos, strict=True):
        write_image(tmp_path / "in" / f"{name}.png", photo)
    process(tmp_path / "in", tmp_path / "out", engine, Settings("crop", "png", aspect="1:1"))
    for name, photo in zip("abc", photos, strict=True):
        crop = cv2.imread(str(tmp_path / "out" / f"{name}.png"))[..., ::-1]
        assert crop.shape[:2] == (min(photo.shape[:2]),) * 2
        assert redness(crop) == redness(photo)
        assert (np.lib.stride_tricks.sliding_window_view(photo, crop.shape) == crop).all((-1, -2, -3)).any()


def test_the_sources_own_aspect_changes_nothing(engine, data_set, tmp_path):
    process(data_set / "video0/Imgs", tmp_path / "out", engine, Settings("crop", "png", aspect="3:2"))
    assert np.array_equal(read_pngs(tmp_path / "out"), read_pngs(data_set / "video0/Imgs"))
