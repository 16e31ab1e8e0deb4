"""Engine files and metadata that are damaged, absurd, or from another release."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from export import plan
from export.build import build
from export.cli import build_main
from export.onnx_files import engine_file
from runtime import Engine, InputError
from runtime.backends.openvino import library as openvino
from runtime.backends.pytorch import _load_verified
from runtime.checksum import with_checksum, without_checksum
from runtime.spec import Spec, read_spec

from .helpers import fails
from .videos import seeded

LIBRARIES = ["onnxruntime", *(["openvino"] if openvino.installed() else [])]
FORMAT_1 = (
    'mam-vsod:{"format":1,"size":64,"max_batch":1,"precision":"fp32","motion":true,"state_size":0,"share_deep":1,'
    '"backbone":"resnet50","weights":"9bb8cb07b7c7d130","drift":0.0,"cpu_only":false,"built_by":"","built_for":""}'
)


def with_metadata(toy, path, text):
    model = onnx.load(toy)
    onnx.helper.set_model_props(model, {"mam_vsod": text})
    onnx.save(model, path)
    return path


def format_1_with(**changes):
    return "mam-vsod:" + json.dumps(json.loads(FORMAT_1.removeprefix("mam-vsod:")) | changes)


@pytest.fixture
def original(request, exported, once, toy):
    if request.param == "model.plan":
        pytest.importorskip("tensorrt_rtx")
        return once("toy-plan", lambda folder: build(toy, folder / "model.plan", ["sm89"], "cpu")) / "model.plan"
    options = {"backend": "torch"} if request.param == "model.pt2" else {}
    return exported(**options, motion=True, max_batch=2) / request.param


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 8]) + content[at + 1 :]


DAMAGE = {
    "empty": lambda c: b"",
    "first half": lambda c: c[: len(c) // 2],
    "second half": lambda c: c[len(c) // 2 :],
    "one bit": lambda c: flipped(c, len(c) // 2),
    "zeroed block": lambda c: c[: len(c) // 3] + bytes(4096) + c[len(c) // 3 + 4096 :],
    "valid metadata": lambda c: c.replace(b'"bfloat16":false', b'"bfloat16":true '),
}


@pytest.mark.parametrize("original", ["model.onnx", "model.pt2", "model.plan"], indirect=True)
def test_a_damaged_file_of_any_kind_is_refused(original, tmp_path):
    content, path = original.read_bytes(), tmp_path / original.name
    assert read_spec(original).motion
    for damage in DAMAGE.values():
        path.write_bytes(damage(content))
        with pytest.raises(InputError, match=r"(damaged|truncated).*again"):
            Engine(path)


def test_every_bit_of_a_file_counts(toy):
    content = engine_file(ir.load(toy), read_spec(toy))
    onnx.checker.check_model(content)
    assert Spec.find(content, toy) == read_spec(toy)
    for at in range(len(content)):
        for bit in range(8):
            with suppress(InputError):
                assert Spec.find(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :], toy) is None


def test_no_plan_is_built_from_a_damaged_file(toy, tmp_path):
    (tmp_path / "model.onnx").write_bytes(flipped(engine_file(ir.load(toy), read_spec(toy)), 50))
    assert "is damaged" in fails(build_main, tmp_path / "model.onnx")


def test_our_plan_without_its_metadata_does_not_pass_as_another_tools(exported, tmp_path):
    report = json.loads((exported(size=32) / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(report | {"files": {"model.plan": {"bytes": 100}}}))
    (tmp_path / "model.plan").write_bytes(bytes(100))
    with pytest.raises(InputError, match="lost its metadata"):
        read_spec(tmp_path / "model.plan")
    (tmp_path / "model.plan").write_bytes(bytes(99))
    assert read_spec(tmp_path / "model.plan").size == 32


def test_tensorrt_is_given_the_bytes_that_it_built():
    built = b"head" + Spec().dumps().encode() + b"kernels"
    assert without_checksum(with_checksum(built)) == built != with_checksum(built)
    assert without_checksum(b"another tool's plan") == b"another tool's plan"


@pytest.mark.parametrize(("loads", "has_checksum"), [("both", True), ("neither", True), ("as built", False)])
def test_a_plan_goes_without_a_checksum_only_if_that_is_what_tensorrt_refuses(monkeypatch, loads, has_checksum):
    built = b"ftrt" + Spec().dumps().encode() + b"weights"
    accepted = {"both": [built, with_checksum(built)], "neither": [], "as built": [built]}[loads]
    monkeypatch.setattr(plan, "_loads", lambda library, content: content in accepted)
    result = plan._with_checksum(SimpleNamespace(gpu=True, library=None), built)
    assert result == (with_checksum(built) if has_checksum else None)


def test_format_1_gets_the_defaults_of_the_later_fields(toy, tmp_path):
    assert read_spec(with_metadata(toy, tmp_path / "old.onnx", FORMAT_1)) == Spec(
        64, motion=True, network="paper", backbone="resnet50", weights="9bb8cb07b7c7d130", format=1
    )


def test_an_int8_file_of_format_1_stays_on_onnx_runtime(toy, tmp_path):
    path = with_metadata(toy, tmp_path / "old.onnx", format_1_with(precision="int8", cpu_only=True))
    with Engine(path, "cpu") as engine:
        assert engine.backend.library.startswith("ONNX Runtime")


def test_a_later_format_is_refused(toy, tmp_path):
    with pytest.raises(InputError, match="Upgrade"):
        Engine(with_metadata(toy, tmp_path / "new.onnx", format_1_with(format=99, more=1)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("size", value) for value in (0, -64, 65, 2048, 64.0, "64", None, [64])),
        *(("max_batch", value) for value in (0, 10**9, True)),
        *(("state_size", value) for value in (-1, 10**12)),
        *(("drift", value) for value in (-1, float("nan"), float("inf"), 10**400)),
        ("precision", "fp8"),
        ("share_deep", 3),
        ("motion", "no"),
        ("cpu_only", True),
        ("network", "other"),
        ("backbone", "../../elsewhere"),
        ("built_by", "two\nlines"),
        ("probe_tolerance", float("nan")),
        ("colour", "red"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_impossible_value_is_named_in_one_line(toy, tmp_path, name, value):
    with pytest.raises(InputError, match=rf"^\S+ is damaged: .*{name}.*again\.$"):
        Engine(with_metadata(toy, tmp_path / "a.onnx", format_1_with(**{name: value})))
    (tmp_path / "a.plan").write_bytes(b"ftrt")
    (tmp_path / "model.json").write_text(json.dumps({"mam_vsod_report": 1, "engine": asdict(Spec()) | {name: value}}))
    with pytest.raises(InputError, match=rf"^\S+model\.json is damaged: .*{name}.*\.$"):
        Engine(tmp_path / "a.plan")


WRONG = [{"size": 992}, {"max_batch": 3}, {"motion": False}, {"state_size": 100}]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("changes", WRONG)
def test_metadata_of_other_tensors_is_refused_on_opening(toy, tmp_path, library, changes):
    with pytest.raises(InputError, match="its tensors are not those"):
        Engine(with_metadata(toy, tmp_path / "a.onnx", format_1_with(**changes)), "cpu", library=library)


def test_a_program_is_verified_against_its_metadata_too(exported):
    path = exported(backend="torch", motion=True, max_batch=2) / "model.pt2"
    with pytest.raises(InputError, match="its tensors are not those"):
        _load_verified(path, replace(read_spec(path), motion=False))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)
FIELDS = st.dictionaries(st.sampled_from([*asdict(Spec()), "format", "crc32"]), VALUES, max_size=2)
PIECES = st.binary(max_size=6) | st.sampled_from([b"[" * 1500, b"9" * 1500, b"{", b"}", b'"', b"\\ud800", b"mam-vsod:"])
EDITS = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 8), PIECES), max_size=3)


def mangled(content, edits):
    for at, length, piece in edits:
        content = content[:at] + piece + content[at + length :]
    return content


def assert_usable_or_one_line(read):
    try:
        spec = read()
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert spec is None or all(0 < axis < 2**31 for t in (spec.inputs | spec.outputs).values() for axis in t.shape)


@seeded
@given(FIELDS, EDITS)
def test_mangled_metadata_gives_only_our_own_errors(fields, edits):
    assert_usable_or_one_line(lambda: Spec.find(mangled(format_1_with(**fields).encode(), edits), Path("a.onnx")))


@seeded
@given(FIELDS, st.dictionaries(st.sampled_from(["mam_vsod_report", "engine", "files"]), VALUES, max_size=1), EDITS)
def test_a_mangled_model_json_gives_only_our_own_errors(tmp_path, fields, changes, edits):
    report = {"mam_vsod_report": 1, "engine": asdict(Spec()) | fields} | changes
    (tmp_path / "model.json").write_bytes(mangled(json.dumps(report).encode(), edits))
    (tmp_path / "a.plan").write_bytes(b"ftrt")
    assert_usable_or_one_line(lambda: read_spec(tmp_path / "a.plan"))
