"""Write <version>.tar.xz: files that a release made, the results that it gave for them, and its manual.

Run it with the release's own code, which is commit 5748ef1 for 0.1.0 and c475e0e for 0.2.0. In the project's folder:
    mkdir /tmp/release && git archive c475e0e | tar x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/releases/make.py /tmp/release-files

The data is synthetic, and nothing is downloaded. The networks have their full size, but only four channels of each
layer have weights, which are random. The rest are zero, so a gigabyte of files compresses to about a megabyte.
"""

import configparser
import json
import lzma
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

import runtime
from export.options import Options
from export.pipeline import export_model
from mamnet import checkpoint
from mamnet.network import MMN
from mamnet.training import loop
from mamnet.training.recipe import Settings
from tests.helpers import ball, write_data_set

RELEASE = Path(runtime.__file__).parents[1]
ARCHIVES = Path(__file__).resolve().parent
LIVE_CHANNELS = 4
SIZE = 64
STEPS_BEFORE_THE_STOP = 3

EXPORTS = {
    "fp32": {"motion": True, "max_batch": 2},
    "fp16": {"fp16": True},
    "int8": {"int8": True, "calib": ["videos"], "tolerance": 1},
    "shared": {"share_deep": 4, "calib": ["videos"], "tolerance": 1},
    "stream": {"stream": True, "motion": True},
    "torch": {"backend": "torch"},
}
LITE_EXPORTS = {
    "lite-clip": {"ckpt": "lite.pth", "fp16": True},
    "lite-stream": {"ckpt": "lite.pth", "stream": True, "motion": True},
}
RUNS = {
    "paper": {"stage": 2, "epochs": 0.6, "lr": 3e-3, "holdout": 0.1},
    "quick": {"stage": 2, "epochs": 0.4, "recipe": "quick", "freeze_backbone": True, "holdout": 0.4},
    "lite": {"epochs": 0.2, "holdout": 0.4},
}


def release_version():
    config = configparser.ConfigParser()
    config.read(RELEASE / "setup.cfg")
    return config["metadata"]["version"]


@torch.no_grad()
def make_sparse(network, frames, group_size):
    """Give random weights to the first channels of each layer, and zeros to the rest.

    `group_size(name)` is the period at which live channels recur in that layer's input, if it joins several tensors.
    """
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            inputs = torch.arange(module.weight.shape[1])
            is_dead = inputs % (group_size(name) or len(inputs)) >= LIVE_CHANNELS
            module.weight.normal_()[:, is_dead] = 0
            module.weight /= module.weight[0].norm()
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.bias.fill_(0.5)
            module.train()
        for tensor in module.parameters(recurse=False):
            if tensor.ndim:
                tensor[LIVE_CHANNELS:] = 0
    for call in (network, network.motion):  # This sets BatchNorm's statistics, so that the maps are not flat.
        call(torch.from_numpy(frames)[None])
    return network.eval()


def sparse_paper_network(frames):
    def group_size(name):
        return 64 if name.startswith(("decoder", "astm.reduce")) or "head" in name else None

    torch.manual_seed(0)
    return make_sparse(MMN("resnet18", motion=True), frames, group_size)


@torch.no_grad()
def sparse_lite_network(frames):
    from mamnet.lite.network import Lite  # 0.1.0 has no such module.

    def group_size(name):
        return 16 if name.startswith(("decoder", "memory.reduce", "selector.reduce", "motion_head")) else None

    torch.manual_seed(0)
    network = Lite(motion=True)
    network.deep.vit.pos_embed[..., LIVE_CHANNELS:] = 0
    network.selector.places[:, LIVE_CHANNELS:] = 0
    for name, tensor in network.named_parameters():
        if name.endswith("gamma"):  # DINOv2 scales each block's output by this, which starts near zero.
            tensor.fill_(0.25)
    make_sparse(network, frames, group_size)
    for module in network.modules():
        if getattr(module, "qkv", None):  # So far only the queries have weights. Give the keys and values some too.
            module.qkv.weight.unflatten(0, (3, -1))[1:, :LIVE_CHANNELS, :LIVE_CHANNELS].normal_(std=0.05)
    return network


def save_results(path, frames):
    """Save the engine's metadata, and every seventh row and column of its maps."""
    with runtime.Engine(path, "cpu") as engine:
        results = {"clip": engine(frames[:4]), "stream": np.stack(list(engine.stream(frames)))}
        if engine.spec.motion:
            results["motion"] = engine.motion(frames[:4])
        spec = json.dumps(asdict(engine.spec))
    np.savez(f"{path}.npz", spec=spec, **{name: maps[:, ::7, ::7] for name, maps in results.items()})


def stop_and_resume(name, ckpt):
    """Keep the state of an interrupted training run, and the losses with which a copy of it continued."""

    def stop(step):
        if step.position.total_steps == STEPS_BEFORE_THE_STOP:
            raise KeyboardInterrupt

    options = {**RUNS[name], "size": SIZE, "batch": 2}
    paths = {"videos": (Path("videos"),), "ckpt": Path(ckpt)}
    loop.SAVE_SECONDS = 0
    with suppress(KeyboardInterrupt):
        loop.train(Settings(Path(name), **paths, **options), stop)
    losses = []
    loop.train(Settings(shutil.copytree(name, Path("copy")), **paths, **options), lambda step: losses.append(step.loss))
    shutil.rmtree("copy")
    Path(f"{name}.json").write_text(json.dumps({"options": options, "losses": losses}))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(folder):
    version = release_version()
    has_lite = version != "0.1.0"
    folder.mkdir()
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    torch.cpu.get_capabilities = dict  # Train in FP32 even on a CPU with bfloat16, as the tests do.
    write_data_set(Path("videos"), videos=3, frames=8)
    frames = np.stack([ball(3 * t, SIZE, SIZE)[0] for t in range(6)])
    np.save("frames.npy", frames)

    checkpoint.save(sparse_paper_network(frames), "best.pth")
    if has_lite:
        checkpoint.save(sparse_lite_network(frames), "lite.pth")
        stop_and_resume("lite", "lite.pth")
    else:  # Resuming this run takes long, so only the first release stores it.
        stop_and_resume("paper", "best.pth")
    stop_and_resume("quick", "best.pth")
    for name, options in (LITE_EXPORTS | EXPORTS if has_lite else EXPORTS).items():
        export_model(Options(**{"ckpt": "best.pth", "out": name, "size": SIZE, "backend": "onnx"} | options))
        Path(name, "model.worst.png").unlink(missing_ok=True)
        for path in [*Path(name).glob("*.onnx"), *Path(name).glob("*.pt2")]:
            save_results(path, frames)

    shutil.copytree(RELEASE / "examples", "examples")
    shutil.copytree(RELEASE / "docs", "manual", ignore=shutil.ignore_patterns("results", "*.png", "*.jpg"))
    shutil.copy(RELEASE / "README.md", "manual")
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 2**27, "nice_len": 273}]
    with (
        lzma.open(ARCHIVES / f"{version}.tar.xz", "wb", filters=filters) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        archive.add(".", filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
