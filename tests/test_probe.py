"""The probe clips, and the outputs that an engine file stores for them."""

import json
import zlib
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from runtime import Engine, InputError, probe
from runtime.backends.cpu import CpuRunner
from runtime.spec import Spec, read_spec


def changed(backend, change, spec=None):
    """The same back end, with `change` applied to each run's outputs."""
    return CpuRunner(spec or backend.spec, "", lambda inputs: change(dict(backend.run(inputs))))


def test_the_clips_and_the_sampled_positions_of_format_4_never_change():
    checksums = [zlib.crc32(probe.probe_clips(Spec(size, max_batch=2))) for size in (32, 288, 1024)]
    assert checksums == [3526603701, 4054338478, 2219544953]
    spec = Spec(64, max_batch=2, motion=True)
    positions = {name: np.arange(np.prod(tensor.shape)).reshape(tensor.shape) for name, tensor in spec.outputs.items()}
    samples = probe.sample_outputs(CpuRunner(spec, "", lambda inputs: positions), probe.probe_clips(spec))
    assert zlib.crc32(samples.astype("<i4").tobytes()) == 3462779698


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("model.onnx", {"motion": True, "max_batch": 2}),
        ("model.onnx", {"stream": True, "motion": True, "fp16": True}),
        ("model.pt2", {"backend": "torch", "fp16": True}),
    ],
)
def test_each_kind_of_file_reproduces_its_stored_outputs(exported, name, options):
    folder = exported(**options)
    with Engine(folder / name, "cpu", library="onnxruntime" if name == "model.onnx" else None) as engine:
        assert probe.probe_error(engine.backend) < 0.02
        assert probe.BASE_TOLERANCE <= engine.spec.probe_tolerance < 0.3
    assert json.loads((folder / "model.json").read_text())["engine"]["probe_outputs"] == engine.spec.probe_outputs


FAULTS = {
    "zeros": lambda outputs: {name: 0 * values for name, values in outputs.items()},
    "not finite": lambda outputs: outputs | {"check": np.nan * outputs["check"]},
    "shifted logits": lambda outputs: outputs | {"saliency": expit(logit(outputs["saliency"]) + 0.5)},
    "wrong motion": lambda outputs: outputs | {"motion": expit(logit(outputs["motion"]) - 0.5)},
    "wrong only in a batch": lambda outputs: outputs | {"check": outputs["check"] + len(outputs["check"]) - 1},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_outputs_are_noticed(exported, fault):
    with Engine(exported(motion=True, max_batch=2) / "model.onnx", "cpu") as engine:
        assert not probe.probe_error(changed(engine.backend, FAULTS[fault])) <= engine.spec.probe_tolerance


def test_wrong_logits_are_noticed_where_the_maps_are_saturated(toy):
    with Engine(toy, "cpu") as engine:
        empty = changed(engine.backend, lambda outputs: outputs | {"saliency": 0 * outputs["saliency"]})
        samples = probe.sample_outputs(empty, probe.probe_clips(engine.spec))
        spec = probe.with_probe_outputs(engine.spec, samples, samples)
        shifted = changed(empty, lambda outputs: outputs | {"check": outputs["check"] - 1}, spec)
        assert probe.probe_error(shifted) == pytest.approx(1, abs=0.02)


def test_damaged_stored_outputs_get_a_clear_error(exported):
    with Engine(exported(motion=True, max_batch=2) / "model.onnx", "cpu") as engine:
        spec = replace(engine.spec, probe_outputs=engine.spec.probe_outputs[:-8])
        with pytest.raises(InputError, match=r"probe_outputs.*damaged"):
            probe.probe_error(changed(engine.backend, dict, spec))


def test_the_longest_metadata_fits_in_a_plans_name_and_can_be_read_back(exported, tmp_path):
    spec = replace(
        read_spec(exported(size=32) / "model.onnx"),
        drift=1 / 3e5,
        built_by="tensorrt_rtx 10.16.11.116",
        built_for="NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition MIG 1g.24gb+gfx (sm120)",
    )
    assert len(spec.dumps()) < 1950  # TensorRT allows 4096 bytes, and releases read at most 2000.
    (tmp_path / "a.plan").write_text(spec.dumps())
    assert read_spec(tmp_path / "a.plan") == spec
