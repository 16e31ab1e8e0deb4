"""The toolkit as users meet it: installed, through the README's commands, and in the examples."""

import graphlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions

import cv2
import grimp
import numpy as np
import pytest
import torch
from packaging.specifiers import SpecifierSet
from scipy.special import expit, logit

from export import parity
from mamnet import checkpoint, pretrained
from runtime import Engine, InputError

from .helpers import BIN, COMMANDS, ROOT, SHARED, ball, needs_shared, python, seeded_state
from .videos import balls, read_video, write_video

PACKAGES = ["runtime", "mamnet", "calibration", "export", "benchmarks"]
TORCH_MODULES = ["torch", "torchvision", "timm", "safetensors", "huggingface_hub", "tensorboard"]
ONNX_MODULES = ["onnx", "onnx_ir", "onnxscript", "onnxruntime", "openvino", "polygraphy"]
LICENCES = ["LICENSE", "LICENSE-APACHE", "LICENSE-WEIGHTS"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def readme_run(once):
    """A folder in which the README's `mam-` commands and its Python have run, on the default weights."""
    try:
        pretrained.load_network(None)
    except InputError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("needs lite's encoder, which cannot be downloaded here")

    def make(folder):
        readme = (ROOT / "README.md").read_text(encoding="utf-8")
        run(sys.executable, ROOT / "examples/sample_video.py", folder / "video.mp4")
        commands = re.findall(r"^mam-.*", readme, re.MULTILINE)
        assert len(commands) >= 3
        for name, *arguments in (shlex.split(command, comments=True) for command in commands):
            quick = ["--runs", 1, "--no-memory", "--no-compile"] if name == "mam-bench" else []
            run(BIN / name, *arguments, *quick, cwd=folder)
        (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
        run(sys.executable, "-c", code, cwd=folder)

    return once("readme", make)


def test_the_readmes_commands_work(readme_run):
    assert read_video(readme_run / "overlay.mp4").shape == (24, 360, 480, 3)


def test_the_default_is_lite_and_says_that_it_is_not_for_commercial_use(readme_run):
    report = json.loads((readme_run / "model.json").read_text())
    assert (report["engine"]["network"], report["non_commercial"]) == ("lite", True)


@needs_shared
def test_the_shipped_weights_find_the_objects_in_real_frames(readme_run, tmp_path):
    contenders = ["--engine", readme_run / "model.onnx", "--ckpt", "starter"]
    run(BIN / "mam-eval", *contenders, "--data", SHARED / "davis-val", "--json", tmp_path / "s.json")
    lite = json.loads((tmp_path / "s.json").read_text())
    assert lite["s_measure"] > 0.96
    assert lite["others"][0]["library"].startswith("PyTorch")
    assert lite["others"][0]["s_measure"] > 0.89


@pytest.mark.parametrize(
    ("gain", "shift", "passes"), [(1, 0.01, True), (1, 1, False), (1, -1, False), (2, 0, False), (0.5, 0, False)]
)
def test_the_check_notices_wrong_logits_though_lite_is_sure_of_the_probe_clip(readme_run, gain, shift, passes):
    with Engine(readme_run / "model.onnx", "cpu") as engine:
        maps = engine(parity.synthetic_batch(engine.spec))
    difference = parity.compare({"saliency": expit(gain * logit(maps) + shift)}, {"saliency": maps})
    assert difference.mean < parity.FP16_MEAN
    assert difference.within(engine.spec) == passes


def test_lite_finds_nothing_in_plain_texture(readme_run):
    leaves = cv2.resize(
        np.random.default_rng(0).integers((10, 60, 10), (70, 150, 60), (60, 90, 3), np.uint8), (640, 360)
    )
    with Engine(readme_run / "model.onnx", "cpu") as engine:
        assert max(saliency.max() for saliency in engine.stream([leaves] * 4)) < 0.5


def test_the_starter_is_small_and_has_both_heads():
    state = checkpoint.read_state(pretrained.STARTER_FILE)
    assert pretrained.STARTER_FILE.stat().st_size <= 18e6
    assert {"decoder.final_conv.3.bias", "motion.6.bias"} <= set(state)
    assert {tensor.dtype for tensor in state.values()} == {torch.half}


def test_the_starter_refuses_another_backbone(tmp_path):
    torch.save(seeded_state("resnet18"), tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"is not the encoder.*resnet50"):
        pretrained.load_network(pretrained.STARTER, tmp_path / "other.pth")


def test_offline_the_error_says_how_to_supply_the_backbone(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    result = python(
        "from export.cli import export_main; export_main()", "--ckpt", "starter", "--backend", "onnx", cwd=tmp_path
    )
    assert result.returncode == 3
    assert re.search(r"Fetch https://huggingface.co/\S+ elsewhere, and give it as --backbone-file.\n$", result.stderr)


def test_the_wheel_contains_every_module_and_the_licences_and_runs_outside_the_checkout(toy, tmp_path):
    source = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md", *LICENCES):
        shutil.copy(ROOT / name, source)
    site = tmp_path / "site"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # By way of an sdist.
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert all((site / path).is_file() for path in wanted)
    (installed,) = distributions(path=[str(site)])
    assert installed.metadata["License-Expression"].startswith("MIT AND LicenseRef-Noncommercial-Weights")
    assert sorted(installed.metadata.get_all("License-File")) == LICENCES
    terms = installed.read_text("licenses/LICENSE-WEIGHTS")
    assert "NOT FOR COMMERCIAL USE" in terms
    assert {path.as_posix() for path in wanted if path.suffix == ".safetensors"} == set(
        re.findall(r"mamnet/\S+", terms)
    )
    scripts = "from importlib.metadata import *; [script.load() for script in distribution('mam-vsod').entry_points]"
    assert python(scripts, cwd=site).returncode == 0
    code = f"from runtime import cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    video = write_video(tmp_path / "a.mp4", balls())
    result = python(code, video, "--engine", toy, "-o", tmp_path / "b.mp4", without=["torch"], cwd=site)
    assert len(read_video(tmp_path / "b.mp4")) == 9, result.stderr


def test_no_module_imports_one_that_leads_back_to_it():
    """import-linter compares only siblings, so it misses a cycle through a package's __init__.py."""
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "runtime.engine" in graphlib.TopologicalSorter(imports).static_order()  # A cycle raises CycleError.


def test_the_runtime_imports_itself_only_by_relative_names_so_that_an_app_can_vendor_it():
    for path in (ROOT / "runtime").rglob("*.py"):
        assert not re.search(r"^\s*(from|import) runtime\b", path.read_text(encoding="utf-8"), re.MULTILINE), path


def test_the_base_install_needs_no_extra():
    code = """
import importlib, pkgutil, runtime.cli, runtime.video
for module in pkgutil.walk_packages(runtime.video.__path__, "runtime.video."):
    importlib.import_module(module.name)"""
    result = python(code, without=[*TORCH_MODULES, *ONNX_MODULES, "psutil", "py_sod_metrics", "ray", "cuda"])
    assert result.returncode == 0, result.stderr


def test_scoring_finished_maps_needs_only_the_eval_extra(data_set, tmp_path):
    for labels in data_set.glob("*/GT_object_level"):
        shutil.copytree(labels, tmp_path / labels.parent.name)
    # SciPy fails if `without` blocks torch, so look at what was loaded instead.
    code = "from benchmarks.cli import eval_main; eval_main(); print(*sys.modules)"
    result = python(code, "--pred", tmp_path, "--data", data_set)
    assert (result.returncode, "MAE" in result.stdout) == (0, True), result.stderr
    assert not {*TORCH_MODULES, *ONNX_MODULES, "ray"} & set(result.stdout.splitlines()[-1].split())


def test_the_requirements_admit_the_last_releases_for_python_3_10():
    last = {
        "av": "17.1.0",
        "cyclopts": "4.25.3",
        "onnxruntime": "1.23.2",
        "openvino": "2026.4.1",
        "pillow-heif": "1.8.1",
    }
    for name, version in last.items():
        bounds = re.findall(rf"^ +{name}([<>=][^;\n]*)", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
        assert bounds and version in SpecifierSet(",".join(bounds)), name


def test_help_loads_no_heavy_library():
    code = "from pkgutil import resolve_name\nfor entry_point in sys.argv[1:]: resolve_name(entry_point)(['--help'])"
    result = python(code, *COMMANDS.values(), without=["torch", "cv2", "av", "onnx", "onnxruntime", "cuda"])
    assert result.stdout.count("Usage:") == 6, result.stderr


def test_onnx_runtime_starts_no_telemetry(toy, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    code = "import os, runtime; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'; runtime.Engine(sys.argv[1], 'cpu')"
    assert python(code, toy).returncode == 0
    assert not list(tmp_path.iterdir())  # Telemetry would store a device identifier here.


def test_the_camera_example(toy, tmp_path):
    lines = run(sys.executable, ROOT / "examples/camera.py", toy, write_video(tmp_path / "a.mp4", balls())).splitlines()
    assert len(lines) == 9
    assert list(map(int, lines[0].split())) == pytest.approx(cv2.boundingRect(ball()[1]), abs=2)


def test_the_tensor_example(toy):
    assert run(sys.executable, ROOT / "examples/gpu_tensors.py", toy).startswith("(2, 4, 64, 64)")


def test_the_web_example(toy):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, ROOT / "examples/web_server.py", toy, "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()

            def error(t):
                frame, mask = ball(t)
                with opener.open(url, cv2.imencode(".png", frame[..., ::-1])[1].tobytes(), timeout=60) as reply:
                    return cv2.absdiff(cv2.imdecode(np.frombuffer(reply.read(), np.uint8), 0), mask).mean()

            with ThreadPoolExecutor(4) as pool:
                assert max(pool.map(error, range(16))) < 3
        finally:
            server.kill()
