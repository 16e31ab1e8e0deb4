import json
import re
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.cli import eval_main
from mamnet.datasets import find_videos
from mamnet.labels import read_mask
from mamnet.metrics import average, boundary_f, s_measure, score_frame, temporal_change
from runtime import InputError

from .helpers import ball, fails, invoke, noise, write_image


def test_the_scores_of_a_frame_match_values_derived_from_their_formulas():
    label, prediction = np.zeros((2, 4, 4), np.uint8)
    label[1:3, 1:3] = prediction[1:3, 1:3] = 255
    prediction[0, 0] = 255
    # Object: the foreground scores 1. The background has mean 11/12 and sample deviation sqrt(1/12).
    mean = 11 / 12
    object_score = 1 / 4 + 3 / 4 * 2 * mean / (mean**2 + 1 + (1 / 12) ** 0.5)
    # Region: the split falls after row and column 3. The other three parts are empty in both, and score 1.
    x, y, var_x, var_y, covariance = 5 / 9, 4 / 9, 20 / 72, 20 / 72, 16 / 72
    region_score = 9 / 16 * 4 * x * y * covariance / ((x**2 + y**2) * (var_x + var_y)) + 7 / 16
    assert score_frame(prediction, label).figures() == pytest.approx(
        {"s_measure": (object_score + region_score) / 2, "mae": 1 / 16, "max_f": 1.3 * 0.8 / (0.3 * 0.8 + 1)}
    )


def test_an_object_on_the_last_column_has_a_score():
    label = np.zeros((8, 8), np.uint8)
    label[2:5, -1] = 255
    assert score_frame(label, label).s_measure == pytest.approx(1)


def test_a_prediction_is_scaled_to_its_own_range_and_truncated():
    label = ball()[1]
    assert score_frame(np.where(label, 0.3, 0.1).astype(np.float32), label).mae == 0
    assert score_frame(np.where(label, 0.0039, 0).astype(np.float32), label).mae == pytest.approx((label > 0).mean())


def test_max_f_is_the_maximum_of_the_averaged_curve():
    label = np.array([[0, 0, 0, 255, 255]], np.uint8).repeat(3, 0)
    low, high = (np.array([[0, a, a, b, 255]], np.uint8).repeat(3, 0) for a, b in ((20, 40), (200, 220)))
    scores = [score_frame(low, label), score_frame(high, label)]
    assert [score.max_f for score in scores] == [1, 1]
    assert average(scores).max_f == pytest.approx((1 + 1.3 * 0.5 / (0.3 + 0.5)) / 2)


@pytest.mark.parametrize("seed", range(8))
def test_ignored_pixels_count_in_the_scores_as_if_they_were_cropped_away(seed):
    rng = np.random.default_rng(seed)
    prediction, label = rng.integers(0, 256, (2, 30, 40), np.uint8)
    label = (cv2.GaussianBlur(label, (0, 0), 2) > 128) * np.uint8(255 if seed else 0)
    kept = np.s_[2 * rng.integers(5) : rng.integers(20, 30), 2 * rng.integers(5) : rng.integers(20, 40)]
    prediction[kept] = prediction[kept] // 2 + 40  # The map's extremes are among the ignored pixels.
    ignored = np.ones(label.shape, bool)
    ignored[kept] = False
    expected = score_frame(prediction[kept], label[kept])
    assert score_frame(prediction, label, ignored).figures() == pytest.approx(expected.figures())
    assert s_measure(prediction, label, ignored) == pytest.approx(expected.s_measure)
    assert boundary_f(prediction > 100, label > 0, ignored) == boundary_f(prediction[kept] > 100, label[kept] > 0)


def palette(mask, colours):
    image = Image.fromarray(mask // 255)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    "save",
    [
        lambda m: Image.fromarray(m).convert("RGB"),
        lambda m: Image.fromarray(m).convert("LA"),
        lambda m: Image.fromarray(m).convert("1"),
        lambda m: Image.fromarray(m // 255),
        lambda m: Image.fromarray(m.astype(np.uint16) * 257),
        lambda m: Image.fromarray(m.astype(np.uint16) // 255),
        lambda m: palette(m, [0, 0, 0, 128, 0, 0]),
        lambda m: palette(255 - m, [255, 255, 255, 0, 0, 0]),
        lambda m: Image.fromarray(np.dstack([m * 0, m * 0, m, m * 0 + 255])),
        lambda m: Image.fromarray(np.dstack([ball()[0], m])),
        lambda m: Image.fromarray(np.dstack([noise(*m.shape), m])),
        lambda m: Image.fromarray(np.dstack([m * 0, m])),
        lambda m: Image.fromarray(np.dstack([255 - m, m])),
        lambda m: Image.fromarray(np.dstack([m, m // 255])),
        lambda m: Image.fromarray(np.dstack([m, m * 0, m * 0, m // 3])),
        lambda m: Image.fromarray(np.dstack([m, m * 0])),
        lambda m: Image.fromarray(np.dstack([m, m.clip(100)])),
        lambda m: Image.fromarray(np.dstack([m, 255 - noise(*m.shape)[..., 0] // 8])),
        lambda m: Image.fromarray(m // 255 * np.uint16(1000)),
        lambda m: Image.fromarray(np.where(np.indices(m.shape)[1] < 24, m // 255, m // 255 * np.uint16(300))),
    ],
)
def test_a_mask_reads_the_same_however_it_was_saved(tmp_path, save):
    save(ball()[1]).save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png"), ball()[1])


@pytest.mark.parametrize("part", [np.s_[0, 0], np.s_[:3], np.s_[:, 60:]])
@pytest.mark.parametrize("alpha", [254, 128, 1, 0])
@pytest.mark.parametrize("colour", [(255, 255, 255), (0, 0, 128), (1, 1, 1)])
@pytest.mark.parametrize("depth", [np.uint8(1), np.uint16(257)])
def test_stray_transparency_does_not_hide_a_label_that_is_drawn_on_black(tmp_path, part, alpha, colour, depth):
    mask = ball()[1]
    label = np.dstack([mask[..., None] // 255 * np.uint8(colour), np.full_like(mask, 255)])
    label[..., 3][part] = alpha
    write_image(tmp_path / "mask.png", label * depth)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png"), mask)


def test_an_empty_label_with_a_transparent_pixel_is_empty(tmp_path):
    label = np.full((64, 96, 4), (0, 0, 0, 255), np.uint8)
    label[0, 0] = 255, 255, 255, 0
    write_image(tmp_path / "mask.png", label)
    assert not read_mask(tmp_path / "mask.png").any()


def test_an_ambiguous_or_non_finite_label_is_refused(tmp_path):
    label = np.full((64, 96, 4), 255, np.uint8)
    label[:20, :, :3], label[50:, :, 3] = 0, 0
    write_image(tmp_path / "mask.png", label)
    with pytest.raises(InputError, match="either may be its background"):
        read_mask(tmp_path / "mask.png")
    write_image(tmp_path / "mask.tif", np.full((8, 8), np.nan, np.float32))
    with pytest.raises(InputError, match="not finite"):
        read_mask(tmp_path / "mask.tif")


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        *(("café\r\n".encode(name), "not UTF-8") for name in ("utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(("bear\r\n".encode(name), "not UTF-8") for name in ("utf-16-le", "utf-16-be")),
        (b"name,frames\nbear,4", "lists 'name,frames', which is not in"),
        (b"..", "lists '..', which is not in"),
        (b" \r\n", "is empty"),
    ],
)
def test_a_list_that_cannot_be_read_names_the_cause(tmp_path, listing, message):
    for folder in ("JPEGImages/480p/bear", "ImageSets/480p"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ImageSets/480p/val.txt").write_bytes(listing)
    with pytest.raises(InputError, match=rf"val\.txt .*{message}"):
        find_videos(tmp_path, "val")


@pytest.mark.parametrize(
    "listing",
    [
        "/JPEGImages/480p/video1/00000.jpg /Annotations/480p/video1/00000.png \n/JPEGImages/480p/video3/00000.jpg x\n",
        "\ufeffvideo1\r\n\r\n video3 ",
    ],
)
def test_davis_layout_follows_its_list(data_set, tmp_path, listing):
    for video in data_set.iterdir():
        shutil.copytree(video / "Imgs", tmp_path / "JPEGImages/480p" / video.name)
        shutil.copytree(video / "GT_object_level", tmp_path / "Annotations/480p" / video.name)
    (tmp_path / "ImageSets/480p").mkdir(parents=True)
    (tmp_path / "ImageSets/480p/val.txt").write_bytes(listing.encode())
    assert [(v.name, len(v.labelled)) for v in find_videos(tmp_path, "val")] == [("video1", 8), ("video3", 8)]
    with pytest.raises(InputError, match="no list"):
        find_videos(tmp_path, "train")


def scores(tmp_path, *arguments):
    result = invoke(eval_main, *arguments, "--json", tmp_path / "scores.json")
    assert result.exit_code == 0, result.output
    return json.loads((tmp_path / "scores.json").read_text()), result.stdout


def test_the_protocol_skips_the_ends_of_sparse_labels_and_averages_by_video(tmp_path):
    frame, mask = ball()
    for video, labelled, right in (("[bold]a", [1, 3, 5], [3]), ("b", range(7), [])):
        for t in range(7):
            write_image(tmp_path / "data" / video / "Imgs" / f"{t}.jpg", frame)
            if t in labelled:
                write_image(tmp_path / "data" / video / "GT_object_level" / f"{t}.png", mask)
                write_image(tmp_path / "pred" / video / f"{t}.png", mask if t in right else 255 - mask)
    arguments = ["--pred", tmp_path / "pred", "--data", tmp_path / "data"]
    result, table = scores(tmp_path, *arguments)
    assert (result["mae"], result["frames"], result["videos"]["[bold]a"]["mae"]) == (0.5, 6, 0)
    assert "[bold]a" in table
    (tmp_path / "pred/b/2.png").unlink()
    assert "1 of 10 labels have no prediction" in fails(eval_main, *arguments)


def test_no_score_depends_on_the_prediction_at_ignored_pixels(tmp_path):
    frame, mask = ball()
    for t in range(5):
        ids = mask // 255
        ids[:, 30 + 5 * t : 90 - 5 * t] = 255
        ids = np.full_like(ids, 255) if t == 3 else ids
        write_image(tmp_path / f"data/frames/v/{t}.png", frame)
        write_image(tmp_path / f"data/masks/v/{t}.png", ids)
        for seed in (0, 1):
            prediction = mask // 2 + noise(*mask.shape, seed=t)[..., 0] // 4
            prediction[ids == 255] = noise(*mask.shape, seed=10 * seed + t)[..., 1][ids == 255]
            write_image(tmp_path / f"pred{seed}/v/{t}.png", prediction)
    first, second = (scores(tmp_path, "--pred", tmp_path / f"pred{n}", "--data", tmp_path / "data")[0] for n in (0, 1))
    assert (first["videos"], first["frames"]) == (second["videos"], 2)


@pytest.mark.parametrize("video", ["", "v"])
def test_a_label_may_have_another_resolution_than_its_frame_but_no_other_shape(tmp_path, video):
    for t in range(3):
        write_image(tmp_path / "frames" / video / f"{t}.png", ball()[0])
        write_image(tmp_path / "masks" / video / f"{t}.png", ball(0, 48, 32)[1])
    arguments = ["--pred", tmp_path / "masks", "--data", tmp_path]
    assert scores(tmp_path, *arguments)[0]["mae"] == 0
    write_image(tmp_path / "masks" / video / "1.png", ball(0, 64, 96)[1])
    assert "is 64x96 but its frame is 96x64" in fails(eval_main, *arguments)


def test_a_flat_set_scores_every_image(toy, tmp_path):
    for t in range(2):
        for folder, image in zip(("X-Image", "X-Mask"), ball(t), strict=True):
            write_image(tmp_path / "data" / folder / f"{t}.png", image)
    result, _ = scores(tmp_path, "--engine", toy, "--data", tmp_path / "data")
    assert result["frames"] == 2
    assert result["s_measure"] > 0.95


def test_an_engine_and_its_checkpoint_score_the_same_in_one_comparison(exported, small_ckpt, toy, data_set, tmp_path):
    engine = exported(motion=True, max_batch=2) / "model.onnx"
    result, table = scores(tmp_path, "--engine", engine, toy, "--ckpt", small_ckpt, "--size", 64, "--data", data_set)
    second, network = result["others"]
    assert result["s_measure"] == pytest.approx(network["s_measure"], abs=1e-3)
    assert second["s_measure"] > 0.95 > result["s_measure"]
    assert second["difference"]["s_measure"] == second["s_measure"] - result["s_measure"]
    assert re.search(rf"\(2\) - \(1\) +\+{second['difference']['s_measure']:.4f}", table)


def test_boundary_f_of_shifted_doubled_and_empty_squares():
    label, empty = np.zeros((2, 40, 40), bool)
    label[10:20, 10:20] = True
    twice = label | np.roll(label, 15, (0, 1))
    assert [boundary_f(np.roll(label, shift, 1), label) for shift in (0, 2, 15)] == [1, 1, 0]
    assert boundary_f(np.roll(label, 3, 1), label) == pytest.approx(22 / 36)  # 14 of the 36 pixels are too far.
    assert boundary_f(twice, label) == pytest.approx(2 / 3)
    assert (boundary_f(empty, empty), boundary_f(empty, label)) == (1, 0)


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (200, 9)])
def test_temporal_change_is_measured_in_frames_too_small_for_optical_flow(shape):
    frame = noise(*shape)[..., 0]
    assert temporal_change(np.full(shape, 51, np.uint8), np.zeros(shape, np.uint8), frame, frame) == pytest.approx(0.2)


def test_flicker_counts_blinking_and_not_motion(tmp_path):
    scene, mask = cv2.GaussianBlur(noise(96, 200), (0, 0), 1.5), np.zeros((96, 200), np.uint8)
    mask[30:60, 70:100] = 255
    for t in range(6):
        view = np.s_[:, 4 * t : 4 * t + 128]
        for video, is_shown in (("steady", True), ("blinking", t % 2)):
            write_image(tmp_path / f"data/{video}/Imgs/{t}.png", scene[view])
            write_image(tmp_path / f"data/{video}/GT_object_level/{t}.png", mask[view])
            write_image(tmp_path / f"pred/{video}/{t}.png", mask[view] * is_shown)
    result, _ = scores(tmp_path, "--pred", tmp_path / "pred", "--data", tmp_path / "data")
    flickers = [result["videos"][video]["flicker"] for video in ("steady", "blinking")]
    assert [*flickers, result["flicker"], result["boundary_f"]] == pytest.approx([0, 1, 0.5, 0.75], abs=0.02)


def test_maps_are_raw_unless_refinement_is_asked_for(toy, tmp_path):
    for folder, image in zip(("X-Image", "X-Mask"), ball(0, 1600, 300), strict=True):
        write_image(tmp_path / "data" / folder / "0.png", image)
    arguments = "--data", tmp_path / "data"
    (raw, _), (refined, table) = (scores(tmp_path, "--engine", toy, *arguments, *more) for more in ([], ["--refine"]))
    assert (raw["refined"], refined["refined"], refined["flicker"]) == (False, True, None)
    assert raw["boundary_f"] < 0.6 < 0.99 < refined["boundary_f"]
    assert ", refined" in table
    assert "cannot improve --pred" in invoke(eval_main, "--pred", tmp_path, *arguments, "--refine").stderr


def test_an_empty_folder_is_not_a_data_set(toy, tmp_path):
    assert "holds no data set" in fails(eval_main, "--engine", toy, "--data", tmp_path)
