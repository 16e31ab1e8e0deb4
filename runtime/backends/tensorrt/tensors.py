"""A loaded plan's tensors and optimisation profiles, held against its description."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...spec import Spec


class Profile(NamedTuple):
    """The batch sizes that an optimisation profile takes, and the one that its kernels were chosen for."""

    smallest: int
    tuned: int
    largest: int


def best_profile(profiles: Sequence[Profile], batch: int) -> int | None:
    """The index of the one tuned nearest to `batch`. Among equals, the narrowest."""
    fitting = [
        (abs(profile.tuned - batch), profile.largest - profile.smallest, index)
        for index, profile in enumerate(profiles)
        if profile.smallest <= batch <= profile.largest
    ]
    return min(fitting)[-1] if fitting else None


def read_profiles(engine: Any, spec: Spec) -> list[Profile]:
    name = next(iter(spec.inputs))
    if (batch := engine.get_tensor_shape(name)[0]) > 0:
        return [Profile(batch, batch, batch)]
    return [
        Profile(*(shape[0] for shape in engine.get_tensor_profile_shape(name, index)))
        for index in range(engine.num_optimization_profiles)
    ]


def check_plan(trt: Any, engine: Any, spec: Spec, path: Path) -> None:
    """Our buffers are sized from the description, so a plan that differs from it would read or write past them."""
    tensors = spec.inputs | spec.outputs
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    if set(names) != set(tensors):
        raise mismatch(path, f"its tensors are {', '.join(names)}, not {', '.join(tensors)}")
    types = {"uint8": trt.DataType.UINT8, "float32": trt.DataType.FLOAT}
    for name, tensor in tensors.items():
        shape, dtype = tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)
        if dtype != types[tensor.dtype]:
            raise mismatch(path, f"{name} is {dtype.name}, not {tensor.dtype}")
        if (layout := engine.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
            raise mismatch(path, f"{name} has the format {layout.name}, not LINEAR")
        # An axis of -1 is known only once the batch is, and is checked then.
        if len(shape) != len(tensor.shape) or any(
            have not in (want, -1) for have, want in zip(shape[1:], tensor.shape[1:], strict=True)
        ):
            raise mismatch(path, f"{name} has the shape {shape}, not {tensor.shape}")
    profiles = read_profiles(engine, spec)
    if any(best_profile(profiles, batch) is None for batch in range(1, spec.max_batch + 1)):
        ranges = " and ".join(f"{profile.smallest} to {profile.largest}" for profile in profiles)
        name, tensor = next(iter(spec.inputs.items()))
        one, full = (f"{name}:{'x'.join(map(str, shape))}" for shape in (tensor.at(1), tensor.shape))
        raise mismatch(
            path,
            f"it takes batches of {ranges}, not 1 to {spec.max_batch}",
            f"Build it with mam-build, or with trtexec --minShapes={one} --optShapes={full} --maxShapes={full}",
        )


def mismatch(
    path: Path, how: str, fix: str = "Keep it beside its own export's model.json, or rebuild it with mam-build."
) -> InputError:
    return InputError(f"{path} does not match its description: {how}. {fix}")
