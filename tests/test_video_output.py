import inspect
import json
import resource
import signal
import subprocess
import threading
import time
from fractions import Fraction

import cv2
import numpy as np
import pytest

from runtime import Engine, InputError
from runtime.cli import main
from runtime.video.job import process
from runtime.video.settings import Settings

from .helpers import BIN, SHARED, ball, fails, invoke, needs_shared, python, snapshot, write_image
from .videos import balls, ffmpeg, needs_ffmpeg, probe, read_audio, read_pngs, read_video, write_video

FRAMES, MASKS = np.array(balls()), np.array([ball(t)[1] for t in range(9)])
INSIDE = np.array([cv2.erode(mask, np.ones((7, 7))) > 0 for mask in MASKS])
OUTSIDE = np.array([cv2.dilate(mask, np.ones((7, 7))) == 0 for mask in MASKS])


@pytest.fixture(scope="module")
def engine(toy):
    with Engine(toy, "cpu", threads=1) as engine:
        yield engine


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "in.mp4", FRAMES, audio="aac")


@pytest.mark.parametrize("kind", ["mp4", "mov", "webm", "png"])
@pytest.mark.parametrize(
    ("settings", "inside", "outside"),
    [
        ({"mode": "mask"}, 255, 0),
        ({"mode": "overlay"}, (FRAMES + np.array([255, 48, 80]))[INSIDE] / 2, FRAMES[OUTSIDE]),
        ({"mode": "replace", "background": "white"}, FRAMES[INSIDE], 255),
    ],
)
def test_modes_look_right_in_every_format(engine, video, tmp_path, kind, settings, inside, outside):
    output = tmp_path / ("frames" if kind == "png" else f"out.{kind}")
    assert process(video, output, engine, Settings(format=kind, **settings)) == 9
    result = (
        np.atleast_3d(read_pngs(output).reshape(9, 64, 96, -1))[..., ::-1] if kind == "png" else read_video(output)
    ).astype(float)
    assert np.abs(result[INSIDE] - inside).mean() < 5
    assert np.abs(result[OUTSIDE] - outside).mean() < 5


@needs_ffmpeg
@pytest.mark.parametrize("name", ["out.mp4", "out.png"])
def test_a_full_range_source_keeps_its_colours(engine, video, tmp_path, name):
    full = ["-vf", "scale=out_range=pc:out_color_matrix=bt709", "-color_range", "pc", "-colorspace", "bt709"]
    ffmpeg("-i", video, *full, "-frames:v", 1, "-crf", 5, tmp_path / "full.mp4")
    process(tmp_path / "full.mp4", tmp_path / name, engine)
    raw = ffmpeg("-i", tmp_path / name, "-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    assert np.abs(np.frombuffer(raw, np.uint8).reshape(64, 96, 3) - FRAMES[0].astype(int))[OUTSIDE[0]].mean() < 4


def test_blur_keeps_the_object_sharp_and_a_background_image_covers_the_frame(engine, tmp_path):
    frame, mask = ball(width=384, height=256)
    frame[::2, :, 1] //= 2
    write_image(tmp_path / "in.png", frame)
    write_image(tmp_path / "back.png", np.full((10, 50, 3), (0, 0, 200), np.uint8))
    process(tmp_path / "in.png", tmp_path / "blur.png", engine, Settings("blur"))
    process(
        tmp_path / "in.png", tmp_path / "new.png", engine, Settings("replace", background=str(tmp_path / "back.png"))
    )
    blur, new = (cv2.imread(str(tmp_path / name))[..., ::-1].astype(int) for name in ("blur.png", "new.png"))
    inside = cv2.erode(mask, np.ones((25, 25))) > 0
    assert np.abs(blur - frame)[inside].max() <= 1
    assert np.abs(np.diff(blur[:, 250:], axis=0)).max() <= 3
    assert (new[:, 250:] == (0, 0, 200)).all()


@needs_ffmpeg
@pytest.mark.parametrize(("name", "decoder"), [("out.webm", "libvpx-vp9"), ("out.mov", "prores"), ("frames", "png")])
def test_a_cutout_keeps_its_alpha_and_has_no_background_under_it(engine, video, tmp_path, name, decoder):
    process(video, tmp_path / name, engine, Settings("cutout", "png" if decoder == "png" else None))
    source = tmp_path / name / "%06d.png" if decoder == "png" else tmp_path / name
    raw = ffmpeg("-c:v", decoder, "-i", source, "-vsync", 0, "-pix_fmt", "rgba", "-f", "rawvideo", "-")
    result = np.frombuffer(raw, np.uint8).reshape(9, 64, 96, 4).astype(float)
    assert np.abs(result[INSIDE] - (230, 30, 30, 255)).mean() < 3
    assert result[OUTSIDE].mean() < 2


def test_boxes_and_motion(engine, video, tmp_path):
    process(video, tmp_path / "out.jsonl", engine, Settings("boxes"))
    for t, line in enumerate(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())):
        (box,) = line["boxes"]
        assert (line["frame"], line["time"]) == (t, pytest.approx(t / 25))
        assert [box[key] for key in ("x", "y", "width", "height")] == pytest.approx(cv2.boundingRect(MASKS[t]), abs=2)
    assert t == 8
    process(video, tmp_path / "motion", engine, Settings("motion", "png"))
    assert [frame.max() > 100 for frame in read_pngs(tmp_path / "motion")] == [True] * 8 + [False]


def test_png_masks_match_the_engines_maps_and_keep_the_input_frames_names(engine, data_set, tmp_path):
    process(data_set / "video0/Imgs", tmp_path / "masks", engine, Settings("mask", "png", raw=True))
    assert sorted(path.name for path in (tmp_path / "masks").iterdir()) == [f"{t:05d}.png" for t in range(8)]
    assert np.abs(read_pngs(tmp_path / "masks") - 255 * np.array(list(engine.stream(FRAMES[:8])))).max() <= 1.5


@needs_ffmpeg
@pytest.mark.parametrize("kind", ["mp4", "mov", "webm"])
@pytest.mark.parametrize("audio", ["aac", "pcm_s16le", "libopus"])
def test_timestamps_aspect_size_and_audio_are_kept_and_tags_are_not(engine, tmp_path, kind, audio):
    def wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    pts = [0, 5, 45, 50, 1620, 1660, 1665, 1700, 2900]
    source = write_video(tmp_path / "in.mkv", balls(width=97, height=63), "libx264", "yuv444p", pts, audio, wide_pixels)
    process(source, output := tmp_path / f"out.{kind}", engine)
    before, after = probe(source), probe(output)
    assert after["times"] == pytest.approx(before["times"], abs=0.008 if kind == "webm" else 1e-4)
    assert [after["video"][key] for key in ("width", "height", "sample_aspect_ratio")] == [97, 63, "2:1"]
    copied = (audio, kind) in {("aac", "mp4"), ("aac", "mov"), ("pcm_s16le", "mov"), ("libopus", "webm")}
    assert (after["audio"]["codec_name"] == before["audio"]["codec_name"]) == copied
    assert len(read_audio(output)) == pytest.approx(len(read_audio(source)), abs=2100)
    assert read_audio(output).std() == pytest.approx(read_audio(source).std(), rel=0.1)
    assert b"48.8577" not in output.read_bytes()
    assert not {"location", "title"} & {key.lower() for key in after["format"].get("tags", {})}


@needs_ffmpeg
@needs_shared
@pytest.mark.parametrize("path", sorted((SHARED / "videos").glob("*")), ids=lambda path: path.name)
def test_real_videos_keep_their_timing_orientation_and_audio(engine, tmp_path, path):
    process(path, output := tmp_path / "out.mp4", engine, Settings(raw=True))
    before, after = probe(path), probe(output)
    assert after["times"] == pytest.approx(before["times"], abs=1e-4)
    assert after["video"].get("sample_aspect_ratio", "1:1") == before["video"].get("sample_aspect_ratio", "1:1")
    over_black = "format=gbrap,premultiply=inplace=1"  # One of the files is a GIF with transparent pixels.
    shown = [
        ffmpeg("-i", file, "-vf", over_black, "-frames:v", 1, "-pix_fmt", "gray", "-f", "image2", "-c:v", "pgm", "-")
        for file in (path, output)
    ]
    first, second = (cv2.imdecode(np.frombuffer(image, np.uint8), 0) for image in shown)
    assert first.shape == second.shape
    assert first.std() < 1 or np.corrcoef(first[::4, ::4].ravel(), second[::4, ::4].ravel())[0, 1] > 0.9
    assert ("audio" in after) == ("audio" in before)
    if "audio" in before:
        assert len(read_audio(output)) == pytest.approx(len(read_audio(path)), abs=2100)
        assert float(after["audio"]["start_time"]) == pytest.approx(float(before["audio"]["start_time"]), abs=0.025)


def test_an_output_is_replaced_only_with_overwrite_and_an_input_never(toy, video, tmp_path):
    arguments = [video, "--engine", toy, "-o"]
    (tmp_path / "out.mp4").write_bytes(b"earlier")
    (tmp_path / "link.mp4").symlink_to(video)
    before = snapshot(tmp_path)
    assert "Add --overwrite" in fails(main, *arguments, tmp_path / "out.mp4")
    assert "would change the input" in fails(main, *arguments, tmp_path / "link.mp4", "--overwrite")
    assert "would replace an input" in fails(main, *arguments, f"{tmp_path}/", "--overwrite")
    assert "more than one frame" in fails(main, *arguments, tmp_path / "out.png")
    assert "cannot hold" in fails(main, *arguments, tmp_path / "new.mp4", "--mode", "cutout")
    assert "neither a file nor" in fails(
        main, *arguments, tmp_path / "new.mp4", "--mode", "replace", "--background", "a:b"
    )
    assert snapshot(tmp_path) == before
    assert invoke(main, *arguments, tmp_path / "out.mp4", "--overwrite").exit_code == 0
    assert len(read_video(tmp_path / "out.mp4")) == 9


def test_a_change_of_size_needs_png(engine, tmp_path):
    parts = [write_video(tmp_path / f"{width}.h264", balls(5, width=width)).read_bytes() for width in (96, 128)]
    (tmp_path / "both.h264").write_bytes(b"".join(parts))
    with pytest.raises(InputError, match="changes size from 96x64 to 128x64"):
        process(tmp_path / "both.h264", tmp_path / "out" / "a.mp4", engine)
    assert not list((tmp_path / "out").iterdir())
    process(tmp_path / "both.h264", tmp_path / "frames", engine, Settings("mask", "png"))
    assert [cv2.imread(str(path)).shape[1] for path in sorted((tmp_path / "frames").iterdir())] == [96] * 5 + [128] * 5


@pytest.fixture(scope="module")
def long_video(once):
    return (
        once(
            "long", lambda folder: write_video(folder / "long.mp4", balls(16, width=320, height=240) * 64, audio="aac")
        )
        / "long.mp4"
    )


@pytest.mark.parametrize("arguments", [["a.mp4"], ["a.webm"], ["a.jsonl", "--mode", "boxes"], ["a", "--format", "png"]])
def test_a_full_disk_gives_a_one_line_error_and_leaves_nothing(toy, long_video, tmp_path, arguments):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    command = [BIN / "mam-run", long_video, "--engine", toy, "--raw", "-o", *arguments]
    result = subprocess.run(command, cwd=tmp_path, preexec_fn=small_disk, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {arguments[0]}: File too large")
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_nothing(toy, long_video, tmp_path, stop):
    command = [BIN / "mam-run", long_video, "--engine", toy, "-o", tmp_path / "a.mp4"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as run:
        while run.poll() is None and not list(tmp_path.glob("*/unfinished")):
            time.sleep(0.01)
        run.send_signal(stop)
        assert (run.communicate(timeout=60)[1], run.returncode) == ("Interrupted.\n", 130)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_while_a_thread_starts_leaves_no_thread_running(engine, video, tmp_path, monkeypatch):
    started = []

    def start(thread, real=threading.Thread.start):
        real(thread)
        if inspect.stack()[2].function == "add_maps":
            started.append(thread)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        process(video, tmp_path / "out.mp4", engine)
    assert [thread.is_alive() for thread in started] == [False]


def test_memory_does_not_grow_with_length(toy, long_video, tmp_path):
    short = write_video(tmp_path / "short.mp4", (balls(16, width=320, height=240) * 7)[:100], audio="aac")
    code = """
from runtime.cli import main
main()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))"""
    peaks = [int(python(code, path, "--engine", toy, "-o", f"{tmp_path}/out/").stdout) for path in (short, long_video)]
    assert peaks[1] < 1.1 * peaks[0]
