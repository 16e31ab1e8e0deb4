import re
import shutil
import warnings
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibration.graphs import to_bytes
from export import plan
from export.build import build
from export.cli import build_main, export_main
from export.fp16 import to_half
from export.plan_log import check_types, tensor_bytes
from runtime import BackendError, Engine, InputError
from runtime.backends.tensorrt import cannot_load
from runtime.cuda.driver import has_gpu
from runtime.spec import Spec, read_spec

from .helpers import fails, invoke, python

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def built(exported, once):
    """A plan for two named GPUs, built with neither torch nor onnx."""

    def make(folder):
        source = exported(motion=True, max_batch=2) / "model.onnx"
        arguments = [source, "-o", folder / "model.plan", "--target", "sm86", "sm89"]
        result = python(
            "from export.cli import build_main; build_main()",
            *arguments,
            without=["torch", "onnx", "onnxruntime", "polygraphy"],
        )
        assert result.returncode == 0, result.stderr
        assert "convolutions: 57 FP32" in result.stdout
        assert re.search(r"runs only on sm86 sm89, and only with tensorrt_rtx 1.*\n  moves \d+ MB", result.stdout)

    return once("built", make) / "model.plan"


def test_a_plan_is_plain_and_describes_itself(built):
    spec = read_spec(built)
    assert built.read_bytes().startswith((b"ftrt", b"vtrt"))
    assert (spec.built_for, spec.max_batch, spec.motion) == ("sm86 sm89", 2, True)
    assert [path.name for path in built.parent.iterdir()] == ["model.plan"]


def test_a_stream_engine_builds_in_fp16(exported, tmp_path):
    written = build(exported(stream=True, motion=True, fp16=True) / "model.onnx", tmp_path / "s.plan", ["sm89"])
    assert written.details["convolutions"] == {"fp16": 57}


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


def test_a_failed_build_keeps_the_earlier_plan(built, tmp_path):
    (tmp_path / "model.onnx").write_text(Spec().dumps())
    shutil.copy(built, tmp_path)
    assert "cannot read the graph" in fails(build_main, tmp_path / "model.onnx")
    assert (tmp_path / "model.plan").read_bytes() == built.read_bytes()


def test_build_never_replaces_its_input(toy, tmp_path):
    source = shutil.copy(toy, tmp_path)
    assert "End its name in .plan" in fails(build_main, source, "-o", source)


@pytest.mark.parametrize(("asked", "logged"), [("fp16", "Float"), ("int8", "Half")])
def test_a_higher_precision_than_asked_for_is_an_error(asked, logged):
    line = f"LayerType: correlation, Inputs: [ {{ Datatype: {logged} }}], Metadata: [ONNX Layer: stem]"
    with pytest.raises(BackendError, match=r"built 1 layers in a higher precision.*stem"):
        check_types({"stem": asked}, [line], [line])


def test_tensor_traffic_is_the_sum_of_all_that_the_log_lists():
    def line(*tensors):
        return ", ".join(f"{{ Dimensions: [{shape}], Strides: [9,9], Datatype: {kind} }}" for shape, kind in tensors)

    assert tensor_bytes([line(("2,3", "Half"), ("5", "Float")), line(("7,1", "Int8"))]) == 12 + 20 + 7
    assert tensor_bytes([line(("2,3", "Half"), ("batch,3", "Half"))]) is None
    assert tensor_bytes([line(("2,3", "Unheard"))]) is tensor_bytes(["a new format"]) is None


def test_the_worst_profile_counts():
    lines = [f"LayerType: correlation, Datatype: {kind}, [ONNX Layer: stem]" for kind in ("Float", "Half")]
    with pytest.raises(BackendError, match="higher precision"):
        check_types({"stem": "fp16"}, lines, lines)


@pytest.mark.parametrize(
    "warning",
    [
        "TensorRT doesn't support QuantizeLinear/DequantizeLinear with UINT8 zero_point. TensorRT will use INT8",
        "TensorRT supports QuantizeLinear/DequantizeLinear with UINT8 zero_point only on DLA",
    ],
)
def test_uint8_quantisation_is_refused_in_the_words_of_old_and_new_parsers(warning):
    with pytest.raises(BackendError, match="misread"):
        check_types({}, [], [warning])


def convolution_graph(quantised_weights):
    """One FP16 convolution of a quantised input, as TensorRT gets it from `to_half`."""
    weights = "w = DequantizeLinear(steps, scale, zero)" if quantised_weights else "w = Identity(floats)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[1,32,8,8] x) => (float[1,32,8,8] y) <float scale = {{0.1}}, int8 zero = {{0}}> {{
            [q] q = QuantizeLinear(x, scale, zero)
            [d] d = DequantizeLinear(q, scale, zero)
            [w] {weights}
            [conv] c = Conv<kernel_shape = [1, 1]>(d, w)
            [out] y = Relu(c)
        }}""")
    for name, kind in (("steps", np.int8), ("floats", np.float32)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 32, 1, 1), kind), name))
    return to_bytes(to_half(ir.from_proto(onnx.shape_inference.infer_shapes(model)), []))


@pytest.mark.parametrize(("quantised_weights", "kind"), [(True, "int8"), (False, "fp16")])
def test_a_convolution_is_int8_only_if_its_weights_are_too(quantised_weights, kind):
    built = plan.build_plan(plan.find_builder(["sm89"]), convolution_graph(quantised_weights), Spec(precision="int8"))
    assert built.convolutions.counts == {kind: 1}


def test_convolutions_that_the_log_does_not_show_are_not_checked(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "check_types", lambda asked, layers, log: check_types(asked, ["a new format"], log))
    written = build(exported(size=32) / "model.onnx", tmp_path / "m.plan", ["sm89"], "cpu")
    assert not written.checked
    assert "the precision of 52 convolutions (first encoder.resnet.conv1)" in written.unchecked[0]


def test_one_clip_and_a_batch_each_get_a_profile_and_tf32_is_off(exported):
    source, builder = exported(motion=True, max_batch=2) / "model.onnx", plan.find_builder(["sm89"])
    with builder.library.listen() as log:
        plan.build_plan(builder, source.read_bytes(), replace(read_spec(source), max_batch=5))
    (profiles,) = [line for line in log.lines if "Name: clips, IOMode: Input" in line]
    assert re.findall(r"(?:Min|Opt|Max)Shape: \[(\d+)", profiles) == list("111155")
    trt = builder.library.trt
    for stock in (False, True):  # A baseline has trtexec's default.
        config = plan._configure(builder, trt.Builder(builder.library.logger), stock)
        assert config.get_flag(trt.BuilderFlag.TF32) == stock


@pytest.mark.parametrize("targets", [["sm75"], ["sm89", "sm75"]])
def test_fp32_matrix_products_are_refused_for_turing(exported, tmp_path, targets):
    source = exported(motion=True, max_batch=2) / "model.onnx"
    message = fails(build_main, source, "-o", tmp_path / "m.plan", "--target", *targets)
    assert re.search(r"no FP32 matrix product on Turing.*Export with --fp16", message)
    assert not list(tmp_path.iterdir())


def test_the_chosen_gpu_is_current_while_tensorrt_builds(toy, tmp_path, monkeypatch):
    current, seen = [], []

    class Gpu:
        architecture = 89

        def __init__(self, index):
            self.index = index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *_):
            current.pop()

    trt = plan.find_builder(["sm89"]).library.trt
    monkeypatch.setattr(plan, "Device", Gpu)
    monkeypatch.setattr(plan, "_loads", lambda *_: True)
    monkeypatch.setattr(trt, "Builder", lambda logger, real=trt.Builder: seen.append(current[:]) or real(logger))
    monkeypatch.setattr("export.verify.verify_on_gpu", lambda file, device, *_: seen.append(device))
    result = invoke(build_main, toy, "-o", tmp_path / "m.plan", "--target", "sm89", "--device", "cuda:3")
    assert (result.exit_code, seen, current) == (0, [[3], [3], "cuda:3"], [])


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "GPU"), ("gpu", "Give cpu, cuda or cuda:N")])
def test_a_device_that_is_not_there_is_an_error(toy, tmp_path, device, message):
    assert message in fails(build_main, toy, "-o", tmp_path / "m.plan", "--device", device)
    assert message in fails(export_main, "--out", tmp_path, "--device", device)
    assert not list(tmp_path.iterdir())


def test_a_damaged_timing_cache_is_replaced():
    builder = plan.find_builder(["sm89"]).library
    builder.write_cache("timings", b"damaged")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # RTX takes these calls and does nothing with them.
        assert plan._attach_timings(builder, builder.trt.Builder(builder.logger).create_builder_config()) is not None
