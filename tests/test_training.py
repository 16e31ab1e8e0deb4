import math
import shutil
import socket
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from scipy.ndimage import gaussian_filter

from mamnet import checkpoint
from mamnet.labels import Label
from mamnet.training import loop
from mamnet.training.cli import main
from mamnet.training.data import load_data, validate
from mamnet.training.devices import Ranks
from mamnet.training.lite import LiteTraining
from mamnet.training.optimisation import lr_factor, make_optimisers, motion_loss, saliency_loss
from mamnet.training.paper import PaperBatches, PaperObjective, PaperTraining, collate
from mamnet.training.recipe import RECIPES, Settings
from mamnet.training.state import checksum_data
from runtime import InputError
from runtime.command import progress_bar

from .helpers import BIN, ball, fails, invoke, noise, python, reference, write_data_set, write_image

QUIET = progress_bar(quiet=True)


def test_losses_match_an_independent_numpy_implementation():
    rng = np.random.default_rng(0)
    p, y = rng.uniform(0.05, 0.95, (20, 24)), (rng.random((20, 24)) > 0.6).astype(float)

    def blur(image):
        return gaussian_filter(image, 1.5, mode="constant", radius=5)

    mp, my = blur(p), blur(y)
    ssim = (2 * mp * my + 1e-4) * (2 * (blur(p * y) - mp * my) + 9e-4)
    ssim /= (mp**2 + my**2 + 1e-4) * (blur(p * p) - mp**2 + blur(y * y) - my**2 + 9e-4)
    bce = -(y * np.log(p) + (1 - y) * np.log(1 - p)).mean()
    iou = ((p * y).sum() + 1) / ((p + y - p * y).sum() + 1)
    logits, label = (torch.tensor(x, dtype=torch.float32)[None, None] for x in (np.log(p / (1 - p)), y))
    assert saliency_loss(logits, label).item() == pytest.approx(bce + 2 - ssim.mean() - iou, abs=1e-5)
    assert saliency_loss(torch.full_like(label, -30), label * 0).item() == pytest.approx(0, abs=1e-5)
    first, second = torch.tensor([0.0, 0, 1, 1]), torch.tensor([0.0, 1, 0.5, 1])
    assert motion_loss(math.log(3) * torch.tensor([-1.0, 1, 1, -1]), first, second) == pytest.approx(math.log(4 / 3))


@pytest.mark.parametrize("seed", range(3))
def test_ignored_pixels_count_in_the_losses_as_if_they_were_cropped_away(seed):
    torch.manual_seed(seed)
    logits, weights = torch.randn(2, 1, 24, 32), 1 + torch.rand(2, 1, 24, 32)
    first, second = torch.rand(2, 2, 1, 24, 32).round()
    columns = torch.arange(32).expand_as(logits)
    left, right = (columns < 20 + seed).float(), (columns >= 5).float()
    kept, both = np.s_[..., : 20 + seed], np.s_[..., 5 : 20 + seed]
    torch.testing.assert_close(
        saliency_loss(logits, first, weights=weights, counted=left),
        saliency_loss(logits[kept], first[kept], weights=weights[kept]),
    )
    torch.testing.assert_close(
        motion_loss(logits, first, second, left, right), motion_loss(logits[both], first[both], second[both])
    )
    assert saliency_loss(logits, first, counted=0 * left) == motion_loss(logits, first, second, 0 * left, right) == 0


@pytest.mark.parametrize("recipe", ["paper", "quick", "lite"])
def test_ignored_pixels_follow_the_augmentation_and_never_reach_the_loss(small_ckpt, lite_ckpt, tmp_path, recipe):
    for t in range(4):
        frame, ids = ball(3 * t)[0], ball(3 * t)[1] // 255
        frame[:, 30:60], ids[:, 30:60] = (0, 0, 255), 255  # A blue band that covers a part of the ball.
        for folder, image in (("Imgs", frame), ("GT_object_level", ids)):
            write_image(tmp_path / f"set/video/{folder}/{t}.png", image)
    settings = Settings(tmp_path, videos=(tmp_path / "set",), size=64, batch=1)
    data, ranks = load_data(settings, QUIET), Ranks(torch.device("cpu"))
    if recipe == "lite":
        training = LiteTraining(checkpoint.load(lite_ckpt), settings, ranks)
        training._encode = lambda frames: torch.ones(len(frames), 17, 1152)
    else:
        training = PaperTraining(checkpoint.load(small_ckpt), replace(settings, recipe=recipe), ranks)
    training.fill_cache(data, QUIET)
    batches = training.batches(data, training.stages[-1], (0,))
    for batch in (batches[step] for step in range(6)):
        is_blue = (batch.frames[..., 2].int() - batch.frames[..., :2].amax(-1) > 90) & (batch.frames[..., 1] < 80)
        assert batch.ignored[is_blue].all()
        assert (is_blue != batch.ignored).float().mean() < 0.1
    batch = next(batch for batch in (batches[step] for step in range(6)) if batch.ignored.any())
    objective = training.objective(training.stages[-1]).eval()
    with torch.no_grad():
        relabelled = batch._replace(labels=torch.where(batch.ignored, 255, batch.labels))
        assert objective(batch) == objective(relabelled) != objective(batch._replace(ignored=None))


def test_validation_leaves_out_ignored_pixels_and_labels_that_ignore_everything(tmp_path):
    write_data_set(tmp_path, videos=1, frames=4)
    for t, path in enumerate(sorted(tmp_path.glob("*/GT_object_level/*"))):
        ids = ball()[1] // 255
        ids[:, 64 if t else 0 :] = 255
        write_image(path, ids)
    data = load_data(Settings(tmp_path, videos=(tmp_path,)), QUIET)
    assert data.videos[0].labelled == [1, 2, 3]
    maps = torch.from_numpy(ids > 0).float().expand(4, -1, -1)
    assert validate(lambda clip: maps, data.videos, 64, torch.device("cpu")).mae == 0


def test_the_default_recipe_matches_the_paper(small_ckpt, tmp_path):
    settings, paper = Settings(tmp_path, videos=(tmp_path,)), RECIPES["paper"]
    assert [(s.frames, s.batch, s.epochs) for s in settings.stages()] == [(1, 18, 16), (4, 4, 12)]
    (adam,) = make_optimisers(checkpoint.load(small_ckpt), paper, paper.lr)
    assert [group["lr"] for group in adam.param_groups] == pytest.approx([1e-5, 1e-4])
    assert [lr_factor(paper, epoch, 0.5) for epoch in (0, 7.9, 8, 15.9)] == [1, 1, 0.5, 0.5]


@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_training_runs_the_reference_network(small_ckpt, frozen):
    clips = [noise(length, 64, 64, seed=length) for length in (4, 1, 3)]
    batch = collate([(clip, [Label(frame[..., 0]) for frame in clip], [True] * len(clip)) for clip in clips])
    maps = PaperObjective(checkpoint.load(small_ckpt), 64, 1, frozen).eval().predict(batch)
    np.testing.assert_allclose(
        maps, np.concatenate([reference(small_ckpt, clip[None])[0] for clip in clips]), atol=1e-4
    )
    assert batch.pairs.tolist() == [1, 6]


@pytest.mark.parametrize("strong", [False, True])
def test_augmentation_moves_frames_and_labels_together(data_set, tmp_path, strong):
    settings = Settings(tmp_path, videos=(data_set,))
    batches = PaperBatches(
        load_data(settings, QUIET), settings.stages()[1], 64, strong, (0,), Ranks(torch.device("cpu"))
    )
    sides, directions = set(), set()
    for step in range(5):
        batch = batches[step]
        frames, labels = batch.frames.int(), batch.labels > 128
        assert ((frames[..., 0] - frames[..., 1] > 45) != labels).float().mean() < 0.02
        for clip in labels.unflatten(0, (4, 4)):
            first, last = (clip[t].nonzero()[:, 1].float().mean() for t in (0, 3))
            sides.add(bool(first > 32))
            directions.add(bool(first > 32) == bool(last > first))
    assert sides == directions == {False, True}


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("imagenet") / "r18.pth"
    torch.save(torchvision.models.resnet18().state_dict(), path)
    return path


@pytest.mark.parametrize(
    "options",
    [{"lr": 1e-3, "epochs": 0.5, "batch": 2}, {"recipe": "quick", "freeze_backbone": True, "epochs": 0.5, "batch": 2}],
)
def test_a_run_lowers_the_loss_and_resumes_to_the_same_state(data_set, imagenet, tmp_path, monkeypatch, options):
    whole = Settings(
        tmp_path / "whole",
        videos=(data_set,),
        backbone="resnet18",
        backbone_file=imagenet,
        size=64,
        holdout=0.25,
        **options,
    )
    history = []
    best = checkpoint.read_state(loop.train(whole, lambda step: history.append(step.loss)))
    assert np.mean(history[4:6]) < 0.85 * history[0]
    moved = not torch.equal(best["encoder.conv1.weight"], torch.load(imagenet)["conv1.weight"])
    assert moved != whole.freeze_backbone
    assert set(torch.load(tmp_path / "whole/best.pth")) == set(
        checkpoint.state_of(checkpoint.load(tmp_path / "whole/best.pth"))
    )

    def interrupt(step):
        monkeypatch.setattr(loop, "SAVE_SECONDS", 0 if step.position.total_steps == 6 else 1e9)
        if step.position.total_steps == 8:
            raise KeyboardInterrupt

    resumed, rest = replace(whole, out=tmp_path / "resumed"), []
    with pytest.raises(KeyboardInterrupt):
        loop.train(resumed, interrupt)
    assert checkpoint.digest(
        checkpoint.read_state(loop.train(resumed, lambda step: rest.append(step.loss)))
    ) == checkpoint.digest(best)
    assert rest == history[7:]
    with pytest.raises(InputError, match="--seed 0, not 1"):
        loop.train(replace(resumed, seed=1))


def test_a_time_budget_ends_a_fine_tuning_with_a_checkpoint_and_a_log(data_set, small_ckpt, tmp_path):
    arguments = ["--ckpt", small_ckpt, "--stage", 2, "--size", 64, "--batch", 1, "--epochs", 1e5, "--minutes", 0.01]
    assert invoke(main, "--videos", data_set, data_set / "video0", "--out", tmp_path, *arguments).exit_code == 0
    assert checkpoint.load(tmp_path / "best.pth").motion_head
    assert list((tmp_path / "log").glob("events.out.tfevents.*"))


def test_two_ranks_train_one_network(data_set, imagenet, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [BIN / "torchrun", *f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --no-python".split()]
    arguments = ["--videos", data_set, "--out", tmp_path, "--backbone", "resnet18", "--backbone-file", imagenet]
    arguments += "--size 64 --batch 2 --epochs 0.5 --recipe quick --freeze-backbone --holdout 0.25".split()
    command = ["env", "GLOO_SOCKET_IFNAME=lo", "CUDA_VISIBLE_DEVICES=", *launch, BIN / "mam-train", *arguments]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Training on") == 1
    position = torch.load(tmp_path / "state.pt")["position"]
    assert (position["total_steps"], position["total_frames"]) == (3 + 3 * 3, 3 * 4 + 9 * 12)
    assert checkpoint.load(tmp_path / "best.pth").backbone == "resnet18"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "masks/1.png").unlink(), "have no mask"),
        (lambda root: (root / "images/1.png").unlink(), "has no frame"),
        (lambda root: (root / "images/1.png").write_bytes(b"junk"), "not a readable image"),
        (lambda root: write_image(root / "masks/1.png", ball()[1].T.copy()), "in the frame's shape"),
        (lambda root: [write_image(root / f"masks/{t}.png", ball()[1] * 0) for t in range(2)], "Every mask is empty"),
        (lambda root: [shutil.rmtree(folder) for folder in root.iterdir()], "holds no data set"),
    ],
)
def test_bad_data_is_refused_before_training(tmp_path, damage, message):
    for t in range(2):
        for folder, image in zip(("images", "masks"), ball(t), strict=True):
            write_image(tmp_path / "set" / folder / f"{t}.png", image)
    damage(tmp_path / "set")
    assert message in fails(main, "--images", tmp_path / "set", "--out", tmp_path / "out")


def test_sparse_and_empty_labels_are_counted(data_set, tmp_path):
    root = shutil.copytree(data_set, tmp_path / "set")
    (root / "video0/GT_object_level/00001.png").unlink()
    write_image(root / "video1/GT_object_level/00001.png", ball()[1] * 0)
    summary = load_data(Settings(tmp_path, videos=(root,)), QUIET).summary()
    assert "1 without a label" in summary
    assert "1 empty masks" in summary


@pytest.mark.parametrize(
    "options", [["--seed", -1], ["--epochs", "inf"], ["--lr", "nan"], ["--holdout", 1], ["--stage", 2]]
)
def test_a_bad_option_is_bad_usage(tmp_path, options):
    result = invoke(main, "--images", tmp_path, "--out", tmp_path / "out", *options)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1), result.output


def test_without_its_packages_the_command_names_the_train_extra(tmp_path):
    code, absent = "from mamnet.training.cli import main; main()", ["torch", "tensorboard", "py_sod_metrics"]
    assert "Install the train extra" in python(code, "--videos", tmp_path, "--out", tmp_path, without=absent).stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write_image(root / "video0/Imgs/00001.png", ball(9)[0]),
        lambda root: write_image(root / "video1/GT_object_level/00000.png", ball(9)[1]),
        lambda root: (root / "video0/GT_object_level/00001.png").unlink(),
        lambda root: shutil.rmtree(root / "video1"),
        lambda root: shutil.copytree(root / "video1", root / "video2"),
    ],
)
def test_the_data_checksum_survives_a_copy_but_no_change(tmp_path, change):
    def checksum(name, option="videos"):
        return checksum_data(Settings(tmp_path, **{option: (tmp_path / name,)}), None, QUIET)

    write_data_set(tmp_path / "set", videos=2, frames=2)
    shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copyfile)
    assert checksum("set") == checksum("copy") != checksum("copy", "images")
    change(tmp_path / "copy")
    assert checksum("set") != checksum("copy")


def test_a_new_run_never_replaces_a_checkpoint(data_set, tmp_path):
    (tmp_path / "best.pth").write_bytes(b"weeks of work")
    assert "would replace" in fails(main, "--videos", data_set, "--out", tmp_path)
