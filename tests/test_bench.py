import json
import shutil

import onnx
import pytest
import torch
from onnx import numpy_helper

from benchmarks.cli import bench_main
from benchmarks.contenders import Runner
from benchmarks.measure import take_turns

from .helpers import fails, invoke, seeded_state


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
    assert record["versions"]["torch"] in torch.__version__


def test_wrong_results_and_a_wrong_checkpoint_fail(exported, small_ckpt, tmp_path):
    path = shutil.copy(exported(size=32) / "model.onnx", tmp_path)
    assert "Give it as --ckpt" in fails(bench_main, "--engine", path)
    torch.save(seeded_state("resnet18", seed=2), tmp_path / "other.pth")
    assert "was not made from" in fails(bench_main, "--engine", path, "--ckpt", tmp_path / "other.pth")
    model = onnx.load(path)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("resnet.conv1.weight"))
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight)[:, ::-1], weight.name))  # BGR for RGB.
    onnx.save(model, path)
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
