import shutil
from collections import Counter

import pytest

from export import plan
from export.build import build
from export.cli import build_main
from runtime import BackendError, Engine, InputError
from runtime.backends.tensorrt import cannot_load
from runtime.backends.tensorrt_library import Log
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
    assert built.read_bytes().startswith(b"ftrt")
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


@pytest.mark.parametrize(
    ("asked", "built"), [({"fp16": 5}, {"fp16": 4, "fp32": 1}), ({"int8": 4, "fp16": 1}, {"int8": 3, "fp16": 2})]
)
def test_wider_convolutions_than_asked_for_are_an_error(asked, built):
    with pytest.raises(BackendError, match="built 1 more convolutions"):
        plan._check_types(Counter(asked), Counter(built), Log())
