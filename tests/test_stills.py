"""An image file is read as a viewer shows it, by the one reader that all commands share."""

import struct
import sys
import zlib

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from runtime import InputError
from runtime.images import list_images
from runtime.refinement import Region
from runtime.video.reading import decode_clips, read_still
from runtime.video.reading.source import Source
from runtime.video.transparency import BACKDROP

from .helpers import ball, noise, python, write_image
from .image_files import RED_IS_GREEN, SRGB, encode, tiled_heic, to_hdr
from .videos import serving

FRAME, MASK = ball(width=128)
PHOTO, GREY = Image.fromarray(FRAME), FRAME[..., 1]


def assert_reads(path, expected, within=0.0):
    pixels = read_still(path)
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert np.abs(pixels.astype(int) - expected).mean() <= within
    with Source(str(path)) as source:
        (frame,) = source.frames()
    np.testing.assert_array_equal(frame.rgb(Region.whole(frame.shape), frame.shape), pixels)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0, "progressive": True}, {"icc_profile": SRGB}])
def test_an_ordinary_jpeg_has_the_pixels_that_opencv_gives(tmp_path, options):
    path = tmp_path / "a.jpg"
    Image.fromarray(noise(61, 83)).save(path, **options)
    assert_reads(path, cv2.imread(str(path))[..., ::-1])


@pytest.mark.parametrize(("name", "turns"), [("a.heic", 0), ("a.HEIF", 1), ("a.jpg", 3)])
def test_a_tiled_heic_is_whole_and_upright_under_any_name(tmp_path, name, turns):
    (tmp_path / name).write_bytes(tiled_heic(FRAME, turns))
    assert_reads(tmp_path / name, np.rot90(FRAME, turns), 4)


def test_a_heic_from_a_server_is_refused_and_not_taken_for_its_first_tile():
    with (
        serving(tiled_heic(FRAME), header="") as port,
        pytest.raises(InputError, match=r"only from a file|cannot be opened"),
    ):
        Source(f"http://127.0.0.1:{port}/a.heic")


def test_a_wide_gamut_that_is_declared_without_a_profile_is_applied(tmp_path):
    (tmp_path / "a.heic").write_bytes(tiled_heic(np.full_like(FRAME, (184, 55, 49)), primaries=12))
    assert_reads(tmp_path / "a.heic", np.full_like(FRAME, (200, 40, 40)), 3)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
@pytest.mark.parametrize("suffix", ["heic", "png"])
def test_an_hdr_image_is_as_bright_as_its_sdr_version(tmp_path, suffix, transfer):
    sdr = np.full_like(FRAME, (180, 130, 90))
    hdr = (255 * to_hdr(((sdr / 255 + 0.055) / 1.055) ** 2.4, transfer)).round().astype(np.uint8)
    path = tmp_path / f"a.{suffix}"
    if suffix == "heic":
        path.write_bytes(tiled_heic(hdr, primaries=9, transfer=transfer))
    else:
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([9, transfer, 0, 1]))
        Image.fromarray(hdr).save(path, pnginfo=chunks)
    assert_reads(path, sdr, 4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_an_image_from_a_server_has_its_colour_profile_applied(tmp_path, suffix):
    PHOTO.save(path := tmp_path / f"a.{suffix}", icc_profile=RED_IS_GREEN, dpi=(300, 300))
    server = serving(path.read_bytes(), header=f"Content-Length: {path.stat().st_size}\r\n")
    with server as port, Source(f"http://127.0.0.1:{port}/{path.name}") as source:
        (frame,) = source.frames()
    assert np.abs(frame.rgb(Region.whole(frame.shape), frame.shape) - FRAME[..., [1, 0, 2]].astype(int)).mean() < 5
    assert suffix == "webp" or frame.dpi == pytest.approx((300, 300), abs=0.01)


@pytest.mark.parametrize(("profile", "channels"), [(RED_IS_GREEN, [1, 0, 2]), (b"broken", [0, 1, 2])], ids="ab")
def test_an_animated_png_has_its_colour_profile_applied(tmp_path, profile, channels):
    PHOTO.save(tmp_path / "a.png", icc_profile=profile, save_all=True, append_images=[PHOTO.rotate(180), PHOTO])
    with Source(str(tmp_path / "a.png")) as source:
        shown = np.array([frame.rgb(Region.whole(frame.shape), frame.shape) for frame in source.frames()], int)
    assert np.abs(shown[::2] - FRAME[..., channels]).mean() < 1


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_every_orientation(tmp_path, suffix, orientation):
    stored = PHOTO.copy()
    exif = stored.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = np.array(ImageOps.exif_transpose(stored))
    path = tmp_path / f"a.{suffix}"
    stored.save(path, exif=exif, **({} if suffix == "tif" else {"quality": 95}))
    assert_reads(path, upright, 3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_the_colour_profile_is_applied_and_a_broken_one_ignored(tmp_path, suffix):
    for profile, shown in ((RED_IS_GREEN, FRAME[..., [1, 0, 2]]), (b"broken", FRAME)):
        path = tmp_path / f"a.{suffix}"
        PHOTO.save(path, icc_profile=profile)
        assert_reads(path, shown, 5)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "CMYK", {"quality": 98}),
        ("a.tif", "CMYK", {}),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}),
        ("a.tif", "RGB", {"big_tiff": True}),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
        ("a.tif", "LAB", {}),
        ("a.tif", "P", {}),
        ("a.png", "P", {}),
        ("a.jfif", "RGB", {}),
        ("a.jp2", "RGB", {}),
        ("a.tga", "RGB", {}),
    ],
)
def test_other_ways_to_store_colour(tmp_path, name, mode, options):
    (PHOTO.quantize() if mode == "P" else PHOTO.convert(mode)).save(tmp_path / name, **options)
    assert_reads(tmp_path / name, FRAME, 4)


@pytest.mark.parametrize("pixels", [FRAME, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize(
    ("suffix", "kind", "scale"),
    [("png", "u2", 257), ("pnm", "u2", 257), ("tif", "u2", 257), ("tif", "f4", 1 / 255), ("tif", "f8", 1 / 255)],
)
def test_samples_of_more_than_8_bits_are_scaled_and_not_clipped(tmp_path, pixels, suffix, kind, scale):
    stored = (pixels * float(scale)).astype(kind)
    uncompressed = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == "tif" else []
    path = tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), stored[..., ::-1] if pixels.ndim == 3 else stored, uncompressed)
    assert_reads(path, np.broadcast_to(np.atleast_3d(pixels), FRAME.shape), 0.1)


@pytest.mark.parametrize(("kind", "scale"), [("u1", 1), ("u2", 257), ("u4", 16843009), ("f2", 1 / 255)])
@pytest.mark.parametrize("layout", [{"tile": (32, 32), "compression": "zlib"}, {"byteorder": ">", "bigtiff": True}, {}])
def test_tiffs_with_separate_planes_and_alpha(tmp_path, kind, scale, layout):
    planes = (np.moveaxis(np.dstack([FRAME, MASK]), 2, 0) * float(scale)).astype(kind)
    options = {"photometric": "rgb", "planarconfig": "separate", "extrasamples": ["unassalpha"]}
    tifffile.imwrite(tmp_path / "a.tif", planes, **options, **layout)
    assert_reads(tmp_path / "a.tif", np.where(MASK[..., None], FRAME, BACKDROP))


def test_a_floating_point_tiff_with_a_predictor(tmp_path):
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 5, cv2.IMWRITE_TIFF_PREDICTOR, 3]
    cv2.imwrite(str(tmp_path / "a.tif"), FRAME[..., ::-1].astype(np.float32) / 255, options)
    assert_reads(tmp_path / "a.tif", FRAME)


def test_a_palettes_transparent_colour_shows_as_grey(tmp_path):
    image = Image.fromarray(MASK // 255).convert("P")
    image.putpalette([0, 0, 255, 200, 30, 30])
    image.save(tmp_path / "a.png", transparency=0)
    assert_reads(tmp_path / "a.png", np.where(MASK[..., None], (200, 30, 30), BACKDROP))


def test_a_dpx_frame_of_ten_bits(tmp_path):
    frame = av.VideoFrame.from_ndarray(FRAME, "rgb24").reformat(format="gbrp10le")
    (tmp_path / "a.dpx").write_bytes(encode("dpx", frame))
    assert_reads(tmp_path / "a.dpx", FRAME, 1)


@pytest.mark.parametrize("kind", ["half", "float"])
def test_an_exr_frame_holds_linear_light(tmp_path, kind):
    frame = av.VideoFrame.from_ndarray(np.full((16, 24, 3), (0.2159, 0, 7), np.float32), "gbrpf32le")
    (tmp_path / "a.exr").write_bytes(encode("exr", frame, {"format": kind}))
    assert_reads(tmp_path / "a.exr", np.full((16, 24, 3), (128, 0, 255)))


@pytest.mark.parametrize("suffix", ["png", "webp", "gif", "avif"])
def test_an_animation_keeps_its_frames_and_their_times(tmp_path, suffix):
    first, *rest = (Image.new("RGB", (32, 16), (80 * t, 0, 0)) for t in range(3))
    path = tmp_path / f"a.{suffix}"
    first.save(path, save_all=True, append_images=rest, duration=[40, 200, 80])
    with Source(str(path)) as source:
        frames = list(source.frames())
    assert [frame.seconds for frame in frames] == pytest.approx([0, 0.04, 0.24])
    assert float(frames[-1].duration * frames[-1].time_base) == pytest.approx(0.08)
    assert [frame.for_network(8)[0, 0, 0] for frame in frames] == pytest.approx([0, 80, 160], abs=4)
    (clip,) = decode_clips(path, 1, 8)  # As calibration reads it.
    assert clip[:, 0, 0, 0] == pytest.approx([0, 80, 160, 160], abs=4)


def test_a_file_with_further_pages_gives_a_warning(tmp_path):
    PHOTO.save(tmp_path / "a.tif", save_all=True, append_images=[PHOTO])
    with Source(str(tmp_path / "a.tif")) as source:
        assert len(list(source.frames())) == 1
        assert "contains 2 images" in source.notes()[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "bmp", "heic", "dpx"])
def test_a_truncated_image_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    if suffix in ("heic", "dpx"):
        frame = av.VideoFrame.from_ndarray(FRAME, "rgb24")
        path.write_bytes(tiled_heic(FRAME) if suffix == "heic" else encode("dpx", frame))
    else:
        PHOTO.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=r"truncated|not a readable"):
        read_still(path)


def test_a_raw_file_is_not_taken_for_its_thumbnail(tmp_path):
    PHOTO.save(tmp_path / "a.dng", "TIFF")
    with pytest.raises(InputError, match="raw file"), Source(str(tmp_path / "a.dng")) as source:
        next(source.frames())


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"icc_profile": SRGB}])
def test_a_wide_webp_is_refused_before_pillow_opens_it(tmp_path, monkeypatch, options):
    Image.new("RGB", (8193, 3)).save(tmp_path / "a.webp", **options)
    monkeypatch.delattr(Image, "open")
    with pytest.raises(InputError, match="is 8193x3, past the limit"):
        read_still(tmp_path / "a.webp")


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_giant_images_are_refused_from_their_headers_and_ordinary_ones_need_no_pyav(tmp_path):
    for side in (9000, 13000, 60000):
        path = tmp_path / f"{side}.png"
        write_image(path, FRAME)
        content = bytearray(path.read_bytes())
        struct.pack_into(">2I", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
        path.write_bytes(content)
    heic = tiled_heic(FRAME)
    for size, layout in (((128, 64), ">2I"), ((128, 64), ">2H")):
        heic = heic.replace(struct.pack(layout, *size), struct.pack(layout, 30000, 30000))
    (tmp_path / "a.heic").write_bytes(heic)
    PHOTO.save(tmp_path / "small.jpg")
    code = """
import pathlib, resource, runtime.images
assert "PIL" not in sys.modules
from runtime.video.reading import read_still
read_still(pathlib.Path(sys.argv.pop()))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)
for name in sys.argv[1:]:
    try:
        read_still(pathlib.Path(name))
    except runtime.InputError as error:
        print(error)"""
    result = python(code, *list_images(tmp_path), without=["av"])
    assert (result.stdout.count("past the limit of 8192"), result.returncode) == (4, 0), result.stderr
