"""The network sees what a player shows."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from runtime import InputError
from runtime.images import resize
from runtime.video.reading.source import Source
from runtime.video.transparency import BACKDROP

from .helpers import ball, noise, write_image
from .image_files import to_hdr
from .videos import balls, ffmpeg, needs_ffmpeg, write_video


def seen(path):
    with Source(str(path)) as source:
        return np.array([frame.for_network(64) for frame in source.frames()], float)


def assert_shows(path, frames, within=3):
    assert np.abs(seen(path) - [resize(frame, 64, 64) for frame in frames]).mean() < within


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mkv", "libx264", "yuv420p10le"),
        ("a.mov", "libx264", "yuv422p"),
        ("a.ts", "libx264", "yuv444p"),
        ("a.h264", "libx264", "yuv420p"),
        ("a.mkv", "ffv1", "bgr0"),
        ("a.mkv", "mjpeg", "yuvj420p"),
        ("rtsp: vidéo 日本 %d.webm", "libvpx-vp9", "yuv420p"),
    ],
)
def test_any_codec_shows_the_same(tmp_path, name, codec, pix_fmt):
    assert_shows(write_video(tmp_path / name, balls(), codec, pix_fmt), balls())


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_mirroring_are_applied(tmp_path, turns, mirror):
    stored = [np.rot90(frame[:, ::-1] if mirror else frame, -turns) for frame in balls()]
    path = write_video(tmp_path / "a.mp4", stored, setup=lambda s: s.set_display_rotation(90 * turns, hflip=mirror))
    assert_shows(path, balls())


@needs_ffmpeg
@pytest.mark.parametrize(
    ("filters", "tags"),
    [
        ("scale=out_color_matrix=bt709:out_range=pc,format=yuv420p", "-colorspace bt709 -color_range pc"),
        ("scale=out_color_matrix=bt601:out_range=tv,format=yuv420p", "-colorspace smpte170m -color_range tv"),
        ("scale=out_color_matrix=bt2020:out_range=pc,format=yuv420p10le", "-colorspace bt2020nc -color_range pc"),
        ("scale=1280:720:out_color_matrix=bt709,format=yuv420p", ""),
    ],
)
def test_matrix_and_range_are_honoured(tmp_path, filters, tags):
    master = write_video(tmp_path / "master.mkv", balls(), "ffv1", "bgr0")
    ffmpeg("-i", master, "-vf", filters, *tags.split(), "-crf", 5, "-preset", "ultrafast", tmp_path / "a.mp4")
    assert_shows(tmp_path / "a.mp4", balls())


@needs_ffmpeg
@pytest.mark.parametrize(("transfer", "name"), [(16, "smpte2084"), (18, "arib-std-b67")])
def test_hdr_is_as_bright_as_its_sdr_version_and_keeps_its_highlights_apart(tmp_path, transfer, name):
    sdr = np.random.default_rng(0).integers(30, 200, (64, 64, 3))
    light = (sdr / 255) ** 2.4
    light[0, :4] = np.array([0, 1, 2, 4.5])[:, None]
    (tmp_path / "raw").write_bytes((65535 * to_hdr(light, transfer)).round().astype("<u2").tobytes())
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb48le", "-s", "64x64", "-i", tmp_path / "raw"]
    tags = ["-colorspace", "bt2020nc", "-color_trc", name, "-color_primaries", "bt2020", "-color_range", "tv"]
    to_yuv = "scale=out_color_matrix=bt2020,format=yuv444p10le"
    ffmpeg(*raw, "-vf", to_yuv, *tags, "-c:v", "ffv1", tmp_path / "a.mkv")
    (shown,) = seen(tmp_path / "a.mkv")
    assert np.abs(shown - sdr)[1:].mean() < 2
    black, white, bright, brightest = shown[0, :4, 1]
    assert black < 2
    assert 230 < white < bright - 5 < brightest - 8


def test_hdr_can_be_turned_by_any_angle(tmp_path):
    def tilted_pq(stream):
        stream.codec_context.color_trc = 16
        stream.set_display_rotation(30)

    grey = np.full((64, 64, 3), 255 * to_hdr(np.full(3, 0.5**2.4), 16), np.uint8)
    assert seen(write_video(tmp_path / "a.mp4", [grey], setup=tilted_pq))[0, 32, 32] == pytest.approx([128] * 3, abs=6)


def test_a_webm_with_alpha_is_turned_as_its_container_says(tmp_path):
    stored = [np.dstack([np.rot90(frame, -1), np.full((96, 64), 255, np.uint8)]) for frame in balls(3)]
    turn = lambda stream: stream.set_display_rotation(90)  # noqa: E731
    assert_shows(write_video(tmp_path / "a.webm", stored, "libvpx-vp9", "yuva420p", setup=turn), balls(3))


@needs_ffmpeg
def test_interlaced_video_loses_its_combs_and_no_frame(tmp_path):
    master = write_video(tmp_path / "master.mkv", [ball(4 * t)[0] for t in range(8)], "ffv1", "bgr0")
    woven = "format=yuv420p,interlace=lowpass=0"
    ffmpeg("-i", master, "-vf", woven, "-flags", "+ildct+ilme", "-crf", 5, tmp_path / "a.mp4")
    ffmpeg("-i", master, "-vf", f"{woven},setfield=prog", "-crf", 5, tmp_path / "combed.mp4")
    clean, combed = seen(tmp_path / "a.mp4"), seen(tmp_path / "combed.mp4")
    assert len(clean) == 4
    assert np.abs(np.diff(clean, 2, axis=1)).mean() < 0.6 * np.abs(np.diff(combed, 2, axis=1)).mean()


def test_a_folder_is_read_in_natural_order_without_hidden_files(tmp_path):
    for t, frame in enumerate(balls(12)):
        write_image(tmp_path / f"frame{t}.png", frame)
    (tmp_path / "._frame0.png").write_bytes(b"resource fork")
    (tmp_path / "Thumbs.db").write_bytes(b"x")
    assert_shows(tmp_path, balls(12), within=1e-9)


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    path = tmp_path / "100%d.jpg"
    write_image(path, np.ascontiguousarray(np.rot90(balls(1)[0])))
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)
    path.write_bytes(b"\xff\xd8\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + path.read_bytes()[2:])
    assert_shows(path, balls(1))


@pytest.mark.parametrize("kind", ["grey", "16-bit", "transparent"])
def test_other_kinds_of_image(tmp_path, kind):
    frame, mask = ball()
    stored, shown = {
        "grey": (frame[..., 1], frame[..., [1, 1, 1]]),
        "16-bit": (frame.astype(np.uint16) * 257, frame),
        "transparent": (np.dstack([frame[..., ::-1], mask]), np.where(mask[..., None], frame, np.uint8(BACKDROP))),
    }[kind]
    write_image(tmp_path / "a.png", stored)
    assert_shows(tmp_path / "a.png", [np.ascontiguousarray(shown)], within=1)


def test_a_broadcast_recorded_from_between_key_frames_starts_at_the_next(tmp_path):
    frames = balls(30)
    path = write_video(tmp_path / "a.ts", frames, options={"g": "10", "bf": "0", "crf": "8", "sc_threshold": "0"})
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux()][3]
    path.write_bytes(path.read_bytes()[start:])
    assert_shows(path, frames[10:])


def test_a_tag_that_is_not_utf8_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.mp4", balls(2))
    content = path.read_bytes()
    assert b"private" in content
    path.write_bytes(content.replace(b"private", b"priv\xe9\xff\xfe"))
    assert_shows(path, balls(2))


def test_a_wrong_frame_count_in_the_header_is_ignored(tmp_path):
    def at_25_fps(stream):
        stream.time_base = stream.codec_context.time_base = Fraction(1, 25)

    content = bytearray(write_video(tmp_path / "a.avi", balls(), "mpeg4", setup=at_25_fps).read_bytes())
    for tag, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", content, content.index(tag) + offset, 4)
    (tmp_path / "a.avi").write_bytes(content)
    assert len(seen(tmp_path / "a.avi")) == 9


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_truncated_file_is_refused(tmp_path, name, muxer, share):
    content = write_video(tmp_path / name, list(noise(20, 64, 96)), **muxer).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * share)])
    with pytest.raises(InputError, match=r"truncated|is incomplete|that it is complete|no frame"):
        seen(tmp_path / name)


def test_an_audio_file_is_refused(tmp_path):
    with av.open(str(tmp_path / "a.wav"), "w") as container:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(frame))
    with pytest.raises(InputError, match="only audio"):
        seen(tmp_path / "a.wav")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("shape", [(16, 8200), (12000, 12000)])
def test_frames_past_the_limit_are_refused(tmp_path, shape):
    write_image(tmp_path / "a.png", np.zeros(shape, np.uint8))
    with pytest.raises(InputError, match="8192"):
        seen(tmp_path / "a.png")
