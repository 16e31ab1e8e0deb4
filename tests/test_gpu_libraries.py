"""What users are told when a driver or library cannot do its job, and how the libraries are set up on a GPU.

The driver is the fake one, and ONNX Runtime's CUDA provider is a stand-in.
"""

import configparser
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from packaging.requirements import Requirement

from runtime import BackendError, Engine
from runtime.backends.onnxruntime.program import BATCH_AXIS
from runtime.backends.onnxruntime.sessions import CUDA, new_session, session_options
from runtime.backends.pytorch.gpu_support import explained, full_precision_settings, require_torch_cuda
from runtime.errors import UnavailableError
from runtime.spec import Spec

from .fake_gpu import fake_driver, on_cpu, queue_network
from .helpers import ROOT, noise, python

fake = pytest.fixture(fake_driver, name="fake")

SPEC = Spec(32, max_batch=4, precision="fp16")
NO_CUDNN = (
    "Error in execution: Non-zero status code returned while running Conv node. Name:'stem' Status Message: "
    + "/onnxruntime_src/core/providers/cuda/cuda_kernel.h " * 9
    + "\ncuDNN is unavailable or disabled for CUDA Execution Provider: dlopen failed"
)


@pytest.fixture
def cuda_provider(fake, monkeypatch):
    """Its `sessions` are those made for CUDA. Its `failure(session)` may give the message that a run fails with."""
    provider, cpu_session = SimpleNamespace(sessions=[], failure=lambda session: None), onnxruntime.InferenceSession

    class Session:
        def __init__(self, settings):
            self.settings, self.threads, self.batches = settings, set(), set()
            provider.sessions.append(self)

        def get_providers(self):
            return [CUDA]

        def io_binding(self):
            binding = SimpleNamespace(addresses={})

            def bind(name, device, index, dtype, shape, address):
                binding.batch, binding.addresses[name] = shape[0], address

            binding.bind_input = binding.bind_output = bind
            return binding

        def run_with_iobinding(self, binding, options):
            if message := provider.failure(self):
                raise RuntimeError(message)
            self.threads.add(threading.get_ident())
            self.batches.add(binding.batch)
            queue_network(fake, SPEC, int(self.settings["user_compute_stream"]), binding.batch, binding.addresses)

    def either_session(model, options, providers, **more):
        if providers[0][0] == CUDA:
            return Session(providers[0][1])
        return cpu_session(model, options, providers=providers, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", either_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")
    return provider


@pytest.fixture
def onnx_path(tmp_path):
    (tmp_path / "model.onnx").write_text(SPEC.dumps())
    return tmp_path / "model.onnx"


def test_onnx_runtime_has_a_session_for_each_graph_and_runs_on_one_thread(cuda_provider, onnx_path):
    clips = noise(4, 4, 32, 32)
    with Engine(onnx_path) as engine, ThreadPoolExecutor(4) as threads:
        for batch, maps in enumerate(threads.map(lambda batch: engine(clips[:batch]), range(1, 5)), 1):
            np.testing.assert_array_equal(maps, on_cpu(SPEC)(clips[:batch]))
    made = [(s.settings["enable_cuda_graph"], s.settings["prefer_nhwc"], s.batches) for s in cuda_provider.sessions]
    assert made == [("1", "1", {4}), ("1", "1", {1}), ("0", "1", {2, 3})]
    assert len(set.union(*(session.threads for session in cuda_provider.sessions))) == 1


def test_onnx_runtime_runs_without_a_graph_that_it_cannot_record(cuda_provider, onnx_path, caplog):
    cuda_provider.failure = lambda session: "CUDA failure 901" if session.settings["enable_cuda_graph"] == "1" else None
    with Engine(onnx_path, "cuda") as engine:
        np.testing.assert_array_equal(engine(noise(5, 4, 32, 32)), on_cpu(SPEC)(noise(5, 4, 32, 32)))
    assert "No CUDA graph could be recorded" in caplog.text


def test_a_graphs_batch_size_fixes_every_shape_of_an_export(exported, tmp_path):
    options = session_options()
    options.add_free_dimension_override_by_name(BATCH_AXIS, 2)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fixed.onnx")
    model = (exported(motion=True, max_batch=2) / "model.onnx").read_bytes()
    assert new_session(model, options, "CPUExecutionProvider").get_inputs()[0].shape[0] == 2
    assert "Shape" not in {node.op_type for node in onnx.load(tmp_path / "fixed.onnx").graph.node}


def test_onnx_runtimes_thread_outlives_the_main_one():
    code = """
import threading
from runtime.backends.onnxruntime.program import RunThread
thread = RunThread()
threading.Thread(target=lambda: (threading.main_thread().join(), thread.call(lambda: print("ran")))).start()"""
    assert python(code).stdout == "ran\n"


def test_a_failure_in_a_later_run_is_our_error_and_the_engine_goes_on(cuda_provider, onnx_path):
    with Engine(onnx_path) as engine:
        cuda_provider.failure = lambda session: "CUDA failure 2: out of memory"
        with pytest.raises(BackendError, match=r"cannot run the engine \(CUDA failure 2.*smaller --max-batch"):
            engine(noise(4, 32, 32))
        cuda_provider.failure = lambda session: None
        assert engine(noise(4, 32, 32)).any()


@pytest.mark.parametrize(
    ("machine", "failure", "message"),
    [
        ({"version": 12040}, None, r"driver is too old: it runs CUDA 12\.4, .* needs CUDA 13\. .* to 580 or later"),
        ({"architecture": (6, 1)}, None, r"Fake GPU \(sm61\) is too old .* needs sm75"),
        ({}, NO_CUDNN, r"dlopen failed\)\. cuDNN 9 is missing or broken\. Run pip uninstall"),
        ({}, "CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available", "no code for this GPU"),
    ],
    ids=["old driver", "old GPU", "no cuDNN", "new GPU"],
)
def test_a_gpu_that_cannot_be_used_is_explained_at_opening_and_by_default_the_cpu_runs(
    fake, cuda_provider, toy, caplog, machine, failure, message
):
    vars(fake).update(machine)
    cuda_provider.failure = lambda session: failure
    with pytest.raises(BackendError, match=message) as caught:
        Engine(toy, "cuda")
    assert "Export it again" not in str(caught.value)
    with Engine(toy) as engine:
        assert (engine.device, engine(noise(4, 64, 64)).shape) == ("cpu", (4, 64, 64))
    assert caplog.messages == [f"Running on the CPU, because the GPU cannot be used. {caught.value}"]
    del caught
    caplog.clear()


def test_a_plan_names_an_old_driver(fake, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    fake.version = 12040
    (tmp_path / "model.plan").write_text(Spec(built_by="tensorrt_rtx 1.7").dumps())
    with pytest.raises(BackendError, match=r"driver is too old.*tensorrt_rtx .* needs CUDA 13"):
        Engine(tmp_path / "model.plan")


@pytest.mark.parametrize(
    ("built_for", "message"), [(None, "CPU-only build.*Install a CUDA build"), ("13.0", "driver is too old.*PyTorch")]
)
def test_a_torch_that_cannot_use_the_gpu_is_explained(fake, monkeypatch, built_for, message):
    fake.version = 12040
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(BackendError, match=message):
        require_torch_cuda()


@pytest.mark.parametrize(
    ("message", "kind", "advice"),
    [
        ("cuDNN error: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED", UnavailableError, "cuDNN is missing, broken"),
        ("cuDNN version incompatibility: PyTorch was compiled against (9, 8)", UnavailableError, "cuDNN is missing"),
        ("CUDA error: no kernel image is available for execution", UnavailableError, "supports this GPU"),
        ("CUDA error: out of memory", UnavailableError, "Free some GPU memory"),
        ("CUDA error: an illegal memory access was encountered", BackendError, "nvidia-smi"),
    ],
)
def test_torch_tells_a_problem_of_the_machine_from_a_crash(message, kind, advice):
    with pytest.raises(BackendError, match=advice) as raised, explained():
        raise RuntimeError(message)
    assert type(raised.value) is kind


@pytest.fixture
def torch_settings():
    """A function that reads PyTorch's settings, with None for one that raises an error. They are reset afterwards."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    readers = {
        "enabled": lambda: cudnn.enabled,
        "benchmark": lambda: cudnn.benchmark,
        "conv": lambda: cudnn.conv.fp32_precision,
        "rnn": lambda: cudnn.rnn.fp32_precision,
        "matmul": lambda: matmul.fp32_precision,
        "old conv": lambda: cudnn.allow_tf32,
        "old matmul": lambda: matmul.allow_tf32,
        "old precision": torch.get_float32_matmul_precision,
    }

    def read(reader):
        with suppress(RuntimeError):
            return reader()

    yield lambda: {name: read(reader) for name, reader in readers.items()}
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = cudnn.enabled = True


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    "application",
    [
        "pass",
        "backends.cuda.matmul.allow_tf32 = True",
        "backends.cudnn.allow_tf32 = backends.cudnn.enabled = False",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cudnn.rnn.fp32_precision = 'ieee'",
        "backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_off_for_us_and_then_the_applications_settings_return(torch_settings, application):
    exec(application, {"torch": torch, "backends": torch.backends})
    before = torch_settings()
    with full_precision_settings():
        during = torch_settings()
    assert torch_settings() == before
    assert (during["enabled"], during["benchmark"]) == (True, True)
    assert "tf32" not in (during["conv"], during["matmul"])
    # torch.compile reads the older switches, so each that was readable must still be.
    for name, off in {"old conv": False, "old matmul": False, "old precision": "highest"}.items():
        assert during[name] == off or during[name] is before[name] is None


def brought_by(extra, python_version, machine="x86_64"):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    wanted = map(Requirement, filter(None, config["options.extras_require"][extra].splitlines()))
    machine = {"python_version": python_version, "platform_machine": machine, "sys_platform": "linux"}
    return {each.name: each for each in wanted if not each.marker or each.marker.evaluate(machine)}


def test_the_gpu_extra_brings_one_onnx_runtime_and_no_second_cudnn():
    for version, runtime in [("3.10", "onnxruntime"), ("3.11", "onnxruntime-gpu"), ("3.13", "onnxruntime-gpu")]:
        assert [name for name in brought_by("gpu", version) if name.startswith("onnxruntime")] == [runtime]


@pytest.mark.parametrize(("extra", "cuda"), [("gpu", 13), ("rtx", 13), ("tensorrt", 13), ("cuda12", 12)])
def test_each_gpu_extra_lets_cuda_core_choose_bindings_that_it_accepts(extra, cuda):
    assert brought_by(extra, "3.12")["cuda-core"].extras == {f"minimal-sysctk{cuda}"}
    assert "1.3" not in brought_by(extra, "3.10")["cuda-core"].specifier


def test_only_the_tensorrt_extra_needs_nvidias_own_index():
    for extra in ("gpu", "rtx", "cuda12", "cuda13"):
        assert not {"tensorrt", "tensorrt-cu13"} & set(brought_by(extra, "3.12"))
    assert "tensorrt-rtx" in brought_by("gpu", "3.12")
