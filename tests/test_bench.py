"""`mam-bench`."""

import json
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from benchmarks import contenders, measure, speed
from benchmarks.baselines import StockExport, baselines
from benchmarks.cli import bench_main
from benchmarks.contenders import Contender, Runner
from benchmarks.measure import take_turns
from benchmarks.tables import print_speed, speed_up
from benchmarks.verify import Verifier
from export.build import build
from export.cross_check import import_polygraphy
from export.onnx_files import engine_file
from mamnet import checkpoint
from mamnet.network import MMN
from runtime import BackendError, Engine
from runtime.backends.cpu import CpuRunner
from runtime.cuda.driver import has_gpu
from runtime.spec import Spec, read_spec

from .helpers import ROOT, fails, invoke, noise, reference, seeded_state

without_gpu = pytest.mark.skipif(has_gpu(), reason="is about machines without a GPU")


class TinyNetwork(torch.nn.Module):
    """It has one of each layer that the stock export treats specially, and is quick to export."""

    name = "paper"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.linear = torch.nn.Conv2d(3, 16, 3, padding=1), torch.nn.Linear(16, 16)
        self.conv.weight.data[0] *= 1e-7  # Trained networks have such dead channels.
        self.register_buffer("positions", torch.randn(1, 16, 48, 48))

    def forward(self, clips):
        x = self.conv(clips.flatten(0, 1).permute(0, 3, 1, 2) / 255).relu()
        x = x + torch.nn.functional.interpolate(self.positions, (32, 32), mode="bicubic", antialias=True)  # As DINOv2.
        x = self.linear(x.permute(0, 2, 3, 1))
        return (x @ x.transpose(2, 3) / 16).mean(-1).reshape(clips.shape[:4]).sigmoid()


@pytest.fixture
def stock(tmp_path):
    return StockExport(TinyNetwork(), tmp_path / "paper.pth", noise(1, 4, 32, 32))


@pytest.fixture
def no_baselines(monkeypatch):
    monkeypatch.setattr(speed, "baselines", lambda *_: [])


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
    assert set(engine["fps"]) == {"1", "2"}
    assert engine["peak_memory_mb"] > 40
    assert engine["open_seconds"] > 0
    assert engine["parameters"] == stock["parameters"] == sum(map(torch.numel, MMN("resnet18").parameters()))
    assert engine["model_mib"] == (exported(size=32) / "model.onnx").stat().st_size / 2**20
    assert record["versions"]["torch"] in torch.__version__


def test_an_engine_that_takes_2_ms_a_frame_has_500_fps_at_any_batch_size(exported, no_baselines, monkeypatch):
    frames = []

    def submit(self, inputs, outputs, real=CpuRunner.submit):
        frames.append(np.prod(inputs["clips"].shape[:2]))
        return real(self, inputs, outputs)

    def seconds(work):
        frames.clear()
        work()
        return 0.002 * sum(frames)

    monkeypatch.setattr(CpuRunner, "submit", submit)
    monkeypatch.setattr(measure, "seconds", seconds)
    result = speed.benchmark([exported(size=32) / "model.onnx"], batches=[3], runs=1, device="cpu", memory=False)
    (row,) = result["rows"]
    assert row["fps"] == pytest.approx({"1": 500, "3": 500})
    assert row["host_to_host"]["median_ms"] == pytest.approx(8)


def test_a_lite_engine_is_timed_beside_stock_lite_and_the_papers_network(
    exported, lite_ckpt, small_ckpt, monkeypatch, capsys
):
    def with_one_stock_export(stock, *options):  # The paper's own is tested above.
        if stock.network.name == "lite":
            return baselines(stock, *options)
        return [Contender("PyTorch FP32", "eager", stock.checkpoint, "cpu")]

    monkeypatch.setattr(speed, "stock_network", lambda network: checkpoint.load(small_ckpt))
    monkeypatch.setattr(speed, "baselines", with_one_stock_export)
    path = exported(ckpt=lite_ckpt, motion=True, max_batch=2, backend="auto") / "model.onnx"
    result = speed.benchmark([path], runs=1, device="cpu", memory=False)
    assert [(row["name"], row["network"]) for row in result["rows"][:4]] == [
        (str(path), "lite"),
        ("PyTorch FP32", "paper"),
        ("PyTorch FP32 (lite)", "lite"),
        ("Stock FP32, ONNX Runtime (lite)", "lite"),
    ]
    engine, paper, _, stock, *_ = result["rows"]
    assert engine["parity"]
    assert max(row["error"]["max"] for row in (paper, stock)) < 1e-3  # Each is compared with its own network.
    assert stock["parameters"] == pytest.approx(engine["parameters"], rel=1e-3) != paper["parameters"]

    for row, milliseconds in ((engine, 10), (stock, 15), (paper, 60)):
        row["host_to_host"]["median_ms"] = milliseconds
    print_speed(result | {"rows": [engine, stock, paper]})
    lines = capsys.readouterr().out.splitlines()
    speed_ups = [match[1].split() for line in lines if (match := re.search(r" / \S+((?: +\d\.\d\d)+) ", line))]
    assert speed_ups == [["1.50", "6.00"], ["1.00", "4.00"], ["1.00"]]


def test_a_record_from_before_the_lite_baselines_still_prints(capsys):
    record = json.loads((ROOT / "docs/results/cpu-lite.json").read_text())
    print_speed(record)
    assert f"{speed_up(record['rows'][0], record['rows']):.2f}" == "6.15"
    assert " 6.15 " in capsys.readouterr().out


def test_wrong_results_and_a_wrong_checkpoint_fail(exported, small_ckpt, no_baselines, tmp_path):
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
    assert [timing.compute.median_ms for timing in take_turns(runners, 2)] == [2000, 2000]
    assert "".join(order) == "ab" * 7


def test_a_baseline_that_fails_is_a_row_that_says_why(exported, monkeypatch, capsys):
    def compiled_lazily(network, **_):
        def call(clips):
            raise RuntimeError("no C compiler\nand a long trace")

        return call

    failures = iter(["", "The GPU is full."])  # One for each batch size.

    def failing_baselines(stock, precisions, device, compiled):
        eager = Contender("PyTorch FP32", "eager", stock.checkpoint, device)
        return [
            replace(eager, failure=next(failures)),
            replace(eager, name="torch.compile", kind="compiled"),
            replace(eager, name="PyTorch on CUDA", device="cuda:0"),
        ]

    monkeypatch.setattr(speed, "baselines", failing_baselines)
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


@without_gpu
def test_nothing_stands_in_for_a_tensorrt_that_cannot_build(stock, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")  # It would build a plan if it were not asked for that GPU.
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(stock, "onnx_file", lambda *_: tmp_path / "stock.onnx")
    *_, plan, polygraphy, onnxruntime = baselines(stock, {"fp16"}, "cuda:1", True)
    assert [(row.name, row.failure.partition(" (")[0]) for row in (plan, polygraphy, onnxruntime)] == [
        ("Stock FP16, TensorRT", "No NVIDIA GPU can be used here"),
        ("Stock FP16, TensorRT in Polygraphy", "No NVIDIA GPU can be used here"),
        ("Stock FP16, ONNX Runtime", ""),
    ]


def test_on_a_gpu_each_precision_has_its_own_stock_plan(stock, monkeypatch):
    monkeypatch.setattr(stock, "plan", lambda precision, device: Path(precision))
    monkeypatch.setattr(stock, "onnx_file", lambda *_: Path())
    plans = [row for row in baselines(stock, {"fp32", "int8"}, "cuda:0", False) if row.name.endswith("TensorRT")]
    assert [(row.name, row.path.name, row.precision, row.allows_tf32) for row in plans] == [
        ("Stock FP16, TensorRT", "fp16", "fp16", True),
        ("Stock FP32 with TF32, TensorRT", "fp32", "fp32", True),
        ("Stock INT8, TensorRT", "int8", "int8", True),
    ]


@without_gpu
def test_the_stock_int8_plan_is_built_with_tensorrts_defaults_from_symmetric_int8(stock, monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    tf32 = []

    def build_network(builder, network, config, real=trt.Builder.build_serialized_network):
        tf32.append(config.get_flag(trt.BuilderFlag.TF32))
        return real(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", build_network)
    assert read_spec(stock.plan("int8", None)).precision == "int8"
    assert tf32 == [True]

    path = stock.onnx_file("int8", "gpu")
    conv, linear, attention = (node for node in ir.load(path).graph if node.op_type in ("Conv", "MatMul"))
    for value in (*conv.inputs[:2], *linear.inputs):
        _, scale, zero_point = value.producer().inputs
        assert (value.producer().op_type, value.dtype) == ("DequantizeLinear", ir.DataType.FLOAT16)
        assert scale.const_value.numpy().all()
        assert (zero_point.dtype, zero_point.const_value.numpy().any()) == (ir.DataType.INT8, False)
    assert "DequantizeLinear" not in [value.producer().op_type for value in attention.inputs]
    clips = noise(1, 4, 32, 32)
    with Engine(path, "cpu") as engine, torch.no_grad():
        expected = stock.network(torch.from_numpy(clips)).numpy()
        assert np.abs(engine(clips) - expected).mean() < 0.1 * expected.std()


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


@without_gpu
def test_a_plan_that_is_wrong_only_at_its_largest_batch_fails_and_goes_to_polygraphy(small_ckpt, tmp_path):
    spec = Spec(32, max_batch=3, motion=True)

    def run(inputs):
        clips = inputs["clips"]
        maps = {"saliency": reference(small_ckpt, clips), "motion": reference(small_ckpt, clips, motion=True)}
        if len(clips) == spec.max_batch:
            maps["saliency"] = maps["saliency"][::-1]
        return maps | {"check": np.zeros(spec.outputs["check"].at(len(clips)))}

    contender = Contender("ours", "engine", tmp_path / "model.plan", "cuda:0", ours=True)
    contender.path.write_text("Not a plan.")
    with Engine(CpuRunner(spec, "tensorrt_rtx 1.7", run)) as engine:
        verifier = Verifier({"paper": checkpoint.load(small_ckpt)}, spec.size)
        fields = verifier.verify(contender, Runner("", None, None, engine=engine))
    assert fields["parity"] is False
    assert "model.failed" in fields["second_opinion"]
    (inputs,) = pytest.importorskip("polygraphy.json").load_json(str(tmp_path / "model.failed/inputs.json"))
    assert len(inputs["clips"]) == spec.max_batch
