"""`mam-bench`'s job: engines beside PyTorch and the stock export, in one run."""

import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from export import parity, probes
from export.job import reference_maps
from mamnet import checkpoint, pretrained
from mamnet.network import MMN
from runtime import Engine, InputError
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec

from .baselines import baselines
from .contenders import Contender
from .machine import describe_machine, peak_tmacs
from .macs import deployed_gmacs, reference_gmacs
from .measure import peak_megabytes, take_turns

FORMAT = 1
PUBLISHED = {
    "hardware": "i9-10900X and RTX 2080 Ti",
    "backbone": "resnet101",
    "size": 288,
    "gmacs": 83,
    "ms": 40,
    "batched_fps": 164,
}


def benchmark(
    engines: Sequence[Path],
    ckpt: Path | None = None,
    batches: Sequence[int] = (1,),
    runs: int | None = None,
    device: str | None = None,
    compiled: bool = True,
    memory: bool = True,
    say: Callable[[str], None] = lambda message: None,
    backbone_file: Path | None = None,
) -> dict[str, Any]:
    """The content of `mam-bench --json`. Latency, memory and error are those of a single clip."""
    specs = []
    for path in engines:
        with Engine(path, device) as engine:
            specs.append(engine.spec)
            device = engine.device
    assert device
    if len({(spec.weights, spec.size) for spec in specs}) > 1:
        raise InputError("The engines differ in weights or size, so they share no baseline. Run them one by one.")
    if not all(1 <= batch <= 256 for batch in batches):
        raise InputError("A --batch is out of range. Give 1 to 256.")
    spec, network = specs[0], _network(engines[0], specs[0], ckpt, backbone_file)
    runs = runs or (10 if device == "cpu" else 200)
    ours = [
        Contender(str(path), "engine", path, device, s.precision, ours=True)
        for path, s in zip(engines, specs, strict=True)
    ]
    own_specs = {contender.name: s for contender, s in zip(ours, specs, strict=True)}
    for contender in [c for c in ours if c.path.suffix == ".pt2" and compiled and device != "cpu"]:
        ours.append(replace(contender, name=f"{contender.name} (Inductor)", kind="inductor"))
        own_specs[ours[-1].name] = own_specs[contender.name]
    stock_gmacs = reference_gmacs(spec.backbone, spec.size)
    rows: dict[str, dict[str, Any]] = {}

    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(network, saved := Path(folder, "reference.pth"))
        for batch in sorted({1, *batches}):
            say(f"Preparing the baselines for a batch of {batch}.")
            precisions = {s.precision for s in specs}
            field = ours + baselines(network, Spec(spec.size, batch), precisions, device, compiled, saved, say)
            clips = np.stack([probes.scene(spec.size, seed) for seed in range(batch)])
            say(f"Timing {runs} runs each.")
            with ExitStack() as stack:
                runners = [stack.enter_context(contender.open(clips)) for contender in field]
                times = take_turns(runners, runs)
                reference = reference_maps(network, clips, motion=False) if batch == 1 else None
                for contender, runner, (host, compute) in zip(field, runners, times, strict=True):
                    if reference:
                        own = own_specs.get(contender.name)
                        error = parity.compare({"saliency": runner.maps()}, reference)
                        rows[contender.name] = {
                            "name": contender.name, "ours": contender.ours, "library": runner.library,
                            "precision": contender.precision, "gmacs": deployed_gmacs(own) if own else stock_gmacs,
                            "host_to_host": asdict(host), "compute": compute and asdict(compute), "fps": {},
                            "error": asdict(error), "parity": error.within(own) if own else None,
                            "peak_memory_mb": None,
                        }  # fmt: skip
                    rows[contender.name]["fps"][str(batch)] = 1000 * batch * CLIP_FRAMES / host.median_ms
            if batch == 1 and memory:
                say("Measuring memory.")
                for contender in field:
                    rows[contender.name]["peak_memory_mb"] = peak_megabytes(contender, clips)
    return {
        "mam_vsod_benchmark": FORMAT,
        **describe_machine(device),
        "device": device,
        "backbone": spec.backbone,
        "size": spec.size,
        "runs": runs,
        "peak_tmacs": peak_tmacs(device) if device != "cpu" and torch.cuda.is_available() else None,
        "rows": list(rows.values()),
        "published": PUBLISHED,
    }


def _network(engine: Path, spec: Spec, ckpt: Path | None, backbone_file: Path | None) -> MMN:
    """From `ckpt`, or else from the checkpoint that the export's report names, or else the starter."""
    if ckpt is None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            ckpt = engine.parent / json.loads(engine.with_name("model.json").read_bytes())["checkpoint"]
        if (ckpt and not ckpt.is_file()) or (ckpt is None and spec.backbone != "resnet50"):
            raise InputError(f"The checkpoint that {engine} was made from is not at hand. Give it as --ckpt.")
    network = pretrained.load_network(ckpt, backbone_file)
    if not checkpoint.digest(checkpoint.state_of(network)).startswith(spec.weights):
        raise InputError(f"{engine} was not made from {ckpt or 'the starter weights'}. Give its checkpoint as --ckpt.")
    return network
