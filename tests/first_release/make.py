"""Write files.tar.xz: files that the first release made, the results that it gave for them, and its manual.

Usage, in the project's folder:
    mkdir /tmp/first && git archive 5748ef1 | tar x -C /tmp/first
    PYTHONPATH=/tmp/first python tests/first_release/make.py /tmp/first-files

The network is a whole ResNet-18 one, but all except four channels of each layer are zero. They stay zero in training,
so half a gigabyte of files packs into a few hundred kilobytes.
"""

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
ARCHIVE = Path(__file__).resolve().with_name("files.tar.xz")
LIVE_CHANNELS, SIZE = 4, 64
STEPS_BEFORE_THE_STOP = 3

EXPORTS = {
    "fp32": {"motion": True, "max_batch": 2},
    "fp16": {"fp16": True},
    "int8": {"int8": True, "calib": ["videos"], "tolerance": 1},
    "shared": {"share_deep": 4, "calib": ["videos"], "tolerance": 1},
    "stream": {"stream": True, "motion": True},
    "torch": {"backend": "torch"},
}
RUNS = {
    "paper": {"epochs": 0.6, "batch": 2, "lr": 3e-3, "holdout": 0.1},
    "quick": {"epochs": 0.4, "batch": 2, "recipe": "quick", "freeze_backbone": True, "holdout": 0.4},
}


@torch.no_grad()
def sparse_network(frames):
    torch.manual_seed(0)
    network = MMN("resnet18", motion=True)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            inputs = torch.arange(module.weight.shape[1])
            takes_joined_maps = name.startswith(("decoder", "astm.reduce")) or "head" in name
            is_dead = (inputs % 64 if takes_joined_maps else inputs) >= LIVE_CHANNELS
            module.weight.normal_()[:, is_dead] = 0
            module.weight /= module.weight[0].norm()
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.bias.fill_(0.5)
        for tensor in module.parameters(recurse=False):
            tensor[LIVE_CHANNELS:] = 0
    for call in (network, network.motion):  # This sets BatchNorm's statistics, so that the maps are not flat.
        call(torch.from_numpy(frames)[None])
    return network.eval()


def results_of(path, frames):
    with runtime.Engine(path, "cpu") as engine:
        results = {"clip": engine(frames[:4]), "stream": np.stack(list(engine.stream(frames)))}
        if engine.spec.motion:
            results["motion"] = engine.motion(frames[:4])
        spec = json.dumps(asdict(engine.spec))
    np.savez(f"{path}.npz", spec=spec, **{name: maps[:, ::7, ::7] for name, maps in results.items()})


def stop_and_resume(name, options):
    """Keep the state of a stopped run, and the losses with which a copy of it went on."""

    def stop(step):
        if step.position.total_steps == STEPS_BEFORE_THE_STOP:
            raise KeyboardInterrupt

    options |= {"size": SIZE, "stage": 2}
    paths = {"videos": (Path("videos"),), "ckpt": Path("best.pth")}
    loop.SAVE_SECONDS, losses = 0, []
    with suppress(KeyboardInterrupt):
        loop.train(Settings(Path(name), **paths, **options), stop)
    loop.train(Settings(shutil.copytree(name, Path("copy")), **paths, **options), lambda step: losses.append(step.loss))
    shutil.rmtree("copy")
    Path(f"{name}.json").write_text(json.dumps({"options": options, "losses": losses}))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    write_data_set(Path("videos"), videos=3, frames=8)
    np.save("frames.npy", frames := np.stack([ball(3 * t, SIZE, SIZE)[0] for t in range(6)]))
    checkpoint.save(sparse_network(frames), "best.pth")
    for name, options in EXPORTS.items():
        export_model(Options(**{"ckpt": "best.pth", "out": name, "size": SIZE, "backend": "onnx"} | options))
        Path(name, "model.worst.png").unlink(missing_ok=True)
        for path in [*Path(name).glob("*.onnx"), *Path(name).glob("*.pt2")]:
            results_of(path, frames)
    for name, options in RUNS.items():
        stop_and_resume(name, options)
    shutil.copytree(RELEASE / "examples", "examples")
    shutil.copytree(RELEASE / "docs", "manual", ignore=shutil.ignore_patterns("results", "*.png", "*.jpg"))
    shutil.copy(RELEASE / "README.md", "manual")
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 2**27, "nice_len": 273}]
    with lzma.open(ARCHIVE, "wb", filters=filters) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(".", filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
