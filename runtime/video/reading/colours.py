"""Converting an image from its own bit depth and colour space to 8-bit sRGB."""

import functools
import io

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

# The colour spaces that need conversion, by the numbers of ITU-T H.273, which both FFmpeg and HEIF use.
_PQ, _HLG = 16, 18
_BT2020, _DCI_P3, _DISPLAY_P3 = 9, 11, 12
HDR_TRANSFERS = (_PQ, _HLG)
WIDE_PRIMARIES = (_BT2020, _DCI_P3, _DISPLAY_P3)

# These matrices convert linear light to sRGB's primaries.
_FROM_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982))
_FROM_BT2020 = ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188))
_WHITE_IS_ZERO = 0  # A value of TIFF's PhotometricInterpretation tag.
_BRIGHTEST_HIGHLIGHT = 16  # A floating-point image with larger values holds measurements, and not colours.


def to_srgb(image: Image.Image) -> np.ndarray:
    """Apply an image's ICC profile, and return uint8 RGB of shape (H, W, 3) with transparent pixels black."""
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith(("I", "F")):
        image = _deep_grey_to_uint8(image)
    elif image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA")
        image = image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != mode:
        image = image.convert(mode)
    transform = _icc_transform(profile, mode) if isinstance(profile, bytes) else None
    if transform:
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size), alpha)
    return np.array(image)


def to_uint8(samples: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Scale samples of any type to the range 0 to 255.

    Unsigned samples span their type, or `bits` if given, and floats span 0 to 1. Anything else is taken to be a
    measurement, and spans its own minimum to maximum unless it already fits.
    """
    if samples.dtype == np.uint8:
        return samples
    values = np.nan_to_num(samples.astype(np.float32), posinf=1, neginf=0)
    low, high = float(values.min()), float(values.max())
    if samples.dtype.kind == "u" or bits:
        low, high = 0, 2 ** (bits or 8 * samples.itemsize) - 1
    elif samples.dtype.kind == "f" and np.median(np.abs(values)) <= 1 and high < _BRIGHTEST_HIGHLIGHT:
        low, high = 0, 1
    elif low >= 0 and high <= 255:
        low, high = 0, 255
    elif samples.dtype.kind == "i" and low == high:  # A constant channel is an opaque alpha, and must become 255.
        low = 0
    values -= low
    values *= 255 / (high - low or 1)
    return values.clip(0, 255, out=values).round(out=values).astype(np.uint8)


def linear_to_srgb(light: np.ndarray) -> np.ndarray:
    """Apply sRGB's transfer function, and return uint8. Values above 1 become white."""
    light = np.nan_to_num(light.astype(np.float32)).clip(0, 1)
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)


def wide_gamut_to_srgb(pixels: np.ndarray, primaries: int) -> np.ndarray:
    """Convert uint8 RGB that has P3 or BT.2020 primaries and sRGB's transfer function."""
    # For speed, lookup tables convert to 16-bit linear light and back.
    levels = np.linspace(0, 1, 256)
    light = np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    to_linear = (light * 65535).round().astype(np.uint16)
    from_linear = linear_to_srgb(np.linspace(0, 1, 65536))
    matrix = np.array(_FROM_BT2020 if primaries == _BT2020 else _FROM_P3)
    converted: np.ndarray = cv2.transform(cv2.LUT(pixels, to_linear), matrix)
    return from_linear[converted]


def _deep_grey_to_uint8(image: Image.Image) -> Image.Image:
    """Scale a greyscale image of more than 8 bits. Pillow's own conversion would clip it at 255."""
    tags = getattr(image, "tag_v2", {})
    bits = 16 if image.format in ("PPM", "PNG") and image.mode != "F" else None
    if image.mode.startswith("I;16"):
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    samples = np.asarray(image)
    grey = to_uint8(samples, bits)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 0
    return Image.fromarray(grey)


@functools.lru_cache(16)
def _icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB, or None if the profile is equivalent to sRGB.

    A profile that is broken or is for other channels also gives None, because viewers ignore it.
    """
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # The cache is not thread-safe, and threads share the transform.
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    test_chart = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(mode)
    change = np.abs(np.asarray(transform.apply(test_chart), int) - np.asarray(test_chart.convert("RGB")))
    return transform if change.max() > 1 else None
