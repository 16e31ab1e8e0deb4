"""The OpenVINO back end, and when a CPU may compute in bfloat16."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from export import onnx_files, parity, pipeline
from export.options import Options
from export.pipeline import export_model
from runtime import BackendError, Engine, InputError
from runtime.backends import openvino
from runtime.backends.cpu import CpuRunner
from runtime.backends.opening import onnx_on_cpu
from runtime.backends.openvino import library
from runtime.spec import read_spec

from .helpers import python, reference

pytestmark = pytest.mark.skipif(not library.installed(), reason="needs OpenVINO")
CLIPS = np.stack([parity.synthetic_clip(64, seed) for seed in range(3)])


def test_it_gives_the_references_maps_to_any_thread(exported, small_ckpt):
    path, expected = exported(motion=True, max_batch=2) / "model.onnx", reference(small_ckpt, CLIPS)
    with Engine(path, library="openvino") as engine, ThreadPoolExecutor(3) as pool:
        assert engine.backend.library.startswith("OpenVINO")
        np.testing.assert_allclose(engine(CLIPS), expected, atol=1e-4)
        np.testing.assert_allclose(list(pool.map(engine, [*CLIPS] * 4)), [*expected] * 4, atol=1e-4)


@pytest.mark.parametrize("cpu_has_it", [False, True])
def test_bfloat16_needs_both_the_exports_word_and_the_cpu(toy, monkeypatch, cpu_has_it):
    if cpu_has_it and not library.has_bfloat16():
        pytest.skip("needs a CPU with bfloat16")
    for module in (library, openvino):
        monkeypatch.setattr(module, "has_bfloat16", lambda: cpu_has_it)
    spec, int8 = Engine(toy, "cpu").spec, {"precision": "int8", "cpu_only": True}

    def chosen(**fields):
        name = onnx_on_cpu(replace(spec, **fields), toy.read_bytes()).library
        return name.split()[0], "bfloat16" in name

    assert chosen() == chosen(precision="fp16") == chosen(**int8, gated_on_openvino=True) == ("OpenVINO", False)
    assert chosen(precision="fp16", bfloat16=True) == ("OpenVINO", cpu_has_it)
    assert chosen(**int8) == chosen(precision="int8") == ("ONNX", False)


@pytest.mark.parametrize(
    ("cpu_has_it", "error", "allowed"), [(True, 5e-3, True), (True, 3e-2, False), (False, 0, False)]
)
def test_an_export_allows_bfloat16_only_where_it_stayed_within_its_limit(
    exported, small_ckpt, tmp_path, monkeypatch, cpu_has_it, error, allowed
):
    """The trial computes in FP32 and then adds a known error, so that it is the same on every CPU."""
    graph, run_on_cpu = ir.load(exported(size=32) / "model.onnx"), onnx_files.onnx_on_cpu

    def with_error_in_bfloat16(spec, model):
        backend = run_on_cpu(replace(spec, bfloat16=False), model)

        def run(inputs):
            outputs = backend.run(inputs)
            return {**outputs, "saliency": outputs["saliency"] + error * spec.bfloat16}

        return CpuRunner(spec, backend.library, run)

    monkeypatch.setattr(pipeline, "to_onnx", lambda *_: graph)
    monkeypatch.setattr(library, "has_bfloat16", lambda: cpu_has_it)
    monkeypatch.setattr(onnx_files, "onnx_on_cpu", with_error_in_bfloat16)
    (file,) = export_model(Options(small_ckpt, tmp_path, fp16=True, size=32, backend="onnx")).files
    assert read_spec(file.path).bfloat16 == allowed
    assert any("too much" in note for note in file.checked) == (cpu_has_it and not allowed)
    assert any(note.startswith("bfloat16") for note in file.unchecked) == (not cpu_has_it)


@pytest.mark.parametrize("has_openvino", [False, True])
def test_int8_runs_on_the_library_where_it_passed_its_gate(
    exported, data_set, tmp_path, monkeypatch, caplog, small_ckpt, has_openvino
):
    graph = ir.load(exported(size=32) / "model.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "to_onnx", lambda *_: graph)
        patch.setattr(library, "installed", lambda: has_openvino)
        options = Options(small_ckpt, tmp_path, int8=True, calib=[data_set], tolerance=1, size=32, backend="onnx")
        gated = export_model(options).files[0].checked[0]
    with Engine(tmp_path / "model.onnx") as engine:
        name = engine.backend.library.partition(",")[0]
    assert name.startswith("OpenVINO") == has_openvino
    assert gated.endswith(name)
    assert "accuracy gate" not in caplog.text

    monkeypatch.setattr(library, "installed", lambda: not has_openvino)
    with Engine(tmp_path / "model.onnx", library=None if has_openvino else "openvino"):
        assert f"passed its accuracy gate on {'OpenVINO' if has_openvino else 'ONNX Runtime'}, but" in caplog.text


def test_a_wrong_choice_or_a_damaged_file_gets_one_line(toy, tmp_path):
    with pytest.raises(InputError, match="Choose onnxruntime or openvino"):
        Engine(toy, library="tensorflow")
    with pytest.raises(InputError, match="runs on the CPU"):
        Engine(toy, "cuda", library="openvino")
    (path := tmp_path / "cut.onnx").write_bytes(toy.read_bytes()[40:])
    advice = r'Copy or export it again, or give library="onnxruntime"\.'
    with pytest.raises(BackendError, match=rf"^OpenVINO cannot load the engine \(.+\)\. {advice}$"):
        Engine(path, library="openvino")


@pytest.mark.parametrize(
    "use",
    [
        "runtime.Engine(sys.argv[1], library='openvino')(clips)",
        "Contender('', 'openvino-defaults', sys.argv[1], 'cpu').open(clips).__enter__().timed()",
    ],
)
def test_openvino_sends_nothing(toy, tmp_path, use):
    """Its telemetry package is replaced by one that only leaves a mark, which a plain import must then find."""
    (tmp_path / "openvino_telemetry.py").write_text("open('imported', 'w'); raise ImportError")
    start = "import numpy, runtime; from benchmarks.contenders import Contender"
    start += "; clips = numpy.zeros((1, 4, 64, 64, 3), 'u1')"
    result = python(f"{start}; {use}; assert 'openvino_telemetry' not in sys.modules", toy, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "imported").exists()
    python("import openvino", cwd=tmp_path)
    assert (tmp_path / "imported").exists()
