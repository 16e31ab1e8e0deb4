"""`mam-bench`'s job: engines beside PyTorch and the stock export, in one run."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calibration.reporter import Reporter
from export import probes
from export.provenance import find_checkpoint
from mamnet import checkpoint, pretrained
from mamnet.base import Network
from runtime import Engine, InputError
from runtime.backends import Library
from runtime.clips import CLIP_FRAMES
from runtime.spec import Spec

from .baselines import baselines, stock_network
from .contenders import Contender, Runner, cause_of
from .machine import describe_machine, peak_tmacs
from .macs import deployed_gmacs, parameters, reference_gmacs
from .measure import Timing, start_afresh, take_turns
from .results_check import ResultsCheck

FORMAT = 1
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
    """The content of `mam-bench --json`. Latency and memory are those of a single clip."""
    specs, reporter = [], Reporter(say, bars)
    for path in engines:
        with Engine(path, device, library=library) as engine:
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
        Contender(str(path), "engine", path, device, s.precision, ours=True, library=library)
        for path, s in zip(engines, specs, strict=True)
    ]
    own_specs = {contender.name: s for contender, s in zip(ours, specs, strict=True)}
    for contender in [c for c in ours if c.path.suffix == ".pt2" and compiled and device != "cpu"]:
        ours.append(replace(contender, name=f"{contender.name} (Inductor)", kind="inductor"))
        own_specs[ours[-1].name] = own_specs[contender.name]
    stock = stock_network(network)
    stock_spec = Spec(spec.size, backbone=stock.backbone)
    table = _Table(ResultsCheck(network, spec.size, stock), own_specs, stock_spec, reporter)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(stock, saved := Path(folder, "reference.pth"))
        for batch in sorted({1, *batches}):
            say(f"Preparing the baselines for a batch of {batch}.")
            precisions = {s.precision for s in specs}
            entrants = ours + baselines(
                stock, replace(stock_spec, max_batch=batch), precisions, device, compiled, saved
            )
            clips = np.stack([probes.scene(spec.size, seed) for seed in range(batch)])
            if compiled and device != "cpu":
                torch.compiler.reset()  # After too many shapes, torch.compile would quietly run eagerly.
            say(f"Timing {runs} runs each.")
            table.time(entrants, clips, runs)
            if batch == 1 and memory:
                say("Opening each in a process of its own.")
                table.measure_starts(entrants, clips)
    return {
        "mam_vsod_benchmark": FORMAT,
        **describe_machine(device),
        "device": device,
        "network": spec.network,
        "backbone": spec.backbone,
        "stock": {"backbone": stock.backbone, "seeded": stock is not network},
        "size": spec.size,
        "runs": runs,
        "peak_tmacs": _peak(device),
        "rows": list(table.rows.values()),
        "not_run": table.not_run,
        "published": PUBLISHED,
    }


@dataclass
class _Table:
    """The rows so far. A baseline that fails costs only its own figures."""

    check: ResultsCheck
    own_specs: dict[str, Spec]
    stock_spec: Spec
    reporter: Reporter
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    not_run: list[dict[str, Any]] = field(default_factory=list)

    def time(self, entrants: list[Contender], clips: np.ndarray, runs: int) -> None:
        """A single clip comes first, and makes the rows. Larger batches add their FPS."""
        batch, runners = len(clips), {}
        with ExitStack() as stack:
            for contender in (c for c in entrants if batch == 1 or c.name in self.rows):
                try:
                    runners[contender] = stack.enter_context(contender.open(clips))
                except Exception as error:  # The libraries' errors share no base class.
                    self._failed(contender, batch, error)
            timings = take_turns(list(runners.values()), runs, self.reporter)
            for (contender, runner), timing in zip(runners.items(), timings, strict=True):
                if isinstance(timing, Exception):
                    self._failed(contender, batch, timing)
                    continue
                if batch == 1:
                    self.rows[contender.name] = self._row(contender, runner, timing)
                self.rows[contender.name]["fps"][str(batch)] = 1000 * batch * CLIP_FRAMES / timing[0].median_ms

    def _row(self, contender: Contender, runner: Runner, timing: Timing) -> dict[str, Any]:
        own, (host, compute) = self.own_specs.get(contender.name), timing
        return {
            "name": contender.name, "ours": contender.ours, "library": runner.library,
            "precision": contender.precision, "model_mib": contender.path.stat().st_size / 2**20,
            "parameters": parameters(own or self.stock_spec),
            "gmacs": deployed_gmacs(own) if own else reference_gmacs(self.stock_spec),
            "host_to_host": asdict(host), "compute": compute and asdict(compute), "fps": {},
            **self.check.fields(contender, runner), "open_seconds": None, "peak_memory_mb": None,
        }  # fmt: skip

    def _failed(self, contender: Contender, batch: int, error: Exception) -> None:
        if contender.required:
            raise error
        self.not_run.append({"name": contender.name, "batch": batch, "cause": cause_of(error)})

    def measure_starts(self, entrants: list[Contender], clips: np.ndarray) -> None:
        for contender in self.reporter.track([c for c in entrants if c.name in self.rows], "Processes"):
            try:
                self.rows[contender.name] |= asdict(start_afresh(contender, clips))
            except Exception as error:
                self.reporter.say(f"The memory of {contender.name} was not measured. {cause_of(error)}")


def _peak(device: str) -> float | None:
    """None where PyTorch cannot measure it. Its rows then say why."""
    if device != "cpu" and torch.cuda.is_available():
        with suppress(RuntimeError):
            return peak_tmacs(device)
    return None


def _network(engine: Path, spec: Spec, ckpt: Path | None, backbone_file: Path | None) -> Network:
    """From `ckpt`, or else from the checkpoint that the export's report names, or else the shipped weights."""
    if ckpt is None:
        ckpt = find_checkpoint(engine, spec)
        shipped = pretrained.LITE if spec.network == "lite" else pretrained.STARTER
        if (ckpt and not ckpt.is_file()) or (ckpt is None and spec.network != "lite" and spec.backbone != "resnet50"):
            raise InputError(f"The checkpoint that {engine} was made from is not at hand. Give it as --ckpt.")
        ckpt = ckpt or shipped
    network = pretrained.load_network(ckpt, backbone_file)
    if not checkpoint.digest(checkpoint.state_of(network)).startswith(spec.weights):
        raise InputError(f"{engine} was not made from {ckpt}. Give its checkpoint as --ckpt.")
    return network
