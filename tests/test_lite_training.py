"""Training the lite network, from labels and from a teacher."""

import os
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mamnet import checkpoint, pretrained
from mamnet.datasets import Video
from mamnet.training import loop
from mamnet.training.cli import main
from mamnet.training.data import load_data
from mamnet.training.devices import Fp32ConvOnCpu, Ranks
from mamnet.training.lite import LiteTraining
from mamnet.training.recipe import Settings
from mamnet.training.teacher import Teacher, _allocate_clips, cleaning_up_copies
from mamnet.training.views import FeatureCache, View
from runtime import InputError, progress
from runtime.command import progress_bar
from runtime.progress import counted
from runtime.video.reading import read_still, sampling

from .helpers import ball, fails, invoke, noise, reference, write_data_set, write_image
from .videos import balls, write_video

CPU, QUIET = torch.device("cpu"), progress_bar(quiet=True)


class Redness(torch.nn.Module):
    """A teacher that finds the red ball."""

    non_commercial, name, calls = True, "paper", 0

    def forward(self, clips):
        self.calls += 1
        return (clips[..., 0].float() - clips[..., 1] > 60).float()


@pytest.fixture
def footage(tmp_path):
    folder = tmp_path / "footage"
    folder.mkdir()
    for seed in range(4):
        write_video(folder / f"{seed}.mp4", balls(8, seed=seed))
    return folder


@pytest.mark.parametrize("kind", ["whole", "close", "far", "empty"])
def test_a_view_keeps_frame_and_label_aligned_and_scales_the_object_by_its_kind(kind):
    frame, mask = ball(width=192, height=128)
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    box = (columns[0] / 192, rows[0] / 128, (columns[-1] + 1) / 192, (rows[-1] + 1) / 128)
    for seed in range(30):
        view = View(Video("", (), ()), 0, box, kind, seed)
        pixels, label = view.render(frame, 64).astype(int), view.render(mask, 64) > 128
        assert ((pixels[..., 0] - pixels[..., 1] > 45) != label).mean() < 0.02
        low, high = {"whole": (0.9, 2.1), "close": (2.5, 10), "far": (0.15, 0.9), "empty": (0, 0)}[kind]
        assert low <= label.mean() / (mask > 0).mean() <= high


def test_a_batch_holds_the_tokens_of_its_own_key_frames(data_set, lite_ckpt, tmp_path):
    settings = Settings(tmp_path, images=(data_set / "video3",), videos=(data_set,), size=64, holdout=0, batch=8)
    training, data = LiteTraining(checkpoint.load(lite_ckpt), settings, Ranks(CPU)), load_data(settings, QUIET)

    def redness(frames):
        """A fake deep encoder: each token is the fraction of its patch that the ball covers."""
        red = (frames[..., 0].float() - frames[..., 1] > 60).float()[:, None]
        return F.pad(F.avg_pool2d(red, 16).flatten(1), (1, 0))[..., None].repeat(1, 1, 1152)

    training._encode = redness
    training.fill_cache(data, QUIET)
    for step in range(4):
        batch = training.batches(data, training.stages[0], (0,))[step]
        assert (len(batch.frames), batch.encoder_only_count) == (8 + 2 + 4, 3)
        fractions = F.avg_pool2d(batch.labels[:8, None] / 255, 16).flatten(1)
        np.testing.assert_allclose(FeatureCache.to_floats(batch.tokens).amax(2)[:, 1:], fractions, atol=0.1)


def test_the_cache_is_reused_but_never_for_a_changed_frame_or_encoder(tmp_path):
    path = tmp_path / "a.png"
    write_image(path, ball()[0])
    view, calls = View(Video("a", (path,), (None,)), 0, None, "whole", 0), []

    def fill(digest):
        cache = FeatureCache(tmp_path, 32, digest)
        cache.fill([view], lambda frames: calls.append(1) or torch.full((1, 5, 1152), 1.5), QUIET)
        assert (FeatureCache.to_floats(cache.read(view)) == 1.5).all()
        return len(calls)

    assert [fill("a"), fill("a"), fill("b")] == [1, 1, 2]
    os.utime(path, ns=(0, 0))
    assert fill("a") == 3
    for file in tmp_path.rglob("*.fp8"):
        file.write_bytes(b"cut short")
    assert fill("a") == 4


def test_a_teacher_labels_each_shot_once(footage, tmp_path):
    write_video(footage / "cut.mp4", balls(2) + [255 - frame for frame in balls(2, seed=1)])
    teacher = Teacher(Redness(), Settings(footage / "out", videos=(footage,), size=64), CPU)
    clips = teacher.label_footage(0, QUIET)
    assert [len(clip.frames) for clip in clips] == [4] * 8 + [2]
    frame, label = (read_still(files[1]).astype(int) for files in (clips[3].frames, clips[3].labels))
    assert 0.05 < (label > 0).mean() < 0.15
    assert ((frame[..., 0] - frame[..., 1] > 60) != (label[..., 0] > 0)).mean() < 0.01
    assert teacher.label_footage(0, QUIET) == clips
    assert teacher.network.calls == 9


def test_a_teacher_reads_each_videos_packets_once_unless_it_changes(footage, monkeypatch):
    opened, open_container = [], sampling.open_container
    monkeypatch.setattr(sampling, "open_container", lambda name: opened.append(name) or open_container(name))
    teacher = Teacher(Redness(), Settings(footage / "out", videos=(footage,), size=64), CPU)
    assert (len(teacher.label_footage(0, QUIET)), len(opened)) == (8, 4)
    write_video(footage / "0.mp4", balls(12))
    assert (len(teacher.label_footage(0, QUIET)), len(opened)) == (9, 5)


def test_a_teacher_covers_a_video_whatever_labels_it_has(tmp_path):
    write_data_set(tmp_path / "set", videos=1, frames=12)
    for label in sorted((tmp_path / "set/video0/GT_object_level").iterdir())[1:]:
        label.unlink()
    teacher = Teacher(Redness(), Settings(tmp_path / "out", videos=(tmp_path / "set",), size=64), CPU)
    assert len(teacher.label_footage(0, QUIET)) == 3


def test_progress_is_logged_while_a_teacher_labels(footage, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SHORTEST_PAUSE", 0.01)
    lines = []

    def wait_for_a_line(network, _):
        for _ in range(1000):
            lines.extend(capsys.readouterr().err.splitlines())
            if any(line.startswith(f"Labelling the footage: {4 * network.calls}/32") for line in lines):
                return
            time.sleep(0.01)
        pytest.fail(f"The log has only {lines}")

    network = Redness()
    network.register_forward_pre_hook(wait_for_a_line)
    with progress_bar() as bar:
        Teacher(network, Settings(footage / "out", videos=(footage,), size=64), CPU).label_footage(0, bar)
        assert (network.calls, bar.tasks) == (8, [])  # A task that stayed would be logged until the run ends.
        assert [bar.tasks[0].completed for _ in counted("abc", 3, "Letters", bar)] == [0, 1, 2]


@torch.no_grad()
def test_training_changes_neither_lites_keys_nor_its_maps(lite_ckpt, tmp_path):
    network, clips = checkpoint.load(lite_ckpt), noise(1, 2, 64, 64)
    LiteTraining(network, Settings(tmp_path, videos=(tmp_path,), size=64), Ranks(CPU))
    assert list(network.state_dict()) == list(torch.load(lite_ckpt))
    np.testing.assert_array_equal(network(torch.from_numpy(clips)), reference(lite_ckpt, clips))
    exempt = next(module for module in network.modules() if isinstance(module, Fp32ConvOnCpu))
    with torch.autocast("cpu"):
        assert exempt(torch.ones(1, len(exempt.weight), 8, 8, dtype=torch.bfloat16)).dtype == torch.float32


def test_clips_are_divided_evenly_among_long_and_short_videos():
    assert _allocate_clips(100, [1000, 3, 1000, 10]) == [43, 3, 44, 10]
    assert _allocate_clips(2, [9, 9, 1]) == [2, 2, 1]


def test_a_student_learns_from_unlabelled_footage_and_inherits_the_non_commercial_flag(
    footage, lite_ckpt, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "load_teacher", lambda settings: Redness())
    monkeypatch.setattr(pretrained, "new_lite", lambda *files: checkpoint.load(lite_ckpt))
    arguments = ["--network", "lite", "--teacher", "best.pth", "--videos", footage, "--size", 64, "--epochs", 5]
    result = invoke(main, *arguments, "--batch", 4, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert re.search(r"3 videos .* Held out: \S+\.mp4\.", result.stderr)
    before, after = map(
        float, re.findall(r"agreement with the teacher on held-out footage S (\d\.\d+)", result.stderr)[-2:]
    )
    assert before < 0.6 < 0.85 < after
    student, start = checkpoint.load(tmp_path / "out/best.pth"), checkpoint.load(lite_ckpt)
    assert (student.name, student.non_commercial) == ("lite", True)
    assert checkpoint.digest(student.deep.state_dict()) == checkpoint.digest(start.deep.state_dict())


def test_a_fine_tuning_resumes_to_the_same_weights(lite_ckpt, tmp_path, monkeypatch):
    write_data_set(tmp_path / "set", videos=2, frames=4)
    whole = Settings(tmp_path / "whole", videos=(tmp_path / "set",), ckpt=lite_ckpt, size=64, epochs=1, batch=2)
    whole = replace(whole, cache=tmp_path / "cache")
    expected, lines = checkpoint.digest(checkpoint.read_state(loop.train(whole))), []

    def interrupt(step):
        monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
        if step.position.total_steps == 2:
            raise KeyboardInterrupt

    resumed = replace(whole, out=tmp_path / "resumed")
    with pytest.raises(KeyboardInterrupt):
        loop.train(resumed, interrupt)
    monkeypatch.setattr(loop, "SAVE_SECONDS", 1e9)
    moved = shutil.copytree(tmp_path / "set", tmp_path / "changed")
    write_image(moved / "video0/GT_object_level/00000.png", ball(9)[1])
    with pytest.raises(InputError, match="data has changed since the run"):
        loop.train(replace(resumed, videos=(moved,)))
    assert checkpoint.digest(checkpoint.read_state(loop.train(resumed, say=lines.append))) == expected
    assert [line.split(":")[0] for line in lines if "held-out scores" in line] == ["Before", "After"]


def test_a_teachers_run_has_its_folder_to_itself_announces_its_copies_and_leaves_none(lite_ckpt, tmp_path, monkeypatch):
    """The output folder lies inside the footage, and the videos' names are not UTF-8."""
    monkeypatch.setattr(loop, "load_teacher", lambda settings: Redness())
    videos = tuple(tmp_path / os.fsdecode(b"caf\xe9-%d.mp4" % number) for number in range(2))
    for seed, video in enumerate(videos):
        write_video(tmp_path / "new.mp4", balls(4, seed=seed)).rename(video)
    out, lines = tmp_path / "out", []
    settings = Settings(out, videos=(tmp_path,), ckpt=lite_ckpt, teacher=Path("t"), size=64, epochs=0.1, batch=2)

    def interrupt(step):
        with pytest.raises(InputError, match="Another run is writing"):
            loop.train(replace(settings, lr=1), say=lambda line: None)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loop.train(settings, interrupt, lines.append)
    assert all(
        "Copies of frames of your footage" in line and str(out / "cache") in line for line in (lines[0], lines[-1])
    )
    assert (len(list(out.rglob("*.jpg"))), list(out.rglob(".*"))) == (8, [])

    write_image(out / "cache/.labels-v1/of-an-earlier-release/0.jpg", ball()[0])
    loop.train(settings, say=lines.append)
    assert "Resuming after step 0." in lines
    assert sorted(path.name for path in out.rglob("*")) == ["best.pth", "state.pt"]
    assert "videos" not in torch.load(out / "state.pt", mmap=True)["settings"]

    lines.clear()
    loop.train(settings, say=lines.append)
    assert [("nothing was trained" in line) for line in lines] == [True]
    write_video(tmp_path / "new.mp4", balls(4, seed=2)).replace(videos[0])
    with pytest.raises(InputError, match="footage or the teacher has changed"):
        loop.train(settings)


def test_copies_stay_in_a_cache_that_the_user_chose_and_are_announced(footage, tmp_path):
    settings, lines = Settings(tmp_path / "out", videos=(footage,), size=64, cache=tmp_path / "cache"), []
    with cleaning_up_copies(settings, lines.append):
        clips = Teacher(Redness(), settings, CPU).label_footage(0, QUIET)
    assert clips[0].frames[0].is_file()
    assert f"remain in {clips[0].frames[0].parents[1]}." in lines[0]


@pytest.mark.parametrize(("videos", "kept", "held"), [(4, 24, 8), (2, 8, 8), (1, 7, 1)])
def test_any_fine_tuning_holds_something_out(tmp_path, videos, kept, held):
    write_data_set(tmp_path, videos=videos)
    data = load_data(Settings(tmp_path, videos=(tmp_path,), ckpt=tmp_path), QUIET)
    sides = [{frame for video in side for frame in video.frames} for side in (data.videos, data.held_out)]
    assert (len(sides[0]), len(sides[1]), sides[0] & sides[1]) == (kept, held, set())


def test_bad_input_is_refused_before_any_work(footage, lite_ckpt, small_ckpt, tmp_path, monkeypatch):
    def error(*arguments):
        return fails(main, "--videos", footage, "--size", 64, "--out", tmp_path / "out", *arguments)

    assert "not a checkpoint" in error("--teacher", footage / "0.mp4")
    assert "not the encoder" in error("--teacher", small_ckpt, "--backbone-file", small_ckpt)
    assert "--backbone is for the paper's network" in error("--network", "lite", "--backbone", "resnet18")
    assert "is the lite network" in error("--teacher", small_ckpt, "--ckpt", lite_ckpt, "--network", "paper")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    assert "give --cache on another disk" in error("--teacher", small_ckpt, "--ckpt", lite_ckpt)
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
