"""Photos are processed separately, no map uses frames beyond a scene cut, and no media file is ignored silently."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from runtime import Engine
from runtime.cli import main
from runtime.spec import Spec
from runtime.video.batch import process_all
from runtime.video.job import process
from runtime.video.settings import Settings

from .fake_gpu import on_cpu
from .helpers import ball, invoke, write_image
from .test_batch import RAW, outputs, write_as_the_first_release
from .test_scene_cuts import LITE, SIZE, shot
from .videos import balls, read_pngs, read_video, write_video

CLIP, STREAM = Spec(SIZE, 2, motion=True), Spec(SIZE, motion=True, state_size=SIZE * SIZE)


def write_photos(folder, names=("1.png", "2.png", "3.png")):
    for number, name in enumerate(names):
        write_image(folder / name, shot(number, 1)[0])
    return folder


def maps_of(source, output, engine, mode="mask", **settings):
    process(source, output, engine, Settings(mode, "png", raw=True, **settings))
    return read_pngs(output)


@pytest.mark.parametrize("mode", ["mask", "motion"])
@pytest.mark.parametrize("spec", [CLIP, STREAM, LITE], ids=["clip", "stream", "lite"])
def test_a_video_gets_the_maps_of_its_shots_alone(tmp_path, spec, mode):
    shots = [shot(number, length) for number, length in enumerate([3, 1, 6, 2])]
    video = write_video(tmp_path / "a.mkv", list(np.concatenate(shots)), "ffv1", "bgr0")
    with on_cpu(spec) as engine:
        stream = engine.stream if mode == "mask" else engine.stream_motion
        alone = cv2.convertScaleAbs(np.array([found for frames in shots for found in stream(frames)]), alpha=255)
        np.testing.assert_array_equal(maps_of(video, tmp_path / "out", engine, mode), alone)
        if spec is STREAM or (spec, mode) == (CLIP, "motion"):  # Given one unbroken stream, the maps differ.
            assert np.abs(255 * np.array(list(stream(np.concatenate(shots)))) - alone).max() > 2


def test_numbered_photos_that_look_alike_each_get_the_mask_that_they_get_alone(tmp_path):
    frames, roll = shot(0, 12)[::4], tmp_path / "roll"
    for number, frame in enumerate(frames):
        write_image(roll / f"{number}.png", frame)
    with on_cpu(STREAM) as engine:
        alone = np.array([next(engine.stream([frame])) for frame in frames])
        assert np.abs(maps_of(roll, tmp_path / "photos", engine) - 255 * alone).max() <= 0.51
        together = np.array(list(engine.stream(frames)))
        assert np.abs(maps_of(roll, tmp_path / "frames", engine, fps=5) - 255 * together).max() <= 0.51
        process(roll, tmp_path / "implied.mp4", engine, Settings("mask", raw=True))
        process(roll, tmp_path / "asked.mp4", engine, Settings("mask", raw=True, fps=25))
    assert (tmp_path / "implied.mp4").read_bytes() == (tmp_path / "asked.mp4").read_bytes()
    assert np.abs(together - alone).max() > 2 / 255


def test_each_image_gives_an_image_unless_a_video_is_asked_for(toy, tmp_path):
    root, out = tmp_path / "in", tmp_path / "out"
    write_photos(root / "unrelated")
    write_photos(root / "single", ["1.jpg"])
    for t in range(2):
        write_image(root / "frames" / f"{t}.png", ball(t)[0])
        write_image(root / "sizes" / f"{t}.png", ball(width=96 + t)[0])
    write_image(root / "frames" / "@eaDir" / "0.png" / "SYNOPHOTO_THUMB_M.jpg", ball()[0])
    write_image(root / "#recycle" / "1.jpg", ball()[0])
    first, second = map(Image.fromarray, balls(2))
    first.save(root / "moving.png", save_all=True, append_images=[second])
    first.save(root / "beside.avif")
    assert {outcome.status for outcome in process_all([root], out, toy)} == {"done"}
    photos = ["beside", "single/1", "sizes/0", "sizes/1", "unrelated/1", "unrelated/2", "unrelated/3"]
    assert set(outputs(out)) == {"frames/0.png", "frames/1.png", "moving.mp4", *(f"{name}.png" for name in photos)}
    assert cv2.imread(str(out / "sizes/1.png")).shape == (64, 97, 3)
    assert len(read_video(out / "moving.mp4")) == 2
    assert {outcome.status for outcome in process_all([root], out, toy)} == {"skipped"}


@pytest.mark.parametrize("settings", [Settings(fps=2), Settings(format="mp4")])
def test_photos_of_one_size_become_a_video_when_that_is_asked_for(toy, tmp_path, settings):
    (outcome,) = process_all([write_photos(tmp_path / "roll")], tmp_path / "out", toy, settings)
    assert (outcome.task.output.name, outcome.frames) == ("roll.mp4", 3)
    write_image(tmp_path / "roll" / "4.png", ball(width=97)[0])
    assert [each.frames for each in process_all([tmp_path / "roll"], tmp_path / "other", toy, settings)] == [1] * 4


@pytest.mark.parametrize("kind", [None, "png"])
def test_an_earlier_video_of_a_folder_is_neither_lost_nor_redone_as_photos(toy, tmp_path, kind):
    roll, out = write_photos(tmp_path / "roll"), tmp_path / "out"

    def statuses(mode, **settings):
        outcomes = process_all([roll], out, toy, Settings(mode, kind, raw=True, **settings), overwrite=True)
        return [outcome.status for outcome in outcomes]

    assert statuses("mask", fps=25) == ["done"]
    (manifest,) = out.glob(".mam-run/*.json")
    record = json.loads(manifest.read_text())
    del record["settings"]["fps"]  # Earlier releases made a video without being asked.
    manifest.write_text(json.dumps(record))
    before = outputs(out)
    assert statuses("mask") + statuses("mask", fps=25) + statuses("overlay") == ["skipped", "skipped", "stale"]
    assert outputs(out) == before
    assert statuses("overlay", fps=25) == ["done"]
    next(out.glob("roll*")).rename(tmp_path / "moved")
    assert statuses("mask") + statuses("mask") == ["done"] * 3 + ["skipped"] * 3


def test_a_bad_photo_fails_alone_and_none_is_written_among_the_inputs(toy, tmp_path):
    roll = write_photos(tmp_path / "roll", ["a.jpg", "b.jpg"])
    (roll / "c.jpg").write_bytes(b"junk")
    assert [outcome.status for outcome in process_all([roll], tmp_path / "out", toy)] == ["done", "done", "failed"]
    assert {outcome.status for outcome in process_all([roll], tmp_path, toy)} == {"failed"}
    assert len(list(roll.iterdir())) == 3


def test_a_photo_leaves_its_name_to_the_video_beside_it(toy, tmp_path):
    root = write_photos(tmp_path / "in", ["a.jpg"])
    write_video(root / "a.mov", balls(2))
    video, photo = process_all([root], tmp_path / "out", toy, Settings("boxes"))
    assert (video.task.output.name, video.frames, photo.frames) == ("a.jsonl", 2, 1)


def test_photos_that_the_first_release_made_a_video_of_are_done_for_a_raw_run(toy, tmp_path):
    roll, output = write_photos(tmp_path / "roll"), tmp_path / "out" / "roll.mp4"
    write_as_the_first_release(output, roll.iterdir(), toy)
    assert [outcome.status for outcome in process_all([roll], output.parent, toy, RAW)] == ["skipped"]


def test_ignored_media_is_named_with_the_summary(toy, tmp_path, caplog):
    root = write_photos(tmp_path / "in", ["a.jpg"])
    for name in ("b.CR3", "c.jxl", "notes.txt"):
        (root / name).write_text("x")
    (root / "download").write_bytes((root / "a.jpg").read_bytes())
    for _ in range(2):
        result = invoke(main, root, "--engine", toy, "-o", f"{tmp_path}/out/", "--json")
        summary = json.loads(result.stdout)
        assert (result.exit_code, summary["complete"]) == (0, False)
        assert summary["passed_over"] == [str(root / name) for name in ("b.CR3", "c.jxl", "download")]
        assert f"Passed over in {root}: b.CR3, c.jxl, download." in result.stderr.splitlines()[-2]
    write_video(root / "d.mp4", balls(1))
    with Engine(toy) as engine:
        process(root, tmp_path / "a.mp4", engine)
    assert "d.mp4, b.CR3" in caplog.messages[-1]
