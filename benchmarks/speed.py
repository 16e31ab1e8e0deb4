"""`mam-bench`: time our engines and the baselines in one run.

The baselines are PyTorch, and the files that standard tools export. Each engine or baseline is a contender, and gets
one row in the result.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calibration.reporter import Reporter
from export.report import find_checkpoint
from mamnet import checkpoint, pretrained
from mamnet.base import Network
from runtime import Engine, InputError
from runtime.backends import Library
from runtime.backends.opening import open_unverified
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec

from .baselines import StockExport, baselines, stock_network
from .contenders import Contender, Runner, cause_of
from .measure import Timing, describe_machine, measure_in_new_process, peak_tmacs, take_turns
from .reference import deployed_gmacs, parameters, reference_gmacs
from .verify import Verifier, synthetic_clips

FORMAT = 1  # This is the version of the JSON result.
LARGEST_BATCH = 256
CPU_RUNS = 10
GPU_RUNS = 200
SHIPPED_WEIGHTS = {"dinov2-small": pretrained.LITE, "resnet50": pretrained.STARTER}  # The keys are backbones.
# These figures are quoted from the MMN-VSOD paper.
PUBLISHED = {
    "hardware": "i9-10900X and RTX 2080 Ti",
    "backbone": "resnet101",
    "size": 288,
    "s_measure": 0.897,
    "model_mib": 194,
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
    library: Library | None = None,
    bars: bool = False,
) -> dict[str, Any]:
    """Time engines beside the baselines, and compare every contender's maps with PyTorch's.

    Args:
        engines: Engine files that were exported from one checkpoint at one size.
        ckpt: That checkpoint. By default it is the file that model.json names, or else the shipped weights.
        batches: The batch sizes to measure FPS at. Latency and memory are always measured for one clip.
        runs: How many times to time each contender. The default is 10 on a CPU and 200 on a GPU.
        device: "cpu", "cuda" or "cuda:N". By default it is the device that `Engine` chooses for the first file.
        compiled: Whether to include torch.compile on a GPU. It tunes its kernels for minutes.
        memory: Whether to measure the time to open and the peak memory, in a new process for each row.
        say: A function that is called with a sentence at the start of each step.
        backbone_file: A local copy of the shipped weights' encoder, which avoids its download.
        library: "onnxruntime" or "openvino", to choose what runs the engines' ONNX files.
        bars: Whether to show progress bars on standard error.

    Returns:
        The content of `mam-bench --json`. If an engine's maps differ too much from PyTorch's, its `parity` is false.
    """
    specs, ours = [], []
    for path in engines:
        with Engine(open_unverified(Path(path), device, library=library)) as engine:
            spec, device = engine.spec, engine.device
        specs.append(spec)
        ours.append(
            Contender(str(path), "engine", path, device, spec.precision, spec.network, ours=True, library=library)
        )
    assert device
    if len({(spec.weights, spec.size) for spec in specs}) > 1:
        raise InputError("The engines differ in weights or size, so they share no baseline. Run them one by one.")
    if not all(1 <= batch <= LARGEST_BATCH for batch in batches):
        raise InputError(f"A --batch is out of range. Give 1 to {LARGEST_BATCH}.")
    size, precisions = specs[0].size, {spec.precision for spec in specs}
    runs = runs or (CPU_RUNS if device == "cpu" else GPU_RUNS)
    compiled = compiled and device != "cpu"
    if compiled:
        programs = [contender for contender in ours if contender.path.suffix == ".pt2"]
        ours += [replace(program, name=f"{program.name} (Inductor)", kind="compiled-engine") for program in programs]

    network = _load_network(engines[0], specs[0], ckpt, backbone_file)
    paper = stock_network(network)
    networks = {paper.name: paper, network.name: network}  # This has two entries only if the engines are lite.
    table = _Table(networks, size, Reporter(say, bars))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint_paths = {name: Path(folder, f"{name}.pth") for name in networks}
        for name in networks:
            checkpoint.save(networks[name], checkpoint_paths[name])
        for batch in sorted({1, *batches}):
            say(f"Preparing the baselines for a batch of {batch}.")
            clips = synthetic_clips(size, batch)
            contenders = list(ours)
            for name in networks:
                stock = StockExport(networks[name], checkpoint_paths[name], clips)
                contenders += baselines(stock, precisions, device, compiled)
            if compiled:
                # Clear torch.compile's cache. After too many input shapes, it would silently stop compiling.
                torch.compiler.reset()
            say(f"Timing {runs} runs each.")
            table.time(contenders, clips, runs)
            if batch == 1 and memory:
                say("Opening each in a process of its own.")
                table.measure_opening(contenders, clips)
    return {
        "mam_vsod_benchmark": FORMAT,
        **describe_machine(device),
        "device": device,
        "network": specs[0].network,
        "backbone": specs[0].backbone,
        "stock": {"backbone": paper.backbone, "seeded": paper is not network},
        "size": size,
        "runs": runs,
        "peak_tmacs": peak_tmacs(device),
        "rows": list(table.rows.values()),
        "not_run": table.not_run,
        "published": PUBLISHED,
    }


class _Table:
    """The results so far. A baseline that fails is listed in `not_run`, and the other contenders still run."""

    def __init__(self, networks: Mapping[str, Network], size: int, reporter: Reporter) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self.not_run: list[dict[str, Any]] = []
        self._reporter = reporter
        self._verifier = Verifier(networks, size)
        self._reference_specs = {name: Spec(size, network=name, backbone=networks[name].backbone) for name in networks}

    def time(self, contenders: list[Contender], clips: np.ndarray, runs: int) -> None:
        """Time the contenders on a batch of clips.

        Call this with a single clip first, which creates the rows. A larger batch only adds its FPS to those rows.
        """
        batch = len(clips)
        if batch > 1:
            contenders = self._with_rows(contenders)
        with ExitStack() as stack:
            runners = {}
            for contender in contenders:
                try:
                    runners[contender] = stack.enter_context(contender.open(clips))
                except Exception as error:  # The libraries' errors share no base class.
                    self._record_failure(contender, batch, error)
            timings = take_turns(list(runners.values()), runs, self._reporter)
            for contender, timing in zip(runners, timings, strict=True):
                if isinstance(timing, Exception):
                    self._record_failure(contender, batch, timing)
                    continue
                if batch == 1:
                    self.rows[contender.name] = self._row(contender, runners[contender], timing)
                self.rows[contender.name]["fps"][str(batch)] = 1000 * batch * CLIP_FRAMES / timing.host.median_ms

    def measure_opening(self, contenders: list[Contender], clips: np.ndarray) -> None:
        """Add each contender's time to open and its peak memory to its row."""
        for contender in self._reporter.track(self._with_rows(contenders), "Processes"):
            try:
                self.rows[contender.name] |= measure_in_new_process(contender, clips)
            except Exception as error:
                self._reporter.say(f"The memory of {contender.name} was not measured. {cause_of(error)}")

    def _with_rows(self, contenders: list[Contender]) -> list[Contender]:
        return [contender for contender in contenders if contender.name in self.rows]

    def _row(self, contender: Contender, runner: Runner, timing: Timing) -> dict[str, Any]:
        spec = runner.engine.spec if contender.ours and runner.engine else self._reference_specs[contender.network]
        return {
            "name": contender.name,
            "ours": contender.ours,
            "network": contender.network,
            "library": runner.library,
            "precision": contender.precision,
            "allows_tf32": contender.allows_tf32,
            "model_mib": contender.path.stat().st_size / 2**20,
            "parameters": parameters(spec),
            "gmacs": deployed_gmacs(spec) if contender.ours else reference_gmacs(spec),
            "host_to_host": asdict(timing.host),
            "compute": asdict(timing.compute) if timing.compute else None,
            "fps": {},
            **self._verifier.verify(contender, runner),
            "open_seconds": None,
            "peak_memory_mb": None,
        }

    def _record_failure(self, contender: Contender, batch: int, error: Exception) -> None:
        # The user asked for this engine, so the benchmark is pointless without it.
        if contender.ours and contender.kind == "engine":
            raise error
        self.not_run.append({"name": contender.name, "batch": batch, "cause": cause_of(error)})


def _load_network(engine: Path, spec: Spec, ckpt: Path | None, backbone_file: Path | None) -> Network:
    """Load `ckpt`, or else the checkpoint that the export's model.json names, or else the shipped weights."""
    if ckpt is None:
        named_ckpt = find_checkpoint(engine, spec)
        ckpt = named_ckpt or SHIPPED_WEIGHTS.get(spec.backbone)
        if ckpt is None or (named_ckpt and not named_ckpt.is_file()):
            raise InputError(f"The checkpoint that {engine} was made from cannot be found. Give it as --ckpt.")
    network = pretrained.load_network(ckpt, backbone_file)
    if not checkpoint.digest(checkpoint.state_of(network)).startswith(spec.weights):
        raise InputError(f"{engine} was not made from {ckpt}. Give its checkpoint as --ckpt.")
    return network
