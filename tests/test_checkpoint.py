import argparse
import collections
import datetime
import os
import resource
import shutil
import socket
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from mamnet import checkpoint, pretrained
from runtime import InputError

from .helpers import seeded_state


@pytest.fixture(scope="module")
def state():
    return seeded_state("resnet18")


class AttributeDict(dict):
    pass


def extras():
    """What training scripts keep beside the weights."""
    return {
        "best": np.float64(0.9),
        "history": np.arange(3.0),
        "args": argparse.Namespace(lr=1, out=Path("runs"), data=PureWindowsPath("C:/data")),
        "hyper_parameters": AttributeDict(size=288),
        "counts": collections.defaultdict(list, a=[1]),
        "losses": collections.deque([1.0, 2.0]),
        "when": datetime.datetime(2024, 1, 1),
        "optimizer": {"state": {0: {"exp_avg": torch.zeros(2)}}},
        "loss": torch.tensor(0.1),
    }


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
        lambda state, path: torch.save(
            {"state_dict": prefixed(state, "model.") | {"loss.weight": torch.ones(1)}}, path
        ),
        lambda state, path: torch.save(extras() | {"net": prefixed(state, "a.encoder.module.")}, path),
        lambda state, path: torch.save(extras() | {"model": state}, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save(state | {"best": torch.tensor(0.9), "epoch": 3}, path),
        lambda state, path: torch.save({"model": None, "ema": state}, path),
        lambda state, path: torch.save(AttributeDict(run={"weights": state}), path),
        lambda state, path: torch.save((state, {"lr": 1}, 7), path),
        lambda state, path: torch.save(prefixed(state, "module.") | {"n_averaged": torch.tensor(3)}, path),
        lambda state, path: torch.save({k.replace("encoder.", "encoder.module."): v for k, v in state.items()}, path),
    ],
)
def test_every_way_of_saving_gives_the_same_weights(state, tmp_path, save):
    save(state, tmp_path / "wéights [1].pt")
    loaded = checkpoint.state_of(checkpoint.load(tmp_path / "wéights [1].pt"))
    assert checkpoint.digest(loaded) == checkpoint.digest(state)


@pytest.mark.parametrize(
    ("both", "words"),
    [
        (lambda model, average: {"ema": average, "net": model}, "under 'net', and not 'ema'"),
        (lambda model, average: {"backup": average, "model": model}, "under 'model', and not 'backup'"),
        (
            lambda model, average: prefixed(average, "ema_model.") | prefixed(model, "net."),
            "'net.', and not 'ema_model.'",
        ),
        (lambda model, average: model | prefixed(average, "swa."), "the top level, and not 'swa.'"),
    ],
)
def test_a_model_is_preferred_to_its_moving_average_with_a_warning(state, tmp_path, caplog, both, words):
    torch.save(both(state, {key: value * 2 for key, value in state.items()}), tmp_path / "both.pth")
    assert checkpoint.digest(checkpoint.read_state(tmp_path / "both.pth")) == checkpoint.digest(state)
    assert words in caplog.text


@pytest.mark.parametrize("backbone", ["resnet18", "resnet34", "resnet50"])
def test_the_backbone_is_inferred_from_the_keys(backbone):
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
        (lambda s: torch.nn.Linear(1, 1), "pickled code"),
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
def test_the_error_says_what_a_file_is_if_not_a_checkpoint(tmp_path, content, message):
    (tmp_path / "best.pth").write_bytes(content)
    with pytest.raises(InputError, match=message):
        checkpoint.load(tmp_path / "best.pth")


def test_the_non_commercial_flag_is_saved_as_metadata_and_adds_no_key(state, tmp_path):
    network = checkpoint.from_state(state, "x")
    assert not network.non_commercial
    network.non_commercial = True
    path = tmp_path / "best.pth"
    checkpoint.save(network, path)
    assert checkpoint.load(path).non_commercial
    saved = torch.load(path)
    assert saved.keys() == state.keys()
    saved._metadata = None  # This happens when a script copies it with getattr(old, "_metadata", None).
    torch.save(saved, path)
    assert not checkpoint.load(path).non_commercial


def test_a_newer_pickle_protocol_is_named_in_the_error(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "new.pth", pickle_protocol=4)
    with pytest.raises(InputError, match="pickle protocol 4"):
        checkpoint.load(tmp_path / "new.pth")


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


def test_pickled_code_beside_the_weights_is_skipped_and_not_run(state, tmp_path):
    class CopiesAFile:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "ran"))

    torch.save({"model": state, "hook": CopiesAFile()}, tmp_path / "code.pth")
    allowed = set(torch.serialization.get_safe_globals())
    assert checkpoint.load(tmp_path / "code.pth").backbone == "resnet18"
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_full_disk_is_an_ordinary_error_and_keeps_the_earlier_checkpoint(small_ckpt, tmp_path):
    network, limits = checkpoint.load(small_ckpt), resource.getrlimit(resource.RLIMIT_FSIZE)
    path = tmp_path / "best.pth"
    path.write_bytes(b"earlier")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            checkpoint.save(network, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.fixture
def network_attempts(monkeypatch):
    """Block all sockets, and return the list of attempts. Libraries may swallow the error, so tests check the list."""
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("The test has blocked the network.")

    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "connect_ex")):
        monkeypatch.setattr(owner, name, refuse)
    return attempts


@pytest.fixture
def hub_encoder(tmp_path, monkeypatch, network_attempts):
    """Return a tiny encoder, and a function that puts it into an empty Hugging Face cache as a download would."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    weights = {"weight": torch.arange(3.0)}
    encoder = replace(pretrained.DINOV2, repository="test/tiny", digest=checkpoint.digest(weights))

    def add_to_cache():
        path = tmp_path / "models--test--tiny/snapshots" / encoder.revision / "model.safetensors"
        path.parent.mkdir(parents=True)
        safetensors.torch.save_file(weights, path)
        return str(path)

    return encoder, add_to_cache


def test_a_cached_encoder_is_loaded_without_using_the_network(hub_encoder, network_attempts, monkeypatch, capsys):
    encoder, add_to_cache = hub_encoder
    add_to_cache()
    # The real function makes its request for a cached file only once a day, so blocked sockets alone could miss it.
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("It started a download."))
    assert encoder.load()["weight"].tolist() == [0, 1, 2]
    assert (network_attempts, capsys.readouterr().err) == ([], "")


def test_a_download_is_announced_on_standard_error_before_it_starts(hub_encoder, monkeypatch, capsys):
    encoder, add_to_cache = hub_encoder
    printed = []

    def download(*arguments, **options):
        printed.append(capsys.readouterr())
        return add_to_cache()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert encoder.load(option="--shallow-file")["weight"].tolist() == [0, 1, 2]
    ((out, err),) = printed
    assert out == ""
    assert err.startswith(f"Downloading https://huggingface.co/test/tiny/resolve/{encoder.revision}/model.safetensors")
    assert "--shallow-file" in err
