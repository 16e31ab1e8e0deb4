import os

import pytest
import safetensors.torch
import torch

from mamnet import checkpoint
from runtime import InputError

from .helpers import seeded_state


@pytest.fixture(scope="module")
def state():
    return seeded_state("resnet18")


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: torch.save({"model_state_dict": prefixed(state, "module."), "epoch": 3}, path),
        lambda state, path: torch.save({"state_dict": prefixed(state, "_orig_mod.module.")}, path),
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({k: v.double() for k, v in state.items() if "tracked" not in k}, path),
        lambda state, path: safetensors.torch.save_file(prefixed(state, "module._orig_mod."), path),
    ],
)
def test_every_way_of_saving_gives_the_same_weights(state, tmp_path, save):
    save(state, tmp_path / "wéights [1].pt")
    loaded = checkpoint.state_of(checkpoint.load(tmp_path / "wéights [1].pt"))
    assert checkpoint.digest(loaded) == checkpoint.digest(state)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet34", "resnet50"])
def test_keys_tell_the_backbone(backbone):
    network = checkpoint.from_state(seeded_state(backbone, motion=False), "x")
    assert (network.backbone, network.motion_head) == (backbone, None)
    assert network(torch.zeros(2, 3, 32, 32, 3, dtype=torch.uint8)).shape == (2, 3, 32, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "motion.6.bias"}, r"1 missing \(first motion.6.bias"),
        (lambda s: s | {"extra": torch.zeros(1)}, r"1 unexpected \(first extra"),
        (lambda s: s | {"motion.6.bias": torch.zeros(2)}, "1 of the wrong shape"),
        (lambda s: s | {"motion.6.bias": torch.tensor([torch.nan])}, "NaN.* in motion.6.bias"),
        (lambda s: s | {"encoder.bn1.running_var": -torch.ones(64)}, "impossible values"),
        (lambda s: {"conv1.weight": torch.zeros(1)}, "not an MMN-VSOD checkpoint"),
        (lambda s: [1, 2], "holds no state dict"),
    ],
)
def test_loading_is_strict(state, tmp_path, change, message):
    torch.save(change(state), tmp_path / "bad.pth")
    with pytest.raises(InputError, match=message):
        checkpoint.load(tmp_path / "bad.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (b"plain words", "not a checkpoint"),
        (b"\n<!DOCTYPE html><title>Google Drive</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b'\xff\0\0\0\0\0\0\0{"cut', "truncated"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "best.pth").write_bytes(content)
    with pytest.raises(InputError, match=message):
        checkpoint.load(tmp_path / "best.pth")


def test_a_truncated_checkpoint_is_refused(small_ckpt, tmp_path):
    (tmp_path / "cut.pth").write_bytes(small_ckpt.read_bytes()[:5_000_000])
    with pytest.raises(InputError, match="truncated"):
        checkpoint.load(tmp_path / "cut.pth")


def test_pickled_code_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model_state_dict": MakesAFolder()}, tmp_path / "code.pth")
    with pytest.raises(InputError, match="pickled code"):
        checkpoint.load(tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()
