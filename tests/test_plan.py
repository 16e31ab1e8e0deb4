import shutil
import warnings

import pytest

from export import plan
from export.build import build
from export.cli import build_main
from export.plan_types import check_types
from runtime import BackendError, Engine, InputError
from runtime.backends.tensorrt import cannot_load
from runtime.cuda.driver import has_gpu
from runtime.spec import read_spec

from .helpers import fails, python

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def built(exported, once):
    """A plan for two named GPUs, built with neither torch nor onnx."""

    def make(folder):
        source = exported(motion=True, max_batch=2) / "model.onnx"
        arguments = [source, "-o", folder / "model.plan", "--target", "sm86", "sm89"]
        result = python(
            "from export.cli import build_main; build_main()", *arguments, without=["torch", "onnx", "onnxruntime"]
        )
        assert result.returncode == 0, result.stderr
        assert "convolutions: 48 FP32" in result.stdout

    return once("built", make) / "model.plan"


def test_a_plan_is_plain_and_describes_itself(built):
    spec = read_spec(built)
    assert built.read_bytes().startswith((b"ftrt", b"vtrt"))
    assert (spec.built_for, spec.max_batch, spec.motion) == ("sm86 sm89", 2, True)
    assert [path.name for path in built.parent.iterdir()] == ["model.plan"]


def test_a_stream_engine_builds_in_fp16(exported, tmp_path):
    written = build(exported(stream=True, motion=True, fp16=True) / "model.onnx", tmp_path / "s.plan", ["sm89"])
    assert written.details["convolutions"] == {"fp16": 48}


@pytest.mark.skipif(has_gpu(), reason="is about machines without a GPU")
def test_a_plan_without_a_gpu_says_what_to_do(built):
    with pytest.raises(BackendError, match=r"No NVIDIA GPU.*model\.onnx on the CPU"):
        Engine(built)


def test_a_plan_does_not_run_on_the_cpu(built):
    with pytest.raises(InputError, match="runs only on a GPU"):
        Engine(built, device="cpu")


def test_a_plan_that_does_not_load_names_both_sides_and_the_fix(built):
    message = str(cannot_load(built, "tensorrt 10.3 on Orin (sm87)", "version tag does not match"))
    for part in ("tensorrt_rtx 1.", "sm86 sm89", "tensorrt 10.3 on Orin", "mam-build model.onnx"):
        assert part in message


def test_a_failed_build_keeps_the_earlier_plan(exported, tmp_path):
    whole = (exported(motion=True, max_batch=2) / "model.onnx").read_bytes()
    (tmp_path / "model.onnx").write_bytes(whole[:1000] + whole[-1000:])
    (tmp_path / "model.plan").write_bytes(b"earlier")
    assert "cannot read the graph" in fails(build_main, tmp_path / "model.onnx")
    assert (tmp_path / "model.plan").read_bytes() == b"earlier"


def test_build_never_replaces_its_input(toy, tmp_path):
    source = shutil.copy(toy, tmp_path)
    assert "End its name in .plan" in fails(build_main, source, "-o", source)


@pytest.mark.parametrize(("asked", "logged"), [("fp16", "Float"), ("int8", "Half")])
def test_a_wider_convolution_than_asked_for_is_an_error(asked, logged):
    line = f"LayerType: correlation, Inputs: [ {{ Datatype: {logged} }}], Metadata: [ONNX Layer: stem]"
    with pytest.raises(BackendError, match=r"built 1 convolutions wider.*stem"):
        check_types({"stem": asked}, [line], [line])


def test_a_damaged_timing_cache_is_replaced():
    builder = plan.find_builder(["sm89"])
    builder.write_cache("timings", b"damaged")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # RTX takes these calls and does nothing with them.
        assert plan._attach_timings(builder, builder.trt.Builder(builder.logger).create_builder_config()) is not None
