"""Data set layouts and label formats, as they are published."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.cli import eval_main
from mamnet.datasets import find_videos, is_data_set, require_split
from mamnet.footage import find_sources, sample_clips
from mamnet.labels import read_label, read_mask
from runtime import InputError

from .helpers import ball, fails, invoke, write_image
from .videos import balls, write_video


def write_trees(root, frames, masks, videos=("a", "b")):
    for video in videos:
        for t in range(3):
            for tree, image in zip((frames, masks), ball(t), strict=True):
                write_image(root / tree / video / f"{t}.png", image)


def found(root, split="val"):
    return [(video.name, len(video.labelled), video.still) for video in find_videos(root, split)]


@pytest.mark.parametrize(
    ("frames", "masks"),
    [
        ("JPEGImages", "Annotations"),
        ("valid/JPEGImages", "valid/Annotations"),
        ("frames", "masks"),
        ("images/val", "labels/val"),
        ("rgb", "alpha"),
        ("input", "truth"),
    ],
)
def test_parallel_trees_are_videos(tmp_path, frames, masks):
    write_trees(tmp_path, frames, masks, ["a", "day 2/b"])
    assert found(tmp_path) == [("a", 3, False), ("day 2/b", 3, False)]
    video = find_videos(tmp_path, "val")[1]
    assert (video.frames[0], video.labels[0]) == tuple(tmp_path / tree / "day 2/b/0.png" for tree in (frames, masks))


@pytest.mark.parametrize(
    ("resolution", "listing", "line"),
    [
        ("Full-Resolution", "2017/val.txt", "b"),
        ("1080p", "1080p/val.txt", "/JPEGImages/1080p/b/0.jpg /Annotations/1080p/b/0.png"),
        ("", "val.txt", "b"),
    ],
)
def test_davis_at_any_resolution_follows_its_list(tmp_path, resolution, listing, line):
    write_trees(tmp_path, f"JPEGImages/{resolution}", f"Annotations/{resolution}")
    path = tmp_path / "ImageSets" / listing
    path.parent.mkdir(parents=True)
    path.write_text(line)
    assert found(tmp_path) == [("b", 3, False)]


def test_folders_that_are_splits_are_never_mixed(tmp_path):
    write_trees(tmp_path / "train", "JPEGImages", "Annotations", ["seen"])
    write_trees(tmp_path / "valid", "JPEGImages", "Annotations", ["unseen"])
    assert (found(tmp_path, "train"), found(tmp_path)) == ([("seen", 3, False)], [("unseen", 3, False)])
    with pytest.raises(InputError, match="no folder for the split test, only train, valid"):
        found(tmp_path, "test")


@pytest.mark.parametrize(
    ("frames", "masks"),
    [("{}/JPEGImages", "{}/Annotations"), ("{}/frames", "{}/masks"), ("images/{}", "labels/{}"), ("a/{}", "b/{}")],
)
def test_a_missing_split_is_an_error_and_other_folders_never_mix_the_splits(tmp_path, frames, masks):
    write_trees(tmp_path, frames.format("train"), masks.format("train"), ["seen"])
    (tmp_path / "run/log").mkdir(parents=True)
    with pytest.raises(InputError, match="no folder for the split val, only"):
        found(tmp_path)
    write_trees(tmp_path, frames.format("val"), masks.format("val"), ["unseen"])
    write_trees(tmp_path, frames.format("more"), masks.format("more"), ["other"])
    require_split(tmp_path, "val")
    assert (found(tmp_path, "train"), found(tmp_path)) == ([("seen", 3, False)], [("unseen", 3, False)])


def test_a_split_that_is_asked_for_must_exist_even_in_a_set_without_splits(tmp_path):
    write_trees(tmp_path / "val", "frames", "masks")
    arguments = ["--pred", tmp_path / "val/masks", "--data", tmp_path / "val"]
    assert "has no split test" in fails(eval_main, *arguments, "--split", "test")
    assert invoke(eval_main, *arguments, "--split", "val").exit_code == 0


def test_footage_from_a_split_set_is_its_training_frames_and_its_labels_must_fit(tmp_path):
    for split in ("train", "val"):
        write_trees(tmp_path / split / f"{split}-video", "Imgs", "GT_object_level", [""])
    (source,) = find_sources([tmp_path], 9)
    assert source.name == "train-video"
    write_image(source.labels[1], ball()[1].T.copy())
    with pytest.raises(InputError, match="in the frame's shape"):
        next(sample_clips(source, 1, 64))


def test_mismatched_trees_are_refused_and_unlabelled_footage_is_not_a_data_set(tmp_path):
    write_trees(tmp_path / "set", "frames", "masks")
    write_image(tmp_path / "set/masks/c/0.png", ball()[1])
    with pytest.raises(InputError, match="have no frames"):
        found(tmp_path / "set")
    write_trees(tmp_path / "footage", "day", "night")
    write_image(tmp_path / "unlabelled/JPEGImages/480p/bear/0.png", ball()[0])
    assert not is_data_set(tmp_path / "footage")
    assert not is_data_set(tmp_path / "unlabelled")


def object_ids(t, with_object=True):
    mask = ball(t)[1] * with_object
    ids = np.where(np.indices(mask.shape)[1] < 24, mask // 255, mask // 255 * 2).astype(np.uint8)
    ids[40:, 50:] = 255  # The ignored region is larger than the objects.
    return ids


@pytest.mark.parametrize("palette", [None, [0, 0, 0, 128, 0, 0, 0, 128, 0] + [9] * 756 + [224, 224, 192]])
def test_255_beside_object_ids_is_ignored_even_in_a_frame_without_objects(tmp_path, palette):
    for t in range(3):
        image = Image.fromarray(object_ids(t, with_object=t != 1))
        if palette:
            image.putpalette(palette)
        image.save(tmp_path / f"{t}.png")
    mask, ignored = read_label(tmp_path / "0.png")
    np.testing.assert_array_equal(mask, ball()[1])
    np.testing.assert_array_equal(ignored, object_ids(0) == 255)
    assert not read_mask(tmp_path / "1.png").any()


def test_255_is_ignored_in_a_label_without_background_if_its_folder_has_object_ids(tmp_path):
    covered = object_ids(0).clip(1)
    for t, ids in enumerate([object_ids(0), covered, np.full_like(covered, 255)]):
        write_image(tmp_path / f"ids/{t}.png", ids)
    np.testing.assert_array_equal(read_label(tmp_path / "ids/1.png"), [(covered < 255) * 255, covered == 255])
    assert read_label(tmp_path / "ids/2.png").ignores_everything
    write_image(tmp_path / "grey/0.png", ball()[1].clip(16))
    np.testing.assert_array_equal(read_mask(tmp_path / "grey/0.png") > 128, ball()[1] > 0)


def test_stray_dark_pixels_do_not_turn_a_white_object_into_one_to_ignore(tmp_path):
    mask = ball()[1]
    mask[::7, 90] = 1
    write_image(tmp_path / "0.png", mask)
    np.testing.assert_array_equal(read_mask(tmp_path / "0.png") > 128, mask > 128)


def test_any_prediction_is_right_where_the_label_says_ignore(tmp_path):
    for t in range(3):
        write_image(tmp_path / f"set/frames/v/{t}.png", ball(t)[0])
        write_image(tmp_path / f"set/masks/v/{t}.png", object_ids(t))
        write_image(tmp_path / f"pred/v/{t}.png", (object_ids(t) > 0) * np.uint8(255))
    result = invoke(eval_main, "--pred", tmp_path / "pred", "--data", tmp_path / "set", "--json", tmp_path / "s.json")
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "s.json").read_text())["mae"] == 0


@pytest.mark.parametrize("grey", [64, 100, 128])
def test_a_trimap_keeps_its_white_object_and_so_do_its_neighbours(tmp_path, grey):
    trimap = ball()[1]
    trimap[50:, :] = grey
    write_image(tmp_path / "0.png", trimap)
    write_image(tmp_path / "1.png", ball()[1])
    for name in ("0.png", "1.png"):
        np.testing.assert_array_equal(read_mask(tmp_path / name) > 128, ball()[1] > 0)


@pytest.mark.parametrize(
    ("frames", "masks", "extra"),
    [
        ("JPEGImages", "Annotations", "result_images"),
        ("valid/JPEGImages", "valid/Annotations", "valid_all_frames/JPEGImages"),
        ("test/frames", "test/masks", "test/notes"),
    ],
)
def test_other_folders_beside_a_set_do_not_matter(tmp_path, frames, masks, extra):
    write_trees(tmp_path, frames, masks, ["a"])
    write_image(tmp_path / extra / "a/0.png", ball()[0])
    assert found(tmp_path, "test" if frames.startswith("test") else "val") == [("a", 3, False)]


def test_footage_is_all_found_and_an_unlabelled_davis_gives_only_its_training_videos(tmp_path):
    write_trees(tmp_path / "mixed/bear", "Imgs", "GT_object_level", [""])
    write_image(tmp_path / "mixed/walk/0.png", ball()[0])
    clip = write_video(tmp_path / "mixed/clip.mp4", balls(4))
    sources = find_sources([tmp_path / "mixed"], 9)
    assert {getattr(source, "name", "") for source in sources} == {"bear", str(tmp_path / "mixed/walk"), clip.name}

    for video in ("seen", "unseen"):
        write_image(tmp_path / "davis/JPEGImages/480p" / video / "0.png", ball()[0])
    (tmp_path / "davis/ImageSets/480p").mkdir(parents=True)
    (tmp_path / "davis/ImageSets/480p/train.txt").write_text("seen")
    assert [source.frames[0].parent.name for source in find_sources([tmp_path / "davis"], 9)] == ["seen"]
