"""Labelled data sets on disk: the authors' layout, DAVIS's own, and flat image sets."""

import re
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from runtime.errors import InputError
from runtime.images import decode, list_images, visible

_IMAGES = re.compile(r"(^|[-_ ])(imgs?|images?|frames?)$", re.IGNORECASE)
_MASKS = re.compile(r"(^|[-_ ])(gt|gt_object_level|masks?|labels?|annotations?)$", re.IGNORECASE)


@dataclass(frozen=True)
class Video:
    """Frames in order, each with its label file or None. An image of a flat set is a `still` of one frame."""

    name: str
    frames: tuple[Path, ...]
    labels: tuple[Path | None, ...]
    still: bool = False

    @property
    def labelled(self) -> list[int]:
        return [index for index, label in enumerate(self.labels) if label]


def find_videos(root: Path, split: str) -> list[Video]:
    """The data set under `root`. `split` picks the list of a set in DAVIS's layout; other layouts have none."""
    if not root.is_dir():
        raise InputError(f"There is no folder at {root}. Check the path.")
    if (root / "JPEGImages").is_dir():
        videos = _davis(root, split)
    elif pair := _pair(root):
        whole = _video(root.resolve().name, *pair)
        videos = [whole] if pair[1].name == "GT_object_level" else _stills(whole, pair[1])
    else:
        folders = [folder for folder in visible(root) if folder.is_dir()]
        pairs = {folder: _pair(folder) for folder in folders}
        videos = [_video(folder.name, *pair) for folder, pair in pairs.items() if pair]
        unlabelled = [folder for folder, pair in pairs.items() if not pair and _named(folder, _IMAGES)]
        if unlabelled:
            raise InputError(f"{unlabelled[0]} has frames but no GT_object_level folder. Add its labels or move it.")
    if not videos:
        raise InputError(
            f"{root} holds no data set. Expected <video>/Imgs beside <video>/GT_object_level, "
            "DAVIS's JPEGImages beside Annotations, or images beside masks."
        )
    return videos


def holds_data_set(root: Path) -> bool:
    if not root.is_dir():
        return False
    return (root / "JPEGImages").is_dir() or any(path.is_dir() and _pair(path) for path in (root, *visible(root)))


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in visible(folder) if pattern.search(path.name) and path.is_dir()]


def _pair(folder: Path) -> tuple[Path, Path] | None:
    images, masks = _named(folder, _IMAGES), _named(folder, _MASKS)
    masks = [path for path in masks if path.name == "GT_object_level"] or masks
    if len(images) > 1 or (images and len(masks) > 1):
        raise InputError(f"{folder} has several image or mask folders. Keep one of each in it.")
    return (images[0], masks[0]) if images and masks else None


def _video(name: str, frames_folder: Path, labels_folder: Path) -> Video:
    frames, labels = _by_stem(frames_folder), _by_stem(labels_folder)
    if orphan := next((path for stem, path in labels.items() if stem not in frames), None):
        raise InputError(f"The label {orphan} has no frame of its name in {frames_folder}. Add it or remove the label.")
    return Video(name, tuple(frames.values()), tuple(labels.get(stem) for stem in frames))


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in list_images(folder) if folder.is_dir() else []:
        if (twin := found.setdefault(path.stem, path)) != path:
            raise InputError(f"{twin} and {path.name} share a name. Remove one.")
    if not found:
        raise InputError(f"There are no images in {folder}. Add them, or leave this video out.")
    return found


def _stills(whole: Video, labels_folder: Path) -> list[Video]:
    pairs = list(zip(whole.frames, whole.labels, strict=True))
    if missing := [frame for frame, label in pairs if not label]:
        raise InputError(
            f"{len(missing)} of the images have no mask in {labels_folder} (first {missing[0].name}). "
            "Add the masks or remove the images."
        )
    return [Video(frame.stem, (frame,), (label,), still=True) for frame, label in pairs]


def _davis(root: Path, split: str) -> list[Video]:
    lists = [root / "ImageSets" / edition / f"{split}.txt" for edition in ("480p", "2016", "2017")]
    listing = next((path for path in lists if path.is_file()), None)
    if listing is None:
        raise InputError(f"{root} has DAVIS's layout but no list {lists[0]}. Add it, or choose another split.")
    # A line is "/JPEGImages/480p/<video>/<frame>.jpg /Annotations/..." or, since 2017, a video's name.
    names = dict.fromkeys(
        found[1] if (found := re.search(r"480p[/\\]([^/\\]+)", line)) else line for line in _lines_of(listing)
    )
    if not names:
        raise InputError(f"{listing} is empty. List the videos in it.")
    frames, labels = root / "JPEGImages/480p", root / "Annotations/480p"
    present = {folder.name for folder in visible(frames)} if frames.is_dir() else set()
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{listing} lists {missing[0]!r:.80}, which is not in {frames}. "
            "Add that video, or give one video's name on each line."
        )
    return [_video(name, frames / name, labels / name) for name in names]


def _lines_of(listing: Path) -> list[str]:
    """Those that are not blank, stripped."""
    text = listing.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise InputError(f"{listing} is not UTF-8 text: it may be UTF-16 or a Windows code page. Save it as UTF-8.")
    return [line.strip() for line in text.splitlines() if line.strip()]


def read_mask(path: Path) -> np.ndarray:
    """A label as uint8 (H, W), with 255 for the object, however it was saved."""
    image = decode(path, cv2.IMREAD_UNCHANGED)
    if image.dtype != np.uint8 and not (np.isfinite(image) & (image >= 0)).all():
        raise InputError(f"The label {path} has values that are negative or not finite. Save it as white on black.")
    mask = _to_bytes(image if image.ndim == 2 else image[..., :3])
    if mask.ndim == 3:
        blue, green, red = cv2.split(mask)
        brightest, darkest = cv2.max(cv2.max(blue, green), red), cv2.min(cv2.min(blue, green), red)
        coloured = (brightest - darkest).max() > 64  # One colour for each object, on black.
        mask = cv2.threshold(brightest, 32, 255, cv2.THRESH_BINARY)[1] if coloured else brightest
        if image.shape[2] == 4:
            mask = _with_alpha(mask, brightest, _to_bytes(image[..., 3]), path)
    # Without a bright pixel, the values number the objects.
    return np.ascontiguousarray(mask) if mask.max() > 128 else cv2.threshold(mask, 0, 255, cv2.THRESH_BINARY)[1]


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Values that are wider than a byte may run up to 1, 255 or 65535, or number the objects."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    peak = float(values.max())
    scale = 255 if peak <= 1 or 255 < peak <= 128 * 257 else 1 if peak <= 255 else 1 / 257
    return (values * float(scale)).round().clip(0, 255).astype(np.uint8)


def _with_alpha(drawn: np.ndarray, brightness: np.ndarray, alpha: np.ndarray, path: Path) -> np.ndarray:
    """The mask of a label with an alpha channel: either that channel, or the mask that its colours have `drawn`.

    A label that is drawn on black may have some transparency too, from an eraser, a soft edge or a margin.
    """
    peak = int(alpha.max())
    clear, solid = alpha <= peak // 16, alpha > peak // 2
    if not peak or not clear.any():
        return drawn
    tones = np.bincount(brightness[solid], minlength=256) / solid.sum()
    if np.sort(tones)[-8:].sum() < 0.8:  # Not a few flat tones, but a photo that was cut out.
        return alpha
    black = tones[0]
    is_on_black = black > 0.5 and drawn[solid].any()
    if is_on_black or clear.mean() < 0.01:
        return np.where(clear, 0, drawn)
    if black > 0.1 and drawn[solid].any():
        raise InputError(
            f"The label {path} has both a transparent part and a black part, and either may be its background. "
            "Save it as white on black, without transparency."
        )
    return alpha
