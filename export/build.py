"""`mam-build`: making a plan from an exported ONNX file, with neither torch nor onnx installed."""

from collections.abc import Sequence
from pathlib import Path

from runtime import BackendError, InputError
from runtime.errors import message_for
from runtime.files import StrPath, atomic
from runtime.spec import PLAN_SUFFIXES, read_spec

from . import parity
from .cross_check import check_reproduction_folder, reproduction_folder
from .folder import refuse_foreign
from .plan import find_builder
from .report import Check, OutputFile, Status
from .verify import Expected, cross_check_failure, reference_engine, write_plan


def build(
    onnx: StrPath, output: StrPath | None = None, targets: Sequence[str] = (), device: str | None = None
) -> OutputFile:
    """Build a TensorRT plan. If there is a GPU, the plan is written only after it has given the right maps there.

    Args:
        onnx: The model.onnx that `mam-export` wrote, or for INT8 its model.trt.onnx.
        output: Where to write the plan. By default it is model.plan beside the ONNX file.
        targets: The GPUs for a TensorRT-RTX plan, such as "sm89", or "current".
        device: The GPU to build and verify on, as "cuda:N", or "cpu" to use none. By default it is the first.

    Returns:
        The plan's path, and what was and was not checked.
    """
    source = Path(onnx)
    spec = read_spec(source)
    if source.suffix.lower() != ".onnx" or spec.built_by:
        raise InputError(f"{source} is not an ONNX file. Give the model.onnx that mam-export wrote.")
    if spec.cpu_only:
        raise InputError(f"{source} is the INT8 graph for CPUs. Build from the model.trt.onnx that came with it.")
    path = Path(output) if output else source.with_name(source.stem.removesuffix(".trt") + ".plan")
    if path.suffix.lower() not in PLAN_SUFFIXES:
        raise InputError(f"{path} would not be recognised as a plan. End its name in .plan.")
    refuse_foreign([path], "-o")
    check_reproduction_folder(reproduction_folder(path))
    builder = find_builder(targets, device)

    with atomic(path) as temporary:
        plan = OutputFile(path, temporary)
        maps = None
        if builder.gpu:
            try:
                with reference_engine(source) as engine:
                    maps = parity.maps_of(engine, parity.synthetic_batch(spec))
            except (ImportError, BackendError) as error:  # The stored probe outputs need no library.
                plan.add(Check(Status.SKIPPED, f"its whole maps against the ONNX file. {message_for(error)}"))
        expected = Expected("the ONNX file", maps)
        write_plan(builder, source, plan, device, expected)
        cross_check_failure(plan, source, device, expected)
        if failure := plan.failure:
            can_fall_back = failure.status is Status.INACCURATE and spec.precision != "fp32"
            advice = " On this GPU, mam-export would try again with more in FP32." if can_fall_back else ""
            raise failure.as_error(f"No plan was written.{advice}")
        refuse_foreign([path], "-o")  # A build takes minutes, in which someone may have made that file.
    return plan
