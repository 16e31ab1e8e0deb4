"""Opening and running plans, on the fake driver and a stand-in for TensorRT's engine and contexts."""

import json
import shutil
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest

from runtime import AccuracyError, BackendError, Engine, InputError, probe
from runtime.backends import tensorrt
from runtime.backends.tensorrt import libraries
from runtime.backends.tensorrt.program import Profile, best_profile
from runtime.errors import UnavailableError
from runtime.spec import Spec, read_spec

from .fake_gpu import fake_driver, on_cpu, queue_network
from .helpers import noise

trt = pytest.importorskip("tensorrt_rtx")
fake = pytest.fixture(fake_driver, name="fake")

SPEC = Spec(32, max_batch=4)
TWO_PROFILES, SCRATCH = [(1, 1, 1), (1, 4, 4)], 4096


class Plan:
    def __init__(self, fake, spec=SPEC, profiles=TWO_PROFILES):
        self.fake, self.spec, self.profiles, self.runs = fake, spec, profiles, []
        self.tensors = spec.inputs | spec.outputs
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(profiles)
        self.device_memory_size_v2 = SCRATCH

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_shape(self, name):
        return trt.Dims(self.tensors[name].at(-1 if self.spec.max_batch > 1 else 1))

    def get_tensor_dtype(self, name):
        return trt.DataType.UINT8 if self.tensors[name].dtype == "uint8" else trt.DataType.FLOAT

    def get_tensor_format(self, name):
        return trt.TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, index):
        return [trt.Dims(self.tensors[name].at(batch)) for batch in self.profiles[index]]

    def create_execution_context(self, strategy):
        return Context(self)


class Context:
    def __init__(self, plan):
        self.plan, self.profile, self.batch, self.addresses, self.scratch = plan, 0, None, {}, 0

    def set_optimization_profile_async(self, index, stream):
        self.profile, self.batch = index, None
        return True

    def set_input_shape(self, name, shape):
        smallest, _, largest = self.plan.profiles[self.profile]
        self.batch = shape[0]
        return smallest <= self.batch <= largest

    def get_tensor_shape(self, name):
        return trt.Dims(self.plan.tensors[name].at(self.batch))

    def set_device_memory(self, address, size):
        self.scratch = min(size, len(self.plan.fake.live[address]))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        self.plan.runs.append((self.batch, self.profile))
        queue_network(self.plan.fake, self.plan.spec, stream, self.batch, self.addresses)
        return self.scratch >= SCRATCH


@pytest.fixture
def open_plan(fake, monkeypatch, tmp_path):
    """Opens another tool's plan, with `spec` in model.json. `plans` is what each installed library makes of it."""

    def open_with(*plans, spec=SPEC):
        loaded = dict(zip(libraries.MODULES, plans, strict=False))

        def library(name):
            runtime = SimpleNamespace(deserialize_cuda_engine=lambda content: loaded[name])
            module = SimpleNamespace(**{**vars(trt), "Runtime": lambda logger: runtime})
            real = libraries.library("tensorrt_rtx")
            return SimpleNamespace(trt=module, rtx=False, version=name, logger=None, listen=real.listen)

        monkeypatch.setattr(tensorrt, "installed", lambda: list(loaded))
        monkeypatch.setattr(tensorrt, "library", library)
        (tmp_path / "other.engine").write_bytes(b"ftrt")
        (tmp_path / "model.json").write_text(json.dumps({"mam_vsod_report": 1, "engine": asdict(spec)}))
        return Engine(tmp_path / "other.engine")

    return open_with


@pytest.mark.parametrize(
    ("profiles", "chosen"),
    [
        (TWO_PROFILES, [0, 1, 1, 1]),
        (TWO_PROFILES[::-1], [1, 0, 0, 0]),
        ([(1, 4, 4)], [0, 0, 0, 0]),
        ([(1, 16, 32), (2, 2, 3)], [0, 1, 1, 0]),
    ],
)
def test_each_batch_size_runs_on_its_best_profile(fake, open_plan, profiles, chosen):
    plan, clips = Plan(fake, profiles=profiles), noise(4, 4, 32, 32)
    with open_plan(plan) as engine:
        for batch in (2, 1, 4, 3, 1):
            np.testing.assert_array_equal(engine(clips[:batch]), on_cpu(SPEC)(clips[:batch]))
    assert sorted(set(plan.runs)) == list(enumerate(chosen, 1))


def test_among_profiles_tuned_alike_the_narrowest_wins():
    assert best_profile([Profile(1, 1, 8), Profile(1, 1, 1)], 1) == 1


@pytest.mark.parametrize("spec", [Spec(32), Spec(32, state_size=32 * 32)])
def test_a_plan_with_fixed_shapes_opens(fake, open_plan, spec):
    clip = noise(4, 32, 32)
    with open_plan(Plan(fake, spec, [(1, 1, 1)]), spec=spec) as engine:
        np.testing.assert_array_equal(engine(clip), on_cpu(spec)(clip))


@pytest.mark.parametrize(
    ("built", "profiles", "message"),
    [
        (replace(SPEC, size=64), TWO_PROFILES, r"clips has the shape \(-1, 4, 64, 64, 3\)"),
        (replace(SPEC, motion=True), TWO_PROFILES, "its tensors are clips, saliency, motion, check"),
        (SPEC, [(1, 1, 1)], "batches of 1 to 1, not 1 to 4.*--minShapes=clips:1x4x32x32x3 --optShapes=clips:4x"),
        (SPEC, [(1, 1, 1), (3, 4, 4)], "batches of 1 to 1 and 3 to 4"),
        (replace(SPEC, max_batch=1), [(1, 1, 1)], "batches of 1 to 1"),
    ],
)
def test_a_plan_from_another_export_is_refused(fake, open_plan, built, profiles, message):
    with pytest.raises(InputError, match=f"does not match its metadata: .*{message}"):
        open_plan(Plan(fake, built, profiles))


@pytest.mark.parametrize(
    ("owner", "method", "answer", "message"),
    [
        (Plan, "get_tensor_dtype", trt.DataType.HALF, "clips is HALF, not uint8"),
        (Plan, "get_tensor_format", trt.TensorFormat.HWC8, "the format HWC8"),
        (Context, "get_tensor_shape", trt.Dims([4, 4, 64, 64]), r"saliency has the shape \(4, 4, 64, 64\)"),
    ],
)
def test_a_plan_with_other_tensors_is_refused(fake, open_plan, monkeypatch, owner, method, answer, message):
    monkeypatch.setattr(owner, method, lambda self, name: answer)
    with pytest.raises(InputError, match=message):
        open_plan(Plan(fake))


@pytest.mark.parametrize("spec", [SPEC, Spec(32, state_size=32 * 32, motion=True)])
def test_a_plan_opens_only_if_it_gives_the_outputs_that_its_model_json_stores(fake, open_plan, spec):
    with on_cpu(spec) as engine:
        samples = probe.sample_outputs(engine.backend, probe.probe_clips(spec))
    with open_plan(Plan(fake, spec), spec=probe.with_probe_outputs(spec, samples, samples)) as engine:
        assert engine.device == "cuda:0"
    samples[:, 0] = 1 - samples[:, 0]  # A later export, of other weights, has replaced model.json.
    with pytest.raises(AccuracyError, match=r"other\.engine gives wrong maps.*earlier export.*mam-build"):
        open_plan(Plan(fake, spec), spec=probe.with_probe_outputs(spec, samples, samples))


def test_a_full_gpu_is_not_blamed_on_the_plan(fake, open_plan, monkeypatch):
    def run_out(plan, strategy):
        libraries.library("tensorrt_rtx").logger.log(trt.ILogger.Severity.ERROR, "Cuda Runtime (out of memory)")

    monkeypatch.setattr(Plan, "create_execution_context", run_out)
    with pytest.raises(UnavailableError, match="too little free memory"):
        open_plan(Plan(fake))


def test_another_tools_plan_is_offered_to_each_library(fake, open_plan):
    with open_plan(None, Plan(fake)) as engine:
        assert engine.backend.library == "tensorrt_rtx"
    with pytest.raises(BackendError, match=r"does not load with tensorrt on Fake GPU \(sm89\).*mam-build"):
        open_plan(None, None)


def test_an_exports_model_json_describes_a_plan_beside_it(exported, tmp_path):
    folder, plan = exported(size=32), tmp_path / "trtexec.plan"
    plan.write_bytes(b"ftrt")
    with pytest.raises(InputError, match=r"built by another tool.*model\.json"):
        Engine(plan)
    shutil.copy(folder / "model.json", tmp_path)
    assert read_spec(plan) == read_spec(folder / "model.onnx")
    plan.write_text(SPEC.dumps())  # A plan's own metadata comes first.
    assert read_spec(plan) == SPEC


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ("[]", "damaged"), ('{"name": "mine"}', "damaged"), ('{"mam_vsod_report": 99}', "Upgrade")],
)
def test_a_model_json_that_cannot_be_used_is_named(tmp_path, content, message):
    (tmp_path / "a.plan").write_bytes(b"ftrt")
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(InputError, match=rf"model\.json .*{message}"):
        Engine(tmp_path / "a.plan")
