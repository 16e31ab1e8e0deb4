"""An output shows as its input did: transparency, tags, print resolution, and the shape of a background."""

import json
import struct
import threading
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from runtime.video.frame import RGB, Frame, from_pixels
from runtime.video.job import process
from runtime.video.reading.source import Source
from runtime.video.reading.tags import shift_timecode
from runtime.video.settings import Settings
from runtime.video.writing.background import Background

from .image_files import box, encode
from .stand_ins import fake_engine
from .videos import balls, ffmpeg, needs_ffmpeg, probe, read_audio, seeded, serving, synthetic, write_video

# The left third is transparent and hides green, the middle is half transparent, and the right is opaque.
ALPHA = np.tile(np.repeat(np.uint8([0, 128, 255]), 32), (64, 1))
RGBA = np.dstack([np.where(ALPHA[..., None], (200, 120, 40), (0, 255, 0)), ALPHA]).astype(np.uint8)


@pytest.fixture(scope="module")
def engine():
    """Finds everything salient."""
    return fake_engine(predict=lambda frame: np.ones(frame.shape[:2]))


def first_frame(path):
    with Source(str(path)) as source:
        return next(source.frames())


def write_transparent(path):
    image = Image.fromarray(RGBA)
    if path.suffix in (".webm", ".mov"):
        codec = ("libvpx-vp9", "yuva420p") if path.suffix == ".webm" else ("prores_ks", "yuva444p10le")
        write_video(path, [RGBA] * 2, *codec)
    elif path.suffix == ".exr":
        light = np.dstack([(RGBA[..., :3] / 255) ** 2.2 * ALPHA[..., None] / 255, ALPHA / 255])
        path.write_bytes(encode("exr", av.VideoFrame.from_ndarray(light.astype(np.float32), "gbrapf32le")))
    elif path.name == "premultiplied.tif":
        tifffile.imwrite(path, np.array(image.convert("RGBa")), photometric="rgb", extrasamples=["assocalpha"])
    elif path.stem == "animated":
        image.save(path, save_all=True, append_images=[image.rotate(180)], lossless=True)
    else:
        image.save(path)
    return path


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "name", ["a.png", "a.avif", "a.exr", "premultiplied.tif", "animated.png", "animated.webp", "a.webm", "a.mov"]
)
def test_a_cutout_keeps_the_inputs_transparency_and_colours(engine, tmp_path, name, raw):
    process(write_transparent(tmp_path / name), tmp_path / "out", engine, Settings("cutout", "png", raw=raw))
    result = np.array(Image.open(tmp_path / "out/000000.png"), int)[32, [16, 48, 80]]
    assert not result[0].any()
    assert np.abs(result - RGBA[32, [16, 48, 80]])[1:].max() <= 5


@pytest.mark.parametrize("kind", ["webm", "mov"])
def test_a_video_cutout_keeps_a_gifs_transparency(engine, tmp_path, kind):
    process(write_transparent(tmp_path / "animated.gif"), tmp_path / f"out.{kind}", engine, Settings("cutout"))
    assert first_frame(tmp_path / f"out.{kind}").alpha[32, [16, 80]] == pytest.approx([0, 255], abs=2)


def test_transparency_in_the_other_modes(engine, tmp_path, caplog):
    source = write_transparent(tmp_path / "a.png")

    def row(mode, **options):
        process(source, tmp_path / f"{mode}.png", engine, Settings(mode, **options))
        return np.array(Image.open(tmp_path / f"{mode}.png"), int)[32, [16, 48, 80]]

    assert row("mask").tolist() == row("overlay")[:, 3].tolist() == [0, 128, 255]
    assert np.abs(row("replace", background="white") - [(255, 255, 255), (227, 187, 147), (200, 120, 40)]).max() <= 2
    for kept in (row("blur"), row("crop", aspect="3:2")):
        assert np.abs(kept - [(0, 0, 0, 0), (200, 120, 40, 128), (200, 120, 40, 255)]).max() <= 2
    process(source, tmp_path / "a.jsonl", engine)
    assert json.loads((tmp_path / "a.jsonl").read_text())["boxes"][0]["x"] == 32
    assert not caplog.text
    process(source, tmp_path / "a.mp4", engine, Settings("blur"))
    assert first_frame(tmp_path / "a.mp4").for_network(64)[:, :16].max() < 4
    assert "transparent pixels" in caplog.text


@needs_ffmpeg
@pytest.mark.parametrize(("name", "mode"), [("a.mov", "cutout"), ("a.webm", "cutout"), ("a.mp4", "crop")])
def test_colour_tags_are_kept_and_the_timecode_follows_the_start(engine, tmp_path, name, mode):
    tags = ["-colorspace", "smpte170m", "-color_primaries", "smpte170m", "-color_trc", "bt709"]
    source = synthetic(tmp_path / "in.mov", *tags, "-r", 20, "-timecode", "01:02:59:12", seconds=0.8, tone=None)
    process(source, tmp_path / name, engine, Settings(mode, raw=True, start=0.5))
    video = probe(tmp_path / name)["video"]
    assert [video[f"color_{key}"] for key in ("space", "primaries", "transfer")] == tags[1::2]
    assert {key.lower(): value for key, value in video["tags"].items()}["timecode"] == "01:03:00:02"


@settings(seeded, max_examples=40)
@given(st.sampled_from([25, 30, 60]), st.integers(0, 10**7), st.integers(0, 10**5))
def test_shifts_of_a_timecode_add_up(fps, first, second):
    rate, zero = Fraction(fps * 1000, 1001), "00:00:00;00"
    assert shift_timecode(shift_timecode(zero, first, rate), second, rate) == shift_timecode(zero, first + second, rate)


def test_drop_frame_timecode_skips_numbers_except_in_each_tenth_minute():
    after = [shift_timecode(f"{time}:59;29", 1, Fraction(30000, 1001)) for time in ("00:00", "00:09", "23:59")]
    assert after == ["00:01:00;02", "00:10:00;00", "00:00:00;00"]


def spherical_video(path, details):
    """A side-by-side 360-degree MP4. Its index is last in the file, so adding boxes to it moves no data."""
    pose = box(b"prhd", struct.pack(">3i", 90 << 16, -10 << 16, 0), version=0)
    extra = box(b"st3d", b"\2", version=0) + box(b"sv3d", box(b"svhd", b"\0", version=0), box(b"proj", pose, details))
    content = bytearray(write_video(path, balls(2)).read_bytes())
    position = content.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        position = content.index(kind, position)
        (size,) = struct.unpack_from(">I", content, position - 4)
        struct.pack_into(">I", content, position - 4, size + len(extra))
    content[position - 4 + size : position - 4 + size] = extra
    path.write_bytes(content)
    return path


def geometry(path):
    with Source(str(path)) as source:
        first = next(source.frames())
        tags = source.header(first, with_audio=False).tags
    return tags.projection, tags.stereo, first.pixel_aspect


@pytest.mark.parametrize(
    "details",
    [
        box(b"equi", struct.pack(">4I", 1, 2, 2**30, 2**29), version=0),
        box(b"cbmp", struct.pack(">2I", 0, 3), version=0),
    ],
    ids=["tile", "cube"],
)
@pytest.mark.parametrize(("name", "mode"), [("a.mp4", "blur"), ("a.mov", "cutout"), ("a.webm", "cutout")])
def test_projection_and_stereo_layout_are_kept(engine, tmp_path, caplog, name, mode, details):
    source = spherical_video(tmp_path / "in.mp4", details)
    assert all(geometry(source))
    process(source, tmp_path / name, engine, Settings(mode, raw=True))
    assert (geometry(tmp_path / name), caplog.text) == (geometry(source), "")


@needs_ffmpeg
def test_a_recording_keeps_the_projection_and_timecode(engine, tmp_path):
    source = spherical_video(tmp_path / "in.mp4", box(b"equi", bytes(16), version=0))
    stream = ffmpeg("-i", source, "-c", "copy", "-metadata", "timecode=01:00:00:00", "-f", "matroska", "-")
    with serving(stream) as port:
        process(f"tcp://127.0.0.1:{port}", tmp_path / "a.mp4", engine, Settings(raw=True))
    assert geometry(tmp_path / "a.mp4")[:2] == geometry(source)[:2]
    assert probe(tmp_path / "a.mp4")["video"]["tags"]["timecode"] == "01:00:00:00"


def test_a_crop_and_png_frames_are_flat_and_say_so(engine, tmp_path, caplog):
    source = spherical_video(tmp_path / "in.mp4", box(b"equi", bytes(16), version=0))
    process(source, tmp_path / "a.mp4", engine, Settings("crop", raw=True))
    process(source, tmp_path / "frames", engine, Settings("mask", "png", raw=True))
    assert geometry(tmp_path / "a.mp4") == (None, None, 1)
    assert caplog.text.count("360-degree projection") == caplog.text.count("stereo layout") == 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_print_resolution_is_kept_and_turns_with_the_photo(engine, tmp_path, suffix):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 300, ExifTags.Base.YResolution: 150})
    Image.fromarray(balls(1)[0]).save(tmp_path / f"in.{suffix}", dpi=(300, 150), exif=exif)
    process(tmp_path / f"in.{suffix}", tmp_path / "out.png", engine, Settings("cutout", raw=True))
    assert Image.open(tmp_path / "out.png").info["dpi"] == pytest.approx((150, 300), abs=0.02)


def test_png_output_warns_of_non_square_pixels(engine, tmp_path, caplog):
    def wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    process(write_video(tmp_path / "a.mp4", balls(1), setup=wide_pixels), tmp_path / "a.png", engine)
    assert "non-square pixels" in caplog.text


@needs_ffmpeg
def test_an_animated_avif_keeps_its_audio_in_sync(engine, tmp_path):
    options = ["-r", 30, "-c:v", "libaom-av1", "-cpu-used", 8, "-brand", "avis", "-f", "mp4"]
    source = synthetic(tmp_path / "a.avif", *options, seconds=0.3)
    process(source, tmp_path / "a.mp4", engine, Settings(raw=True))
    assert len(read_audio(tmp_path / "a.mp4")) == pytest.approx(len(read_audio(source)), abs=1100)
    assert probe(tmp_path / "a.mp4")["times"] == pytest.approx(probe(source)["times"], abs=0.001)


def blank_frame(seconds=0, pixel_aspect=1):
    pixels = from_pixels(np.zeros((64, 96, 3), np.uint8))
    return Frame(pixels, round(1000 * seconds), 1, Fraction(1, 1000), Fraction(pixel_aspect))


@pytest.mark.parametrize(("frame_aspect", "background_aspect"), [(2, 1), (1, 2), (2, 2), (0.5, 1)])
def test_a_background_keeps_its_shape_whatever_the_pixels(tmp_path, frame_aspect, background_aspect):
    def set_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(background_aspect)

    image = np.zeros((128, 128, 3), np.uint8)
    image[48:80, 64 - 16 // background_aspect : 64 + 16 // background_aspect] = 255  # It is displayed as a square.
    background = Background(str(write_video(tmp_path / "a.mp4", [image], setup=set_aspect)), "gbrp", RGB, lambda: False)
    green = background.planes_behind(blank_frame(pixel_aspect=frame_aspect))[0]
    _, _, width, height = cv2.boundingRect((green > 128).view(np.uint8))
    assert width * frame_aspect == pytest.approx(height, abs=2)


def test_a_background_skips_the_loops_within_a_pause_and_heeds_a_stop(tmp_path):
    greys = [np.full((16, 16, 3), level, np.uint8) for level in (0, 100, 200)]
    stop, checks = threading.Event(), []

    def stopped():
        checks.append(None)
        return stop.is_set()

    background = Background(str(write_video(tmp_path / "a.mkv", greys, "ffv1", "bgr0")), "gbrp", RGB, stopped)
    assert [background.planes_behind(blank_frame(time))[0][0, 0] for time in (0, 3600.04, 7200.2)] == [0, 100, 200]
    assert len(checks) < 20  # There is a check before each frame that is decoded.
    stop.set()
    assert background.planes_behind(blank_frame(9000))[0][0, 0] == 200
    background.close()
