"""Converting an image of any bit depth and colour space to 8-bit sRGB, and tone mapping HDR images and video frames."""

import functools
import io
from collections.abc import Callable

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

# These transfer functions and primaries need conversion. The numbers are ITU-T H.273's, as in FFmpeg, HEIF and PNG.
_PQ, _HLG = 16, 18
_BT2020, _DCI_P3, _DISPLAY_P3 = 9, 11, 12
HDR_TRANSFERS = (_PQ, _HLG)
WIDE_PRIMARIES = (_BT2020, _DCI_P3, _DISPLAY_P3)

# These matrices convert linear light to sRGB's primaries.
_FROM_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982))
_FROM_BT2020 = ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188))
_WHITE_IS_ZERO = 0  # A value of TIFF's PhotometricInterpretation tag.
_BRIGHTEST_HIGHLIGHT = 16  # A floating-point image with larger values holds measurements, and not colours.

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408 puts SDR's white at this brightness in HDR.
_HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 1000, 1.2  # HLG is decoded for the reference display of ITU-R BT.2100.
_BT2020_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]])
# Tone mapping leaves light up to this fraction of the reference white unchanged, and compresses anything brighter.
_KNEE = 0.6
_MAX_LIGHT = 64  # In multiples of the reference white. PQ ends below this.
_PIXELS_PER_STRIP = 2**15  # Tone mapping works on strips of about this size, which stay in the CPU's cache.

Encoding = Callable[[np.ndarray], np.ndarray]  # Converts linear light from 0 to 1 to uint8.


def to_srgb(image: Image.Image, profile: bytes | None) -> np.ndarray:
    """Apply an ICC `profile`, and return uint8 RGB of shape (height, width, 3), or RGBA if the image has alpha."""
    if image.mode.startswith(("I", "F")):
        image = _deep_grey_to_uint8(image)
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != mode:
        image = image.convert(mode)
    transform = icc_transform(profile, mode) if isinstance(profile, bytes) else None
    if transform:
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.dstack([np.asarray(image), np.asarray(alpha)]) if alpha else np.array(image)


def to_uint8(samples: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Scale samples of any type to the range 0 to 255.

    Unsigned samples span their type, or `bits` if given, and floats span 0 to 1. Anything else is taken to be a
    measurement, and spans its minimum to its maximum, unless it already lies within 0 to 255.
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


def linear_to_bt1886(light: np.ndarray) -> np.ndarray:
    """Apply the gamma of SDR video to light from 0 to 1, and return uint8."""
    encoded: np.ndarray = 255 * light ** (1 / 2.4)
    return encoded.round().astype(np.uint8)


def tone_map(pixels: np.ndarray, primaries: int, transfer: int, encode: Encoding) -> np.ndarray:
    """Convert uint8 or uint16 RGB in PQ or HLG to uint8 SDR with BT.709's primaries. Only highlights get darker."""
    to_light = _light_table(transfer, np.iinfo(pixels.dtype).max)
    to_sdr = _tone_curve_table(encode)
    matrix = _matrix_to_srgb(primaries) / _MAX_LIGHT
    result = np.empty(pixels.shape, np.uint8)
    rows = max(_PIXELS_PER_STRIP // pixels.shape[1], 1)
    for top in range(0, len(pixels), rows):
        light = to_light.take(pixels[top : top + rows], mode="wrap")  # This mode skips the slow bounds check.
        if transfer == _HLG:  # HLG stores the scene's light, to which a display applies a gamma on luminance.
            luminance = cv2.transform(light, _BT2020_LUMINANCE * _REFERENCE_WHITE_NITS / _HLG_PEAK_NITS)
            light = cv2.multiply(light, cv2.merge([luminance ** np.float32(_HLG_SYSTEM_GAMMA - 1)] * 3))
        roots = np.sqrt(cv2.transform(light, matrix).clip(0, 1))
        to_sdr.take((roots * 65535).astype(np.uint16), out=result[top : top + rows], mode="wrap")
    return result


@functools.cache
def _light_table(transfer: int, max_code: int) -> np.ndarray:
    """Return the linear light of each code value, in multiples of the reference white. The formulas are BT.2100's."""
    signal = np.linspace(0, 1, max_code + 1)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = _HLG_PEAK_NITS * np.where(signal <= 0.5, signal**2 / 3, bright)
    return np.asarray(nits / _REFERENCE_WHITE_NITS, np.float32)


@functools.cache
def _tone_curve_table(encode: Encoding) -> np.ndarray:
    """Return the SDR value for each 16-bit square root of light / _MAX_LIGHT. The root keeps shadows precise."""
    light = np.linspace(0, 1, 65536) ** 2 * _MAX_LIGHT
    excess = np.maximum(light - _KNEE, 0)
    return encode(np.minimum(light, _KNEE) + excess / (1 + excess / (1 - _KNEE)))


def _matrix_to_srgb(primaries: int) -> np.ndarray:
    if primaries not in WIDE_PRIMARIES:
        return np.eye(3)
    return np.array(_FROM_BT2020 if primaries == _BT2020 else _FROM_P3)


def wide_gamut_to_srgb(pixels: np.ndarray, primaries: int) -> np.ndarray:
    """Convert uint8 RGB that has P3 or BT.2020 primaries and sRGB's transfer function."""
    # For speed, lookup tables convert to 16-bit linear light and back.
    levels = np.linspace(0, 1, 256)
    light = np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    to_linear = (light * 65535).round().astype(np.uint16)
    from_linear = linear_to_srgb(np.linspace(0, 1, 65536))
    converted: np.ndarray = cv2.transform(cv2.LUT(pixels, to_linear), _matrix_to_srgb(primaries))
    return from_linear[converted]


def _deep_grey_to_uint8(image: Image.Image) -> Image.Image:
    """Scale a greyscale image of more than 8 bits. Pillow's conversion would clip it at 255."""
    tags = getattr(image, "tag_v2", {})
    bits = 16 if image.format in ("PPM", "PNG") and image.mode != "F" else None
    if image.mode.startswith("I;16"):
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    samples = np.asarray(image)
    grey = to_uint8(samples, bits)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey = np.dstack([grey, np.uint8(255) * (samples != image.info["transparency"])])
    return Image.fromarray(grey)


@functools.lru_cache(16)
def icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB, or None if the profile is equivalent to sRGB.

    Also return None if the profile is broken or does not fit the Pillow `mode`, because viewers ignore such a profile.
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
