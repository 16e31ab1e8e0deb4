"""From an ONNX graph to a TensorRT plan: one strongly typed path for TensorRT 10, 11 and RTX."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runtime import BackendError, InputError
from runtime.backends.tensorrt.libraries import Library, installed, library, no_library
from runtime.cuda.driver import Device, has_gpu
from runtime.errors import first_line, missing_extra
from runtime.spec import Spec

from .plan_types import asked_types, check_types


@dataclass(frozen=True)
class Plan:
    """`layers` and `convolutions` (a count for each type) come from the build log, which only RTX lists them in."""

    content: bytes
    spec: Spec
    layers: int | None
    convolutions: dict[str, int]


def find_builder(targets: Sequence[str] = ()) -> Library:
    """TensorRT where there is a GPU. Otherwise, or for named `targets`, TensorRT-RTX, which builds without one."""
    if not (names := installed()):
        raise no_library()
    name = "tensorrt" if "tensorrt" in names and not targets and has_gpu() else "tensorrt_rtx"
    if name not in names:
        cause = "--target needs TensorRT-RTX" if targets else "TensorRT builds only on a GPU, and none can be used here"
        raise BackendError(f"{cause}. Install the rtx extra, or run mam-build on the machine that will use the plan.")
    try:
        found = library(name)
        found.trt.Builder(found.logger)
    except ImportError as error:
        raise missing_extra(error) from error
    except (TypeError, OSError) as error:  # A builder that cannot start is a TypeError.
        raise BackendError(
            f"{name} does not start ({first_line(error)}). Check the NVIDIA driver's version."
        ) from error
    _capabilities(found, targets)
    return found


def _capabilities(builder: Library, targets: Sequence[str]) -> list[Any]:
    known = (
        {name.lower(): value for name, value in builder.trt.ComputeCapability.__members__.items()} if targets else {}
    )
    known.pop("none", None)
    chosen = list(dict.fromkeys(target.lower().replace("_", "") for target in targets))
    if unknown := [target for target in chosen if target not in known]:
        raise InputError(f"TensorRT-RTX has no target {unknown[0]}. Choose from {', '.join(known)}.")
    if "current" in chosen and (len(chosen) > 1 or not has_gpu()):
        raise InputError(
            "The target current needs a GPU here, and no other target. Name the GPU instead, such as sm89."
        )
    return [known[target] for target in chosen]


def build_plan(builder: Library, graph: bytes, spec: Spec, targets: Sequence[str] = ()) -> Plan:
    trt = builder.trt
    if builder.rtx and [target.lower() for target in targets] != ["current"]:
        built_for = " ".join(targets).lower() or "any RTX GPU from Ampere on"
    else:
        built_for = Device(0).describe()
    spec = replace(spec, built_by=builder.version, built_for=built_for)
    with builder.listen() as log:
        factory = trt.Builder(builder.logger)
        network = factory.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, builder.logger)
        if not parser.parse(graph):
            reason = first_line(str(parser.get_error(0))) if parser.num_errors else log.failure()
            raise BackendError(
                f"{builder.version} cannot read the graph ({reason}). Export it again, or upgrade TensorRT."
            )
        network.name = spec.dumps()
        config = _configure(builder, factory, spec, targets, network.get_input(0).shape[0] < 0)
        timings = None if builder.rtx else _attach_timings(builder, config)  # RTX times nothing while it builds.
        content = factory.build_serialized_network(network, config)
        if content is None:
            raise BackendError(f"{builder.version} cannot build it ({log.failure()}). Try a smaller --max-batch.")
        if timings is not None:
            builder.write_cache("timings", timings.serialize())
    layers = [line for line in log.lines if "LayerType:" in line] if builder.rtx else []
    built = check_types(asked_types(trt, network), layers, log.lines)
    return Plan(bytes(content), spec, len(layers) or None, dict(Counter(built.values())))


def _attach_timings(builder: Library, config: Any) -> Any:
    timings = config.create_timing_cache(builder.read_cache("timings"))
    if timings is None or not config.set_timing_cache(timings, False):  # Damaged, or from another GPU.
        config.set_timing_cache(timings := config.create_timing_cache(b""), False)
    return timings


def _configure(builder: Library, factory: Any, spec: Spec, targets: Sequence[str], free_batch: bool) -> Any:
    trt, config = builder.trt, factory.create_builder_config()
    if spec.precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)  # It keeps only ten bits of each value.
    if builder.rtx:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Puts the layers' types in the log.
    if capabilities := _capabilities(builder, targets):
        config.num_compute_capabilities = len(capabilities)
        if not all(config.set_compute_capability(value, index) for index, value in enumerate(capabilities)):
            raise InputError(f"TensorRT-RTX refuses the targets {' '.join(targets)}. Choose others.")
    if free_batch:
        profile = factory.create_optimization_profile()
        for name, tensor in spec.inputs.items():
            profile.set_shape(name, tensor.at(1), tensor.shape, tensor.shape)
        config.add_optimization_profile(profile)
    return config
