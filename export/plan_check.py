"""Checking a plan that has just been built, as far as this machine allows."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from runtime import AccuracyError, BackendError, Engine, MamError
from runtime.backends.onnx_file import onnx_on_cpu
from runtime.spec import read_spec

from . import parity
from .evidence import clear_evidence, evidence_folder
from .gpu import find_gpu
from .plan import Builder, Plan
from .report import Written
from .second_opinion import ask_polygraphy, make_case

# Failures that say nothing about the plan: a driver or GPU that is too old for TensorRT, or a full GPU.
_OF_THE_MACHINE = re.compile(r"is too old|out.?of.?memory", re.IGNORECASE)


def reference_engine(onnx_file: Path) -> Engine:
    """On the CPU, and never in bfloat16, whose error alone may take up the whole of a plan's limit."""
    return Engine(onnx_on_cpu(replace(read_spec(onnx_file), bfloat16=False), onnx_file))


@dataclass(frozen=True)
class Comparison:
    """What `name` gives for the probe clips. `maps` is called only if there is a GPU to compare with."""

    name: str
    maps: Callable[[], parity.Maps]


@dataclass(frozen=True)
class PlanCheck:
    """The draft of `written` holds the plan that was built from `source`."""

    builder: Builder
    plan: Plan
    source: Path
    written: Written
    device: str | None

    def run(self, reference: Comparison, then: Callable[[Engine], object] | None = None) -> None:
        """`then` makes further checks on the open engine.

        An AccuracyError means that the plan's results are off. A BackendError means that it does not run on a GPU
        that it was built for, or that its results are off only in `Engine`.
        """
        written = self.written
        self._report_build_log()
        try:
            gpu = find_gpu(self.device)
        except BackendError as error:
            written.unchecked.append(f"its results, which mam-bench checks on a GPU. {error}")
            return
        device, clips, expected = f"cuda:{gpu.index}", parity.probe_batch(self.plan.spec), None
        with written.unless_it_cannot_run(f"its results against {reference.name}"):
            expected = reference.maps()
        batch, engine = 1, None
        try:
            with (engine := Engine(self.written.draft, device)):
                # One clip and a batch run on different kernels.
                for batch in sorted({1, len(clips)}):
                    maps = parity.maps_of(engine, clips[:batch])
                    if expected:
                        gap = parity.check(maps, parity.first(expected, batch), self.plan.spec, self.written.path.name)
                        written.compared(gap, f"against {reference.name} on {device}, in a batch of {batch}")
                if not expected:
                    written.checked.append(f"it runs on {device} and gives finite maps")
                expected = None  # A second opinion on these clips would say nothing about the checks that follow.
                if then:
                    then(engine)
        except (AccuracyError, BackendError) as error:
            targets, here = self.builder.named_gpus, gpu.describe()
            if engine is None and targets and f"sm{gpu.architecture}" not in targets:
                written.unchecked.append(f"its results, as it is for {' '.join(targets)} and does not load on {here}")
            elif isinstance(error, BackendError) and _OF_THE_MACHINE.search(str(error)):
                written.unchecked.append(f"its results, which mam-bench checks on a GPU. {error}")
            elif expected:
                raise self._explained(error, device, batch, expected) from error
            else:
                raise
        else:
            clear_evidence(evidence_folder(self.written.path))

    def _report_build_log(self) -> None:
        plan, written, listed = self.plan, self.written, []
        written.details |= {
            "built_by": plan.spec.built_by,
            "built_for": plan.spec.built_for,
            "layers": plan.layers,
            "tensor_bytes": plan.tensor_bytes,
            "bytes": len(plan.content),  # By this, `Engine` tells a plan that lost its description from another tool's.
        }
        written.facts.append(f"runs only on {plan.spec.built_for}, and only with {plan.spec.built_by}")
        if plan.tensor_bytes:
            written.facts.append(
                f"moves {plan.tensor_bytes / 1e6:.0f} MB of tensors for one clip or frame, by the build log"
            )
        if not plan.has_digest:
            written.unchecked.append(f"later damage to it, as {plan.spec.built_by} does not load a plan with a digest")
        for kind, types in {"convolutions": plan.convolutions, "linear layers": plan.linear_layers}.items():
            written.details[kind.replace(" ", "_")] = types.counts
            if types.counts:
                listed.append(
                    f"{kind}: " + ", ".join(f"{count} {name.upper()}" for name, count in types.counts.items())
                )
            if types.unlisted:
                written.unchecked.append(
                    f"the precision of {len(types.unlisted)} {kind} (first {types.unlisted[0]}), "
                    f"which the build log of {plan.spec.built_by} does not show"
                )
        if listed:
            written.checked.append(f"{plan.layers} layers in the build log, with {'; and '.join(listed)}")

    def _explained(self, error: MamError, device: str, batch: int, expected: parity.Maps) -> MamError:
        spec, on_cpu = self.plan.spec, partial(reference_engine, self.source)
        case = make_case(spec, parity.probe_batch(spec)[:batch], parity.first(expected, batch), on_cpu)
        opinion = ask_polygraphy(
            self.written.draft, self.source, spec, device, case, evidence_folder(self.written.path)
        )
        # Keeping more in FP32 cannot help a plan that is good already.
        return (BackendError if opinion.plan_is_good else type(error))(f"{error} {opinion.text}")
