"""Opening a picture file with Pillow, within the limit on size, and turning Pillow's errors into ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from ...errors import InputError, MamError, first_line, is_out_of_memory, require
from ..limits import MAX_SIDE, check_size
from ..reading.truncation import stated_size

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")

# Pillow picks a format by a file's content, and would hand some others to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "AVIF", "GIF", "JPEG2000", "PSD", "QOI", "SGI", "PCX", "TGA")


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def is_heif(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and head[8:12] in HEIF_BRANDS and b"avif" not in head


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Only the header is read so far."""
    formats: tuple[str, ...] = _FORMATS
    head = head_of(path)
    if head[8:12] == b"WEBP":  # Pillow allocates a WebP's pixels on opening, so its size is checked first.
        check_size(str(path), *_webp_size(head))
    if is_heif(head):
        require("pi_heif").register_heif_opener()
        formats = ("HEIF",)
        with path.open("rb") as file:
            if stated_size(file) > path.stat().st_size:  # libheif would leave the missing tiles blank.
                raise InputError(f"{path} is truncated. Copy or download it again.")
    with path.open("rb") as file, decoding(path), Image.open(file, formats=formats) as image:
        check_size(str(path), *image.size)
        yield image


def _webp_size(head: bytes) -> tuple[int, int]:
    def bits(start: int, count: int) -> int:
        return int.from_bytes(head, "little") >> start & (1 << count) - 1

    if head[12:16] == b"VP8X":
        return bits(192, 24) + 1, bits(216, 24) + 1
    return (bits(168, 14) + 1, bits(182, 14) + 1) if head[12:16] == b"VP8L" else (bits(208, 14), bits(224, 14))


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is past the limit of {MAX_SIDE} pixels a side. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is not a readable image. Replace or remove it.") from error
    except Exception as error:  # Each of Pillow's decoders has its own classes for a bad file.
        if isinstance(error, MamError) or is_out_of_memory(error):
            raise
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}). Replace or remove it.") from error


def animation_format(path: Path) -> str | None:
    """PNG, GIF, WEBP or AVIF if the file is an animation in that format. None also if it cannot be read."""
    try:
        head = head_of(path)
        if not (head.startswith((b"\x89PNG", b"GIF8")) or head[8:16] == b"WEBPVP8X" or b"avis" in head):
            return None
        with open_picture(path) as image:
            return image.format if getattr(image, "is_animated", False) else None
    except (OSError, InputError):
        return None
