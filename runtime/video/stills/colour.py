"""From a picture's own samples and colour space to 8-bit sRGB, with transparent pixels black."""

import functools
import io

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms

from ..colour_spaces import BT2020

# Linear light, to sRGB's primaries.
_FROM_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982))
_FROM_BT2020 = ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188))
_WHITE_IS_ZERO = 0  # A TIFF's photometric interpretation.


def to_srgb(image: Image.Image) -> np.ndarray:
    """uint8 (H, W, 3)."""
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith(("I", "F")):
        image = _deep_grey_to_bytes(image)
    elif image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA")
        image = image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != mode:
        image = image.convert(mode)
    if isinstance(profile, bytes) and (transform := _transform(profile, mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size), alpha)
    return np.array(image)


def to_bytes(samples: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Unsigned samples span their type, and floats 0 to 1. Others are measurements, and span their range."""
    if samples.dtype == np.uint8:
        return samples
    values = np.nan_to_num(samples.astype(np.float32), posinf=1, neginf=0)
    low, high = float(values.min()), float(values.max())
    if samples.dtype.kind == "u" or bits:
        low, high = 0, 2 ** (bits or 8 * samples.itemsize) - 1
    elif samples.dtype.kind == "f" and np.median(np.abs(values)) <= 1 and high < 16:  # Highlights may pass 1.
        low, high = 0, 1
    elif low >= 0 and high <= 255:
        low, high = 0, 255
    elif samples.dtype.kind == "i" and low == high:  # An opaque alpha.
        low = 0
    values -= low
    values *= 255 / (high - low or 1)
    return values.clip(0, 255, out=values).round(out=values).astype(np.uint8)


def from_linear(light: np.ndarray) -> np.ndarray:
    """sRGB's curve. What is brighter than 1 is white."""
    light = np.nan_to_num(light.astype(np.float32)).clip(0, 1)
    return (
        (255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
    )


def from_wide_gamut(pixels: np.ndarray, primaries: int) -> np.ndarray:
    """uint8 RGB with sRGB's curve, in P3 or BT.2020. Tables take it through 16 bits of linear light."""
    levels = np.linspace(0, 1, 256)
    light = np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    matrix = np.array(_FROM_BT2020 if primaries == BT2020 else _FROM_P3)
    mixed: np.ndarray = cv2.transform(cv2.LUT(pixels, (light * 65535).round().astype(np.uint16)), matrix)
    return from_linear(np.linspace(0, 1, 65536))[mixed]


def _deep_grey_to_bytes(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    tags = getattr(image, "tag_v2", {})
    bits = 16 if image.format in ("PPM", "PNG") and image.mode != "F" else None
    if image.mode.startswith("I;16"):
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    samples = np.asarray(image)
    grey = to_bytes(samples, bits)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 0
    return Image.fromarray(grey)


@functools.lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB under any name. Also where it is broken or for other channels, as in viewers."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    chart = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(mode)
    change = np.abs(np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB")))
    return transform if change.max() > 1 else None
