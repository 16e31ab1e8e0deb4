"""Finds labelled data sets on disk: the paper's layout, DAVIS, YouTube-VOS, and parallel trees of frames and masks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2

from runtime.errors import InputError
from runtime.images import decode, list_images, visible

from .labels import flat_tone_fraction

_IMAGES = re.compile(r"(^|[-_ ])(imgs?|(jpeg)?images?|frames?)$", re.IGNORECASE)
_MASKS = re.compile(r"(^|[-_ ])(gt|gt_object_level|masks?|labels?|annotations?(_unsupervised)?)$", re.IGNORECASE)
_SPLITS = re.compile(r"train|val|valid|validation|test", re.IGNORECASE)
_VALIDATION_NAMES = ("val", "valid", "validation")
_RESOLUTIONS = ("480p", "Full-Resolution", "1080p")


@dataclass(frozen=True)
class Video:
    """Frames in order, each with its label file or None. An image of an image data set is a one-frame `still`."""

    name: str
    frames: tuple[Path, ...]
    labels: tuple[Path | None, ...]
    still: bool = False

    @property
    def labelled(self) -> list[int]:
        return [index for index, label in enumerate(self.labels) if label]


def find_videos(root: Path, split: str, need_labels: bool = True) -> list[Video]:
    """List the videos or still images of a data set, whose layout is recognised from its folders.

    Args:
        root: The data set's top folder.
        split: The split to use, such as "train" or "val". A data set without splits is returned whole.
        need_labels: If False, a data set in DAVIS's layout may lack its annotations.
    """
    if not root.is_dir():
        raise InputError(f"There is no folder at {root}. Check the path.")
    root = _split_folder(root, split) if _is_split_in_folders(root) else root
    if (root / "JPEGImages").is_dir() and not (root / "GT_object_level").is_dir():
        videos = _davis(root, split, need_labels)
    elif pair := _images_and_masks(root) or _images_and_masks_by_content(root):
        videos = _parallel_trees(root, *pair, split)
    else:
        pairs = {folder: _images_and_masks(folder) for folder in _folders(root)}
        videos = [_video(folder.name, *pair) for folder, pair in pairs.items() if pair]
        unlabelled = [folder for folder, pair in pairs.items() if not pair and _named(folder, _IMAGES)]
        if unlabelled:
            raise InputError(f"{unlabelled[0]} has frames but no GT_object_level folder. Add its labels or move it.")
    if not videos:
        raise InputError(
            f"{root} holds no data set. Expected <video>/Imgs beside <video>/GT_object_level, "
            "JPEGImages beside Annotations, or a tree of images beside one of masks."
        )
    return videos


def require_split(root: Path, split: str) -> None:
    """Refuse a data set without splits, which `find_videos` would return whole, unless its folder is named `split`."""
    if _has_split_lists(root) or _is_split_in_folders(root) or _is_named_after(root.resolve(), split):
        return
    pair = _images_and_masks(root) or _images_and_masks_by_content(root)
    if not (pair and _is_split_in_folders(pair[0])):
        raise InputError(f"{root} has no split {split}, nor any other. Leave --split out to score all of it.")


def is_data_set(root: Path) -> bool:
    """Whether the folder names under `root` belong to a labelled data set, rather than to unlabelled footage."""
    if not root.is_dir():
        return False
    if _has_split_lists(root) or any(map(_images_and_masks, [root, *_folders(root)])):
        return True
    return _is_split_in_folders(root) and any(map(is_data_set, _folders(root)))


def _has_split_lists(root: Path) -> bool:
    return (root / "JPEGImages").is_dir() and (root / "ImageSets").is_dir()


def is_set_of_videos(root: Path) -> bool:
    """Whether each labelled video is a folder directly in `root`, so that other footage may lie beside the videos."""
    return not (_images_and_masks(root) or _has_split_lists(root) or _is_split_in_folders(root))


def _folders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in _folders(folder) if pattern.search(path.name)]


def _is_split_in_folders(root: Path) -> bool:
    """Whether the folders in `root` are splits, like `train` and `valid`, and not videos.

    One folder's name proves little, because DAVIS has a video named `train`.
    """
    folders = _folders(root)
    splits = [folder for folder in folders if _SPLITS.fullmatch(folder.name)]
    if len(splits) > 1 and any(folder.name.lower() in _VALIDATION_NAMES for folder in splits):
        return True
    if not splits or any((folder / "GT_object_level").is_dir() for folder in folders):
        return False
    others = (folder for folder in folders if folder not in splits)
    return all((folder / "JPEGImages").is_dir() for folder in splits) or not any(map(_has_images, others))


def _is_named_after(folder: Path, split: str) -> bool:
    return folder.name.lower() in (_VALIDATION_NAMES if split == "val" else (split.lower(),))


def _split_folder(root: Path, split: str) -> Path:
    folders = _folders(root)
    for folder in folders:
        if _is_named_after(folder, split):
            return folder
    present = ", ".join(folder.name for folder in folders)
    raise InputError(
        f"{root} has no folder for the split {split}, only {present}. "
        "Add that split, or choose another by its path or with mam-eval's --split."
    )


def _images_and_masks(folder: Path) -> tuple[Path, Path] | None:
    """Return the subfolder of images and the subfolder of masks, recognised by their names."""
    images, masks = _named(folder, _IMAGES), _named(folder, _MASKS)
    usual = "Imgs" if (folder / "GT_object_level").is_dir() else "JPEGImages"
    images = [path for path in images if path.name == usual] or images
    masks = [path for path in masks if path.name in ("GT_object_level", "Annotations")] or masks
    if len(images) > 1 or (images and len(masks) > 1):
        raise InputError(f"{folder} has several image or mask folders. Keep one of each in it.")
    return (images[0], masks[0]) if images and masks else None


def _images_and_masks_by_content(root: Path) -> tuple[Path, Path] | None:
    """Return the two subfolders as (images, masks), whatever their names. Masks have only a few distinct values."""
    trees = list(islice(filter(_has_images, _folders(root)), 3))
    if len(trees) != 2 or any(_images_and_masks(tree) for tree in trees):
        return None
    is_mask = [_looks_like_mask(list_images(next(_image_folders(tree)))[0]) for tree in trees]
    if is_mask == [False, True]:
        return trees[0], trees[1]
    return (trees[1], trees[0]) if is_mask == [True, False] else None


def _looks_like_mask(image: Path) -> bool:
    return flat_tone_fraction(decode(image, cv2.IMREAD_GRAYSCALE)) > 0.9


def _has_images(tree: Path) -> bool:
    return any(_image_folders(tree))


def _image_folders(tree: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the folders that contain images. Symbolic links back to one of the `ancestors` are not followed."""
    if list_images(tree):
        yield tree
    for folder in _folders(tree):
        if folder.resolve() not in ancestors:
            yield from _image_folders(folder, (*ancestors, tree.resolve()))


def _parallel_trees(root: Path, frames: Path, labels: Path, split: str) -> list[Video]:
    """List two trees of one shape. Images directly in `frames` are stills, and each subfolder of images is a video."""
    if _is_split_in_folders(frames) and not list_images(frames):
        frames, labels = _split_folder(frames, split), _split_folder(labels, split)
    if list_images(frames) or not _folders(frames):
        whole = _video(root.resolve().name, frames, labels)
        return [whole] if labels.name == "GT_object_level" else _stills(whole, labels)
    if not labels.is_dir():
        raise InputError(f"{root} has frames but no {labels.name} folder. Add its labels.")
    names = [folder.relative_to(frames) for folder in _image_folders(frames)]
    for folder in _image_folders(labels):
        if folder.relative_to(labels) not in names:
            raise InputError(f"The labels in {folder} have no frames under {frames}. Add them or remove the labels.")
    return [_video(name.as_posix(), frames / name, labels / name) for name in names]


def _video(name: str, frames_folder: Path, labels_folder: Path) -> Video:
    frames, labels = _by_stem(frames_folder), _by_stem(labels_folder)
    if orphan := next((path for stem, path in labels.items() if stem not in frames), None):
        raise InputError(f"The label {orphan} has no frame of its name in {frames_folder}. Add it or remove the label.")
    return Video(name, tuple(frames.values()), tuple(labels.get(stem) for stem in frames))


def unlabelled_video(folder: Path) -> Video:
    frames = tuple(list_images(folder))
    return Video(str(folder), frames, (None,) * len(frames))


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in list_images(folder) if folder.is_dir() else []:
        if path.stem in found:
            raise InputError(f"{found[path.stem]} and {path.name} share a name. Remove one.")
        found[path.stem] = path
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


def _davis(root: Path, split: str, need_labels: bool) -> list[Video]:
    """List a data set in DAVIS's layout. Its folders for resolutions and its lists of splits may both be absent."""
    pair = _images_and_masks(root) or (root / "JPEGImages", root / "Annotations")
    resolution = next((name for name in _RESOLUTIONS if (pair[0] / name).is_dir()), "")
    frames, labels = (tree / resolution for tree in pair)
    editions = (resolution, "2016", "2017", *_RESOLUTIONS, "")
    lists = [root / "ImageSets" / edition / f"{split}.txt" for edition in editions]
    listing = next((path for path in lists if path.is_file()), None)
    if listing is None:
        if resolution or (root / "ImageSets").is_dir():
            raise InputError(f"{root} has DAVIS's layout but no list {lists[0]}. Add it, or choose another split.")
        return _parallel_trees(root, frames, labels, split)
    names = _listed_videos(listing)
    present = {folder.name for folder in _folders(frames)}
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{listing} lists {missing[0]!r:.80}, which is not in {frames}. "
            "Add that video, or give one video's name on each line."
        )
    if not need_labels and not labels.is_dir():
        return [unlabelled_video(frames / name) for name in names]
    return [_video(name, frames / name, labels / name) for name in names]


def _listed_videos(listing: Path) -> list[str]:
    """Return the names of the videos in a split's list.

    Each line is "/JPEGImages/480p/<video>/<frame>.jpg /Annotations/..." or, since DAVIS-2017, a video's name.
    """
    text = listing.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise InputError(f"{listing} is not UTF-8 text: it may be UTF-16 or a Windows code page. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{listing} is empty. List the videos in it.")
    names = [re.sub(r".*?\d+p[/\\]([^/\\]+).*", r"\1", line.strip()) for line in text.splitlines() if line.strip()]
    return list(dict.fromkeys(names))
