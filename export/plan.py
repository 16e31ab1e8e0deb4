"""Building a plan from an ONNX graph. One strongly typed network serves TensorRT 10, 11 and RTX alike."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from runtime import BackendError, InputError
from runtime.backends import check_device, gpu_index
from runtime.backends.tensorrt.libraries import TensorRt, installed, library, no_library, require_driver
from runtime.checksum import with_checksum
from runtime.cuda.driver import Device
from runtime.errors import first_line, missing_extra
from runtime.spec import Spec

from .plan_log import LayerTypes, asked_types, check_types, of_first_profile, tensor_bytes

TURING = "sm75"


@dataclass(frozen=True)
class Builder:
    """A TensorRT library that is ready to build.

    Attributes:
        library: TensorRT or TensorRT-RTX.
        gpu: This machine's GPU, or None if there is none. Only TensorRT-RTX builds without one.
        targets: For TensorRT-RTX, the GPUs to build for, such as "sm89", or "current". With none, it builds for all
            RTX GPUs from Ampere on.
    """

    library: TensorRt
    gpu: Device | None
    targets: tuple[str, ...] = ()

    @property
    def this_gpu(self) -> str | None:
        """The name of this machine's GPU as a target, such as "sm89"."""
        return f"sm{self.gpu.architecture}" if self.gpu else None

    @property
    def is_for_other_gpus(self) -> bool:
        """Whether this machine has a GPU that the named targets leave out."""
        return bool(self.gpu and self.targets) and not {self.this_gpu, "current"} & set(self.targets)

    @property
    def supports_this_gpu(self) -> bool:
        """TensorRT-RTX has no target for some data centre GPUs, such as the H100. Its plan may still load there."""
        return not self.library.rtx or self.this_gpu in _known_targets(self.library)


@dataclass(frozen=True)
class Plan:
    """A built plan. The figures on its layers come from the build log, where only TensorRT-RTX lists them.

    Attributes:
        content: The bytes of the file.
        spec: Its metadata.
        layers: The number of layers that run for one clip.
        tensor_bytes: The size of the tensors that those layers read and write.
        convolutions: The precisions in which the convolutions were built.
        linear_layers: The same for the linear layers.
        has_checksum: Whether the checksum in its metadata is filled in.
    """

    content: bytes
    spec: Spec
    layers: int | None
    tensor_bytes: int | None
    convolutions: LayerTypes
    linear_layers: LayerTypes
    has_checksum: bool


def find_gpu(device: str | None) -> Device:
    """`device` is "cuda:N", "cuda", None for the first GPU, or "cpu" for none. If there is none, the error says why."""
    check_device(device)
    if device == "cpu":
        raise BackendError("The device is cpu.")
    return Device(gpu_index(device))


def optional_gpu(device: str | None) -> Device | None:
    """Like `find_gpu`, but a missing GPU is an error only if `device` asks for one."""
    try:
        return find_gpu(device)
    except BackendError:
        if device in (None, "cpu"):
            return None
        raise


def find_builder(targets: Sequence[str] = (), device: str | None = None) -> Builder:
    """Choose TensorRT if there is a GPU. Otherwise, or if `targets` are named, choose TensorRT-RTX."""
    names = installed()
    if not names:
        raise no_library()
    gpu = optional_gpu(device)
    name = "tensorrt" if "tensorrt" in names and not targets and gpu else "tensorrt_rtx"
    if name not in names:
        cause = "--target needs TensorRT-RTX" if targets else "TensorRT builds only on a GPU, and none can be used here"
        raise BackendError(f"{cause}. Install the rtx extra, or run mam-build on the machine that will use the plan.")
    if gpu and name == "tensorrt":  # TensorRT-RTX can build even if the driver is too old to run the plan.
        require_driver(name, gpu)
    try:
        found = library(name)
        with gpu or nullcontext():
            found.trt.Builder(found.logger)
    except ImportError as error:
        raise missing_extra(error) from error
    except (TypeError, OSError) as error:  # The bindings raise TypeError if the builder cannot start.
        raise BackendError(
            f"{name} does not start ({first_line(error)}). Check the NVIDIA driver's version."
        ) from error
    builder = Builder(found, gpu, tuple(dict.fromkeys(target.lower().replace("_", "") for target in targets)))
    if found.rtx and not targets and builder.this_gpu == TURING:  # TensorRT-RTX's default targets leave Turing out.
        builder = replace(builder, targets=(TURING,))
    _capabilities(builder)  # This rejects unknown targets before any work is done.
    return builder


def _known_targets(library: TensorRt) -> dict[str, Any]:
    members = library.trt.ComputeCapability.__members__
    return {name.lower(): value for name, value in members.items() if name != "NONE"}


def _capabilities(builder: Builder) -> list[Any]:
    """The builder's targets, as TensorRT-RTX's own values."""
    if not builder.targets:
        return []
    known = _known_targets(builder.library)
    if unknown := [target for target in builder.targets if target not in known]:
        raise InputError(f"TensorRT-RTX has no target {unknown[0]}. Choose from {', '.join(known)}.")
    if "current" in builder.targets and (len(builder.targets) > 1 or not builder.gpu):
        raise InputError(
            "The target current needs a GPU here, and no other target. Name the GPU instead, such as sm89."
        )
    return [known[target] for target in builder.targets]


def build_plan(builder: Builder, graph: bytes, spec: Spec, stock: bool = False) -> Plan:
    """Build the ONNX `graph`. A `stock` plan is a baseline: it has trtexec's default settings, and is not checked."""
    spec = replace(spec, built_by=builder.library.version, built_for=_built_for(builder))
    # TensorRT builds on the GPU whose context is current, and its objects must be freed there too.
    with builder.gpu or nullcontext():
        return _build(builder, graph, spec, stock)


def _built_for(builder: Builder) -> str:
    if builder.library.rtx and builder.targets != ("current",):
        return " ".join(builder.targets) or "any RTX GPU from Ampere on"
    assert builder.gpu
    return builder.gpu.describe()


def _build(builder: Builder, graph: bytes, spec: Spec, stock: bool) -> Plan:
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
        _refuse_fp32_products_on_turing(builder, network)
        network.name = spec.dumps()  # The name is the only text of ours that a plan can carry.
        config = _configure(builder, factory, stock)
        if network.get_input(0).shape[0] < 0:  # The batch axis is dynamic.
            _add_profiles(factory, config, spec)
        timings = None if library.rtx else _attach_timings(library, config)  # RTX times nothing while it builds.
        content = factory.build_serialized_network(network, config)
        if content is None:
            raise BackendError(f"{library.version} cannot build it ({log.failure()}). Try a smaller --max-batch.")
        if timings is not None:
            library.write_cache("timings", timings.serialize())
    layers = [line for line in log.lines if "LayerType:" in line] if library.rtx else []
    kinds = (trt.LayerType.CONVOLUTION, trt.LayerType.MATRIX_MULTIPLY)
    convolutions, linear_layers = (
        check_types({} if stock else asked_types(trt, network, kind), layers, log.lines) for kind in kinds
    )
    for_one_clip = of_first_profile(layers, config.num_optimization_profiles)
    filled_in = _with_checksum(builder, bytes(content))
    return Plan(
        filled_in or bytes(content),
        spec,
        len(for_one_clip) or None,
        tensor_bytes(for_one_clip),
        convolutions,
        linear_layers,
        has_checksum=filled_in is not None,
    )


def _refuse_fp32_products_on_turing(builder: Builder, network: Any) -> None:
    """TensorRT-RTX would build such a plan. It then either fails to load or silently gives zeros."""
    targets = [builder.this_gpu if target == "current" else target for target in builder.targets]
    if TURING not in targets:
        return
    trt = builder.library.trt
    layers = (network.get_layer(index) for index in range(network.num_layers))
    for layer in layers:
        if layer.type == trt.LayerType.MATRIX_MULTIPLY and layer.get_input(0).dtype == trt.float32:
            raise BackendError(
                f"TensorRT-RTX has no FP32 matrix product on Turing GPUs ({TURING}), and {layer.name} is one. "
                "Export with --fp16. If that layer must stay in FP32, use the tensorrt extra and leave --target out."
            )


def _with_checksum(builder: Builder, content: bytes) -> bytes | None:
    """The plan with the checksum written into its name, or None if other tools could then not load it.

    A plan's layout is not documented, so some version of TensorRT may notice the change by a checksum of its own.
    """
    filled_in = with_checksum(content)
    if builder.gpu and not _loads(builder.library, filled_in) and _loads(builder.library, content):
        return None
    return filled_in


def _loads(library: TensorRt, content: bytes) -> bool:
    with library.listen(), suppress(TypeError):  # The bindings raise TypeError if the runtime cannot start.
        runtime = library.trt.Runtime(library.logger)
        return runtime.deserialize_cuda_engine(content) is not None
    return False


def _attach_timings(library: TensorRt, config: Any) -> Any:
    """Give the builder the kernel timings of earlier builds, which saves it minutes."""
    timings = config.create_timing_cache(library.read_cache("timings"))
    if timings is None or not config.set_timing_cache(timings, False):  # The cache is damaged, or from another GPU.
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings


def _configure(builder: Builder, factory: Any, stock: bool) -> Any:
    trt, config = builder.library.trt, factory.create_builder_config()
    if not stock:  # TF32 has no more digits than FP16, so it would defeat an FP32 export and every FP32 fallback.
        config.clear_flag(trt.BuilderFlag.TF32)
    if builder.library.rtx:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # This puts each layer's types in the log.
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
