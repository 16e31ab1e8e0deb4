import json
import shutil

import pytest

from benchmarks.cli import eval_main

from .helpers import ball, invoke, write_image


def scores(toy, data, tmp_path):
    result = invoke(eval_main, "--engine", toy, "--data", data, "--json", tmp_path / "s.json")
    assert result.exit_code == 0, result.output
    return json.loads((tmp_path / "s.json").read_text()), result.stdout


@pytest.fixture
def moving(tmp_path):
    for t in range(6):
        for folder, image in zip(("Imgs", "GT_object_level"), ball(3 * t, 64, 64), strict=True):
            write_image(tmp_path / "set/video" / folder / f"{t}.png", image)
    return tmp_path / "set"


def test_motion_is_scored_against_where_neighbouring_labels_differ(toy, moving, tmp_path):
    result, printed = scores(toy, moving, tmp_path)
    assert (result["motion"]["frames"], result["motion"]["max_f"]) == (5, pytest.approx(1))
    assert "on 5 pairs of frames" in printed
    labels = moving / "video/GT_object_level"
    for t in range(6):  # With identical labels, all predicted motion is wrong.
        write_image(labels / f"{t}.png", ball(0, 64, 64)[1])
    assert scores(toy, moving, tmp_path)[0]["motion"]["max_f"] < 0.01


def test_motion_is_not_scored_where_either_label_says_ignore(toy, moving, tmp_path):
    for t in range(6):
        ids = ball(3 * t, 64, 64)[1] // 255
        if t % 2:
            ids[:20] = 255  # This covers the upper half of the ball.
        write_image(moving / f"video/GT_object_level/{t}.png", ids)
    assert scores(toy, moving, tmp_path)[0]["motion"]["max_f"] == pytest.approx(1)


def test_without_neighbouring_labels_only_saliency_is_scored(toy, moving, tmp_path):
    sparse = shutil.copytree(moving, tmp_path / "sparse")
    for t in (1, 3, 5):
        (sparse / f"video/GT_object_level/{t}.png").unlink()
    result, _ = scores(toy, sparse, tmp_path)
    assert result["s_measure"] > 0.95
    assert "motion" not in result
