"""Reading an image file as a viewer would show it. Every command reads images through this module.

Pillow reads most formats, and tifffile most TIFF files. PyAV is imported only for DPX and OpenEXR.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from PIL import ExifTags, Image

from ...errors import InputError, MamError, first_line, raise_if_out_of_memory, require
from ...images import IMAGE_SUFFIXES, RAW_SUFFIXES
from ..transparency import over_backdrop, premultiply
from .colours import HDR_TRANSFERS, WIDE_PRIMARIES, linear_to_srgb, to_srgb, tone_map, wide_gamut_to_srgb
from .validation import MAX_SIDE, check_size, declared_size

# Pillow detects a format from a file's content. We allow only these, since it hands some others to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "AVIF", "GIF", "JPEG2000", "PSD", "QOI", "SGI", "PCX", "TGA")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")
_DPX_AND_EXR_SIGNATURES = (b"SDPX", b"XPDS", b"v/1\x01")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# If an animation's frame asks for 10 milliseconds or less, browsers show it for 100.
_MAX_IGNORED_DURATION_MS, _DEFAULT_DURATION_MS = 10, 100

# How to undo each EXIF orientation. Pillow's exif_transpose also rewrites the tags, and fails on malformed ones.
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_EXIF_UNITS_PER_INCH = {2: 1, 3: 2.54}  # The values of the ResolutionUnit tag for inches and for centimetres.
_RESOLUTION_TAGS = (ExifTags.Base.XResolution, ExifTags.Base.YResolution, ExifTags.Base.ResolutionUnit)
_MAX_DPI = 10**6

_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class ImageInfo:
    """What an image file's header says.

    Attributes:
        size: The width and height once the image is upright.
        pages: The number of images in a TIFF or HEIF file.
        dpi: The horizontal and vertical print resolution once the image is upright, if the file has one.
    """

    size: tuple[int, int]
    pages: int = 1
    dpi: tuple[float, float] | None = None


def read_still(path: Path) -> np.ndarray:
    """Return an image as the network sees it: upright uint8 sRGB of shape (height, width, 3), grey where transparent.

    Args:
        path: An image file. If it contains several images, the main or first one is read.
    """
    pixels = read_pixels(path)
    return pixels if pixels.shape[2] == 3 else over_backdrop(premultiply(pixels))


def read_pixels(path: Path) -> np.ndarray:
    """Return an image as upright uint8 sRGB. If the file has alpha, return RGBA that is not premultiplied."""
    if path.suffix.lower() in RAW_SUFFIXES:  # Many are TIFF files, and we would get only their thumbnail.
        raise InputError(f"{path} is a camera's raw file. Develop it to JPEG or TIFF first.")
    signature = read_signature(path)
    if signature.startswith(_DPX_AND_EXR_SIGNATURES):
        return _read_with_ffmpeg(path)
    if signature.startswith(_TIFF_SIGNATURES):
        from .tiff import read_tiff

        with _decoder_errors(path):
            page = read_tiff(path)
        if page:
            return _upright_srgb(page, path)
    with _open_image(path) as image:
        return _upright_srgb(image, path)


def read_animation(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each frame as `read_pixels` would return it, with its duration in milliseconds."""
    with _open_image(path) as image:
        max_ignored = 0 if image.format == "AVIF" else _MAX_IGNORED_DURATION_MS
        elapsed = 0
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            pixels = _upright_srgb(image, path)
            duration = round(image.info.get("duration", 0))
            if image.format == "AVIF" and duration:  # Rounded durations would add up to a drift from the audio.
                duration = max(image.info["timestamp"] + duration - elapsed, 1)
            duration = duration if duration > max_ignored else _DEFAULT_DURATION_MS
            elapsed += duration
            yield pixels, duration


def read_info(path: Path) -> ImageInfo:
    """Read only the header of an image file."""
    signature = read_signature(path)
    if signature.startswith(_DPX_AND_EXR_SIGNATURES):
        from .containers import open_container, video_stream

        with open_container(str(path)) as container:
            decoder = video_stream(container, str(path)).codec_context
            return ImageInfo((decoder.width, decoder.height))
    if signature.startswith(_TIFF_SIGNATURES):
        from .tiff import count_pages, open_tiff

        with _decoder_errors(path), open_tiff(path) as (file, page):
            orientation = page.tags.valueof(ExifTags.Base.Orientation)
            return ImageInfo(
                size=_upright((page.imagewidth, page.imagelength), orientation),
                pages=count_pages(file),
                dpi=_upright_dpi(None, [page.tags.valueof(tag) for tag in _RESOLUTION_TAGS], orientation),
            )
    with _open_image(path) as image:
        return _info_of(image)


def read_dpi(content: bytes) -> tuple[float, float] | None:
    """Return `ImageInfo.dpi` for the bytes of an image file, or None if Pillow cannot read its header."""
    with suppress(Exception), Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "TIFF", "BMP")) as image:
        return _info_of(image).dpi
    return None


def _info_of(image: Image.Image) -> ImageInfo:
    # Pillow would decode a whole PNG to look for EXIF data after its pixels.
    exif = Image.Exif() if image.format == "PNG" and "exif" not in image.info else _read_exif(image)
    orientation = exif.get(ExifTags.Base.Orientation)
    return ImageInfo(
        size=_upright(image.size, orientation),
        pages=getattr(image, "n_frames", 1) if image.format == "HEIF" else 1,
        dpi=_upright_dpi(image.info.get("dpi"), [exif.get(tag) for tag in _RESOLUTION_TAGS], orientation),
    )


def _upright_dpi(header_dpi: Any, tags: list[Any], orientation: int | None) -> tuple[float, float] | None:
    """Return the resolution in the format's header, or else in the values of `_RESOLUTION_TAGS`, if it is valid."""
    *resolution, unit = tags
    try:
        # tifffile returns a rational number as a pair.
        x, y = header_dpi or [
            (value[0] / value[1] if isinstance(value, tuple) else float(value)) * _EXIF_UNITS_PER_INCH[unit or 2]
            for value in resolution
        ]
    except (TypeError, ValueError, LookupError, ZeroDivisionError):  # The tags are missing or malformed.
        return None
    return _upright((float(x), float(y)), orientation) if 1 < x < _MAX_DPI and 1 < y < _MAX_DPI else None


def read_signature(path: Path) -> bytes:
    """Return the first bytes of a file, which identify its format."""
    with path.open("rb") as file:
        return file.read(32)


def is_image_file(path: Path) -> bool:
    """Return whether this module should read the file, rather than FFmpeg as a video.

    This module reads still images. It also reads HEIF, AVIF and WebP files under any name, even animated ones, because
    FFmpeg misreads them.
    """
    try:
        signature = read_signature(path)
    except OSError:
        return False
    if _is_heif(signature) or signature[4:12] in (b"ftypavif", b"ftypavis") or signature[8:12] == b"WEBP":
        return True
    return path.suffix.lower() in IMAGE_SUFFIXES | RAW_SUFFIXES and not is_animation(path)


def is_animation(path: Path) -> bool:
    """Return whether the file is a readable, animated PNG, GIF, WebP or AVIF."""
    try:
        signature = read_signature(path)
        if not (signature.startswith((b"\x89PNG", b"GIF8")) or signature[8:16] == b"WEBPVP8X" or b"avis" in signature):
            return False
        with _open_image(path) as image:
            return getattr(image, "is_animated", False)
    except (OSError, InputError):
        return False


def _is_heif(signature: bytes) -> bool:
    return signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS and b"avif" not in signature


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open a file with Pillow and check its size, without decoding any pixels."""
    formats: tuple[str, ...] = _FORMATS
    signature = read_signature(path)
    if signature[8:12] == b"WEBP":  # Pillow allocates a WebP's pixels on opening, so its size must be checked first.
        check_size(str(path), *_webp_size(signature))
    if _is_heif(signature):
        require("pillow_heif").register_heif_opener()
        formats = ("HEIF",)
        with path.open("rb") as file:
            if declared_size(file) > path.stat().st_size:  # libheif would silently leave the missing tiles blank.
                raise InputError(f"{path} is truncated. Copy or download it again.")
    with path.open("rb") as file, _decoder_errors(path), Image.open(file, formats=formats) as image:
        check_size(str(path), *image.size)
        yield image


def _webp_size(signature: bytes) -> tuple[int, int]:
    """Return the width and height from the header of an extended, lossless or lossy WebP file."""

    def bits(start: int, count: int) -> int:
        return (int.from_bytes(signature, "little") >> start) % 2**count

    if signature[12:16] == b"VP8X":
        return bits(192, 24) + 1, bits(216, 24) + 1
    if signature[12:16] == b"VP8L":
        return bits(168, 14) + 1, bits(182, 14) + 1
    return bits(208, 14), bits(224, 14)


@contextmanager
def _decoder_errors(path: Path) -> Iterator[None]:
    """Turn the errors of Pillow and tifffile into an InputError."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is past the limit of {MAX_SIDE} pixels a side. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise_if_out_of_memory()
        raise InputError(f"{path} is not a readable image. Replace or remove it.") from error
    except Exception as error:  # Each decoder raises different exception classes for a bad file.
        if isinstance(error, MamError):
            raise
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}). Replace or remove it.") from error


def _upright(pair: tuple[_Number, _Number], orientation: int | None) -> tuple[_Number, _Number]:
    """Swap a horizontal and a vertical value if this EXIF orientation turns the image on its side."""
    horizontal, vertical = pair
    return (vertical, horizontal) if orientation in _SIDEWAYS_ORIENTATIONS else pair


def _upright_srgb(image: Image.Image, path: Path) -> np.ndarray:
    image.load()  # Loading turns a TIFF or HEIF image upright and removes its orientation tag, so it must come first.
    transpose = _UNDO_ORIENTATION.get(_read_exif(image).get(ExifTags.Base.Orientation, 1))
    primaries, transfer = _read_colour_tags(image, path)
    pixels = to_srgb(image, None if transfer else image.info.get("icc_profile"))
    if transfer in HDR_TRANSFERS:
        pixels[..., :3] = tone_map(pixels[..., :3], primaries, transfer, linear_to_srgb)
    elif primaries in WIDE_PRIMARIES:
        pixels[..., :3] = wide_gamut_to_srgb(pixels[..., :3], primaries)
    return pixels if transpose is None else np.array(Image.fromarray(pixels).transpose(transpose))


def _read_exif(image: Image.Image) -> Image.Exif:
    try:
        return image.getexif()
    except (SyntaxError, ValueError, OSError):  # Viewers still show an image whose tags are broken.
        return Image.Exif()


def _read_colour_tags(image: Image.Image, path: Path) -> tuple[int, int]:
    """Return the primaries and transfer function that apply in place of an ICC profile, or zeros."""
    if image.format == "PNG":  # Pillow does not expose the cICP chunk. Without HDR, an ICC profile says the same.
        match = re.search(rb"\0\0\0\x04cICP(.)(.)", _read_header(path).partition(b"IDAT")[0], re.DOTALL)
        applies = match and (ord(match[2]) in HDR_TRANSFERS or not image.info.get("icc_profile"))
        return (ord(match[1]), ord(match[2])) if match and applies else (0, 0)
    if image.format not in ("HEIF", "AVIF") or image.info.get("icc_profile"):
        return 0, 0
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    match = re.search(rb"colrnclx\0(.)\0(.)", _read_header(path), re.DOTALL)  # Pillow does not expose AVIF's tags.
    return (ord(match[1]), ord(match[2])) if match else (0, 0)


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**16)


def _read_with_ffmpeg(path: Path) -> np.ndarray:
    """Read a DPX file's values as they are, or convert an OpenEXR file's linear light, as `read_pixels` returns it."""
    from .containers import ffmpeg_errors, open_container, video_stream
    from .display import displayed_pixels

    with open_container(str(path)) as container, ffmpeg_errors(str(path), "is truncated or damaged"):
        stream = video_stream(container, str(path))
        stream.codec_context.options = {**stream.codec_context.options, "err_detect": "explode"}
        frame = next(container.decode(stream), None)
        if frame is None:
            raise InputError(f"{path} is truncated or damaged. Replace or remove it.")
        float_format = re.match(r"(?:gbra?p|gray)f(16|32)", frame.format.name)
        if stream.codec_context.name != "exr" or not float_format:
            return displayed_pixels(frame)
    dtype = "<f2" if float_format[1] == "16" else "<f4"
    planes = [
        np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes
    ]
    green, blue, red, *alpha = planes if len(planes) >= 3 else planes * 3
    light = np.dstack([red, green, blue])
    if not alpha:
        return linear_to_srgb(light)
    opacity = np.nan_to_num(alpha[0].astype(np.float32)).clip(1e-6, 1)[..., None]
    # OpenEXR's colours are premultiplied by alpha.
    return np.dstack([linear_to_srgb(light / opacity), (255 * opacity).round().astype(np.uint8)])
