"""From an ONNX graph to a TensorRT plan: one strongly typed path for TensorRT 10, 11 and RTX."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from runtime import BackendError, InputError
from runtime.backends.tensorrt.libraries import TensorRt, installed, library, no_library, require_driver
from runtime.cuda.driver import Device
from runtime.digest import with_digest
from runtime.errors import first_line, missing_extra
from runtime.spec import Spec

from .gpu import optional_gpu
from .plan_log import LayerTypes, asked_types, check_types, of_first_profile, tensor_bytes


@dataclass(frozen=True)
class Builder:
    """`gpu` is None where there is none. `targets` are TensorRT-RTX's, in lower case, such as sm89."""

    library: TensorRt
    gpu: Device | None
    targets: tuple[str, ...] = ()

    @property
    def named_gpus(self) -> tuple[str, ...]:
        """The kinds of GPU that the plan is for, if the user named any. Otherwise it is meant for this machine."""
        return () if self.targets == ("current",) else self.targets


@dataclass(frozen=True)
class Plan:
    """What is said of its layers comes from the build log, in which only TensorRT-RTX lists them.

    `layers` run for one clip, and `tensor_bytes` is what they then read and write.
    """

    content: bytes
    spec: Spec
    layers: int | None
    tensor_bytes: int | None
    convolutions: LayerTypes
    linear_layers: LayerTypes
    has_digest: bool


def find_builder(targets: Sequence[str] = (), device: str | None = None) -> Builder:
    """TensorRT where there is a GPU. Otherwise, or for named `targets`, TensorRT-RTX, which builds without one."""
    if not (names := installed()):
        raise no_library()
    gpu = optional_gpu(device)
    name = "tensorrt" if "tensorrt" in names and not targets and gpu else "tensorrt_rtx"
    if name not in names:
        cause = "--target needs TensorRT-RTX" if targets else "TensorRT builds only on a GPU, and none can be used here"
        raise BackendError(f"{cause}. Install the rtx extra, or run mam-build on the machine that will use the plan.")
    if gpu and name == "tensorrt":  # TensorRT-RTX builds whatever the driver.
        require_driver(name, gpu)
    try:
        found = library(name)
        with gpu or nullcontext():
            found.trt.Builder(found.logger)
    except ImportError as error:
        raise missing_extra(error) from error
    except (TypeError, OSError) as error:  # A builder that cannot start is a TypeError.
        raise BackendError(
            f"{name} does not start ({first_line(error)}). Check the NVIDIA driver's version."
        ) from error
    builder = Builder(found, gpu, tuple(dict.fromkeys(target.lower().replace("_", "") for target in targets)))
    _capabilities(builder)
    return builder


def _capabilities(builder: Builder) -> list[Any]:
    if not builder.targets:
        return []
    known = {name.lower(): value for name, value in builder.library.trt.ComputeCapability.__members__.items()}
    known.pop("none", None)
    if unknown := [target for target in builder.targets if target not in known]:
        raise InputError(f"TensorRT-RTX has no target {unknown[0]}. Choose from {', '.join(known)}.")
    if "current" in builder.targets and (len(builder.targets) > 1 or not builder.gpu):
        raise InputError(
            "The target current needs a GPU here, and no other target. Name the GPU instead, such as sm89."
        )
    return [known[target] for target in builder.targets]


def build_plan(builder: Builder, graph: bytes, spec: Spec) -> Plan:
    # TensorRT builds on the GPU whose context is current, and its objects must be freed there too.
    with builder.gpu or nullcontext():
        return _build(builder, graph, replace(spec, built_by=builder.library.version, built_for=_built_for(builder)))


def _built_for(builder: Builder) -> str:
    if builder.library.rtx and builder.targets != ("current",):
        return " ".join(builder.targets) or "any RTX GPU from Ampere on"
    assert builder.gpu
    return builder.gpu.describe()


def _build(builder: Builder, graph: bytes, spec: Spec) -> Plan:
    library, trt = builder.library, builder.library.trt
    with library.listen() as log:
        factory = trt.Builder(library.logger)
        network = factory.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, library.logger)
        if not parser.parse(graph):
            reason = first_line(str(parser.get_error(0))) if parser.num_errors else log.failure()
            raise BackendError(
                f"{library.version} cannot read the graph ({reason}). Export it again, or upgrade TensorRT."
            )
        network.name = spec.dumps()
        config = _configure(builder, factory)
        if network.get_input(0).shape[0] < 0:
            _add_profiles(factory, config, spec)
        timings = None if library.rtx else _attach_timings(library, config)  # RTX times nothing while it builds.
        content = factory.build_serialized_network(network, config)
        if content is None:
            raise BackendError(f"{library.version} cannot build it ({log.failure()}). Try a smaller --max-batch.")
        if timings is not None:
            library.write_cache("timings", timings.serialize())
    layers = [line for line in log.lines if "LayerType:" in line] if library.rtx else []
    kinds = (trt.LayerType.CONVOLUTION, trt.LayerType.MATRIX_MULTIPLY)
    convolutions, linear_layers = (check_types(asked_types(trt, network, kind), layers, log.lines) for kind in kinds)
    for_one_clip = of_first_profile(layers, config.num_optimization_profiles)
    filled_in = _with_digest(builder, bytes(content))
    return Plan(
        filled_in or bytes(content),
        spec,
        len(for_one_clip) or None,
        tensor_bytes(for_one_clip),
        convolutions,
        linear_layers,
        has_digest=filled_in is not None,
    )


def _with_digest(builder: Builder, content: bytes) -> bytes | None:
    """The plan with the digest written into its name, or None if other tools could then not load it.

    Nothing may be added to a plan, and its layout is not documented: a version may keep a checksum of its own.
    """
    filled_in = with_digest(content)
    return (
        None
        if builder.gpu and not _loads(builder.library, filled_in) and _loads(builder.library, content)
        else filled_in
    )


def _loads(library: TensorRt, content: bytes) -> bool:
    with library.listen(), suppress(TypeError):  # A runtime that cannot start is a TypeError.
        runtime = library.trt.Runtime(library.logger)
        return runtime.deserialize_cuda_engine(content) is not None
    return False


def _attach_timings(library: TensorRt, config: Any) -> Any:
    timings = config.create_timing_cache(library.read_cache("timings"))
    if timings is None or not config.set_timing_cache(timings, False):  # Damaged, or from another GPU.
        config.set_timing_cache(timings := config.create_timing_cache(b""), False)
    return timings


def _configure(builder: Builder, factory: Any) -> Any:
    trt, config = builder.library.trt, factory.create_builder_config()
    # TF32 keeps no more digits than FP16, so it would also undo the layers that an FP16 graph keeps in FP32.
    config.clear_flag(trt.BuilderFlag.TF32)
    if builder.library.rtx:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Puts the layers' types in the log.
    if capabilities := _capabilities(builder):
        config.num_compute_capabilities = len(capabilities)
        if not all(config.set_compute_capability(value, index) for index, value in enumerate(capabilities)):
            raise InputError(f"TensorRT-RTX refuses the targets {' '.join(builder.targets)}. Choose others.")
    return config


def _add_profiles(factory: Any, config: Any, spec: Spec) -> None:
    """Profile 0 is tuned for exactly one clip. Profile 1 takes any batch, and is tuned for the largest."""
    for largest in (1, spec.max_batch):
        profile = factory.create_optimization_profile()
        for name, tensor in spec.inputs.items():
            profile.set_shape(name, tensor.at(1), tensor.at(largest), tensor.at(largest))
        config.add_optimization_profile(profile)


def profile_for(batch: int) -> int:
    """The profile of our plans that runs this many clips."""
    return 0 if batch == 1 else 1
