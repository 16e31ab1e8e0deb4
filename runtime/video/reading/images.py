"""Reading an image file as a viewer would show it. Every command reads images through this module.

Pillow reads most formats, and tifffile most TIFF files. PyAV is imported only for DPX, OpenEXR and HDR images.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from PIL import ExifTags, Image

from ...errors import InputError, MamError, first_line, raise_if_out_of_memory, require
from ...images import IMAGE_SUFFIXES, RAW_SUFFIXES
from .colours import HDR_TRANSFERS, WIDE_PRIMARIES, linear_to_srgb, to_srgb, wide_gamut_to_srgb
from .validation import MAX_SIDE, check_size, declared_size

# Pillow detects a format from a file's content. Only these are allowed, since it hands some others to outside programs.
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


@dataclass(frozen=True)
class ImageInfo:
    """What an image file's header says.

    Attributes:
        size: The width and height once the image is upright.
        from_camera: Whether the metadata has a camera model or an exposure time.
        pages: The number of images in a TIFF or HEIF file.
    """

    size: tuple[int, int]
    from_camera: bool = False
    pages: int = 1


def read_still(path: Path) -> np.ndarray:
    """Return an image as upright uint8 sRGB of shape (H, W, 3), with transparent pixels black.

    Args:
        path: An image file. If it contains several images, the main or first one is read.
    """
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
    """Yield each frame as `read_still` would return it, with its duration in milliseconds."""
    with _open_image(path) as image:
        max_ignored = 0 if image.format == "AVIF" else _MAX_IGNORED_DURATION_MS
        for index in range(getattr(image, "n_frames", 1)):
            image.seek(index)
            pixels = _upright_srgb(image, path)
            duration = round(image.info.get("duration", 0))
            yield pixels, duration if duration > max_ignored else _DEFAULT_DURATION_MS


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
            size = _upright_size((page.imagewidth, page.imagelength), page.tags.valueof(ExifTags.Base.Orientation))
            return ImageInfo(size, ExifTags.Base.Model in page.tags, count_pages(file))
    with _open_image(path) as image:
        # Pillow would decode a whole PNG to look for EXIF data after its pixels.
        exif = Image.Exif() if image.format == "PNG" and "exif" not in image.info else _read_exif(image)
        return ImageInfo(
            size=_upright_size(image.size, exif.get(ExifTags.Base.Orientation)),
            from_camera=ExifTags.Base.Model in exif or ExifTags.Base.ExposureTime in exif.get_ifd(ExifTags.IFD.Exif),
            pages=getattr(image, "n_frames", 1) if image.format == "HEIF" else 1,
        )


def read_signature(path: Path) -> bytes:
    """Return the first bytes of a file, which identify its format."""
    with path.open("rb") as file:
        return file.read(32)


def is_image_file(path: Path) -> bool:
    """Return whether this module should read the file, rather than FFmpeg as a video.

    That is so for still images. It is also so for HEIF, AVIF and WebP files under any name, even animated ones, because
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
    except Exception as error:  # Each decoder raises its own exception classes for a bad file.
        if isinstance(error, MamError):
            raise
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}). Replace or remove it.") from error


def _upright_size(size: tuple[int, int], orientation: int | None) -> tuple[int, int]:
    width, height = size
    return (height, width) if orientation in _SIDEWAYS_ORIENTATIONS else (width, height)


def _upright_srgb(image: Image.Image, path: Path) -> np.ndarray:
    image.load()  # Loading turns a TIFF or HEIF image upright and removes its orientation tag, so it must come first.
    transpose = _UNDO_ORIENTATION.get(_read_exif(image).get(ExifTags.Base.Orientation, 1))
    pixels = to_srgb(image)
    primaries, transfer = _read_colour_tags(image, path)
    if transfer in HDR_TRANSFERS:
        from .display import tone_map

        pixels = tone_map(pixels, primaries, transfer)
    elif primaries in WIDE_PRIMARIES:
        pixels = wide_gamut_to_srgb(pixels, primaries)
    return pixels if transpose is None else np.array(Image.fromarray(pixels).transpose(transpose))


def _read_exif(image: Image.Image) -> Image.Exif:
    try:
        return image.getexif()
    except (SyntaxError, ValueError, OSError):  # Viewers still show an image whose tags are broken.
        return Image.Exif()


def _read_colour_tags(image: Image.Image, path: Path) -> tuple[int, int]:
    """Return the primaries and transfer function that a HEIF or AVIF file has in place of an ICC profile, or zeros."""
    if image.format not in ("HEIF", "AVIF") or image.info.get("icc_profile"):
        return 0, 0
    if nclx := image.info.get("nclx_profile"):
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    with path.open("rb") as file:  # Pillow does not expose these tags for AVIF.
        match = re.search(rb"colrnclx\0(.)\0(.)", file.read(2**16), re.DOTALL)
    return (ord(match[1]), ord(match[2])) if match else (0, 0)


def _read_with_ffmpeg(path: Path) -> np.ndarray:
    """Read a DPX file's values as they are, or an OpenEXR file's linear light, which is premultiplied by alpha."""
    from .containers import ffmpeg_errors, open_container, video_stream
    from .display import displayed_rgb

    with open_container(str(path)) as container, ffmpeg_errors(str(path), "is truncated or damaged"):
        stream = video_stream(container, str(path))
        stream.codec_context.options = {**stream.codec_context.options, "err_detect": "explode"}
        frame = next(container.decode(stream), None)
        if frame is None:
            raise InputError(f"{path} is truncated or damaged. Replace or remove it.")
        float_format = re.match(r"(?:gbra?p|gray)f(16|32)", frame.format.name)
        if stream.codec_context.name != "exr" or not float_format:
            return displayed_rgb(frame)
    dtype = "<f2" if float_format[1] == "16" else "<f4"
    planes = [
        linear_to_srgb(np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)[:, : plane.width])
        for plane in frame.planes[:3]
    ]
    green, blue, red = planes if len(planes) == 3 else planes * 3
    return np.dstack([red, green, blue])
