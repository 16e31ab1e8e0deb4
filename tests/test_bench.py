import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from benchmarks import contenders, speed
from benchmarks.baselines import baselines
from benchmarks.cli import bench_main
from benchmarks.contenders import Contender, Runner
from benchmarks.measure import take_turns
from benchmarks.results_check import ResultsCheck
from benchmarks.tables import print_speed
from export.build import build
from export.polygraphy_setup import import_polygraphy
from export.second_opinion import Opinion
from export.tracing import engine_file
from mamnet import checkpoint
from mamnet.network import MMN
from runtime import BackendError, Engine
from runtime.cuda.driver import has_gpu
from runtime.spec import Spec, read_spec

from .helpers import fails, invoke, noise, seeded_state

without_gpu = pytest.mark.skipif(has_gpu(), reason="is about machines without a GPU")


def test_the_table_and_its_record(exported, tmp_path):
    result = invoke(
        bench_main,
        "--engine",
        exported(size=32) / "model.onnx",
        "--runs",
        2,
        "--batch",
        2,
        "--json",
        tmp_path / "b.json",
    )
    assert result.exit_code == 0, result.output
    assert "published, not measured here" in result.stdout
    record = json.loads((tmp_path / "b.json").read_text())
    engine, pytorch, stock, *_ = record["rows"]
    assert (engine["parity"], pytorch["name"], stock["ours"]) == (True, "PyTorch FP32", False)
    assert engine["gmacs"] < stock["gmacs"]
    assert stock["error"]["max"] < 1e-3
    assert engine["fps"]["1"] == pytest.approx(4000 / engine["host_to_host"]["median_ms"])
    assert set(engine["fps"]) == {"1", "2"}
    assert engine["peak_memory_mb"] > 40
    assert engine["open_seconds"] > 0
    assert engine["parameters"] == stock["parameters"] == sum(map(torch.numel, MMN("resnet18").parameters()))
    assert engine["model_mib"] == (exported(size=32) / "model.onnx").stat().st_size / 2**20
    assert record["versions"]["torch"] in torch.__version__


def test_wrong_results_and_a_wrong_checkpoint_fail(exported, small_ckpt, tmp_path):
    path = shutil.copy(exported(size=32) / "model.onnx", tmp_path)
    assert "Give it as --ckpt" in fails(bench_main, "--engine", path)
    torch.save(seeded_state("resnet18", seed=2), tmp_path / "other.pth")
    assert "was not made from" in fails(bench_main, "--engine", path, "--ckpt", tmp_path / "other.pth")
    model = ir.load(path)
    weight = model.graph.initializers["net.encoder.resnet.conv1.weight"]
    weight.const_value = ir.tensor(weight.const_value.numpy()[:, ::-1].copy())  # BGR for RGB.
    Path(path).write_bytes(engine_file(model, read_spec(Path(path))))
    assert "too far from PyTorch" in fails(
        bench_main, "--engine", path, "--ckpt", small_ckpt, "--runs", 1, "--no-memory"
    )


def test_contenders_take_turns_after_a_warm_up():
    order = []
    runners = [
        Runner("", None, lambda name=name: order.append(name), iter([9.0] * 5 + [1, 3]).__next__) for name in "ab"
    ]
    assert [compute.median_ms for _, compute in take_turns(runners, 2)] == [2000, 2000]
    assert "".join(order) == "ab" * 7


def test_a_baseline_that_fails_is_a_row_that_says_why(exported, monkeypatch, capsys):
    def compiled_lazily(network, **_):
        def call(clips):
            raise RuntimeError("no C compiler\nand a long trace")

        return call

    def field(network, spec, precisions, device, compiled, ckpt):
        eager = Contender("PyTorch FP32", "eager", ckpt, device)
        return [
            replace(eager, failure="The GPU is full." if spec.max_batch > 1 else ""),
            replace(eager, name="torch.compile", kind="compiled"),
            replace(eager, name="PyTorch on CUDA", device="cuda:0"),
        ]

    monkeypatch.setattr(speed, "baselines", field)
    monkeypatch.setattr(torch, "compile", compiled_lazily)
    monkeypatch.setattr(torch.version, "cuda", None)
    result = speed.benchmark(
        [exported(size=32) / "model.onnx"], batches=[2], runs=1, device="cpu", memory=False, library="onnxruntime"
    )
    assert result["rows"][0]["library"].startswith("ONNX Runtime")
    assert [list(row["fps"]) for row in result["rows"]] == [["1", "2"], ["1"]]
    causes = {(failure["name"], failure["batch"]): failure["cause"] for failure in result["not_run"]}
    assert "CPU-only build" in causes.pop(("PyTorch on CUDA", 1))
    assert causes == {("torch.compile", 1): "RuntimeError: no C compiler.", ("PyTorch FP32", 2): "The GPU is full."}

    print_speed(result)
    table = capsys.readouterr().out
    assert "Not run: RuntimeError: no C compiler." in table
    assert "Not run at batch 2: The GPU is full." in table
    print_speed(result | {"rows": result["rows"][:1]})  # With no baseline at all.
    assert "model.onnx" in capsys.readouterr().out


def test_nothing_stands_in_for_a_tensorrt_that_cannot_build(small_ckpt, tmp_path, monkeypatch):
    def no_builder(device):
        raise BackendError(f"No builder on {device}.")

    monkeypatch.setattr("benchmarks.baselines.find_builder", no_builder)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("benchmarks.stock.export_stock", lambda *_: {"fp16": tmp_path / "stock.onnx"})
    *_, plan, polygraphy, onnxruntime = baselines(None, Spec(32), {"fp16"}, "cuda:1", True, small_ckpt)
    assert [(contender.name, contender.failure) for contender in (plan, polygraphy, onnxruntime)] == [
        ("Stock FP16, TensorRT", "No builder on cuda:1."),
        ("Stock FP16, TensorRT in Polygraphy", "No builder on cuda:1."),
        ("Stock FP16, ONNX Runtime", ""),
    ]


def test_on_a_gpu_each_precision_has_its_own_stock_plan(small_ckpt, monkeypatch):
    monkeypatch.setattr("benchmarks.baselines._plan", lambda graph, device: Path())
    field = baselines(None, Spec(32), {"fp32", "int8"}, "cuda:0", False, small_ckpt)
    assert [c.name for c in field if c.name.endswith("TensorRT")] == ["Stock FP16, TensorRT", "Stock FP32, TensorRT"]


def test_pytorch_fp32_is_not_tf32(small_ckpt, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    network = torch.nn.Identity()
    network.register_forward_hook(lambda *_: seen.append((cudnn.allow_tf32, cudnn.benchmark)))
    monkeypatch.setattr(checkpoint, "load", lambda path: network)
    with Contender("PyTorch FP32", "eager", small_ckpt, "cpu").open(noise(1, 4, 32, 32)) as runner:
        runner.timed()
    assert seen == [(False, True)]
    assert (cudnn.allow_tf32, cudnn.benchmark) == (True, False)


@without_gpu
def test_the_polygraphy_row(toy, tmp_path, monkeypatch):
    """Its TrtRunner gets as far as the driver. Then its runner for ONNX, which has the same interface, goes on."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr("os.environ", dict(contenders.os.environ))
    monkeypatch.setattr(contenders, "Device", lambda index: nullcontext())
    contender = Contender("Stock", "polygraphy", build(toy, tmp_path / "stock.plan").path, "cuda:0")
    clips = noise(1, 4, 64, 64)
    with pytest.raises(BackendError, match=r"(?i)Polygraphy cannot run the plan \(.*cuda"), contender.open(clips):
        pass

    import_polygraphy(rtx=True)
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx

    monkeypatch.setattr("polygraphy.backend.trt.TrtRunner", lambda _: OnnxrtRunner(SessionFromOnnx(str(toy))))
    with contender.open(clips) as runner, Engine(toy, "cpu") as engine:
        assert "Polygraphy" in runner.library
        np.testing.assert_allclose(runner.maps(), engine(clips), atol=1e-6)


def test_a_plan_that_is_wrong_only_in_a_batch_fails_and_gets_a_second_opinion(
    exported, small_ckpt, tmp_path, monkeypatch
):
    class WrongInBatches(Engine):
        def __call__(self, clips):
            return super().__call__(clips)[::-1]

    def ask(plan, onnx, spec, device, case, folder):
        return Opinion(False, f"{len(case.inputs['clips'])} clips in {folder.name}")

    monkeypatch.setattr("benchmarks.results_check.ask_polygraphy", ask)
    contender = Contender("ours", "engine", tmp_path / "model.plan", "cuda:0", ours=True)
    with WrongInBatches(exported(motion=True, max_batch=2) / "model.onnx", "cpu") as engine:
        fields = ResultsCheck(checkpoint.load(small_ckpt), 64).fields(contender, Runner("", None, None, engine=engine))
    assert (fields["parity"], fields["second_opinion"]) == (False, "2 clips in model.failed")
