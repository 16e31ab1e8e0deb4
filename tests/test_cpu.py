"""What the CPU back ends find out about the machine."""

from types import SimpleNamespace

import pytest

from runtime.backends import cpu
from runtime.backends.openvino import library


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "1600000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"}, 3),
    ],
)
def test_a_containers_cpu_quota_limits_the_usable_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpu, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert cpu.usable_cores() == cores


@pytest.mark.skipif(not library.installed(), reason="needs OpenVINO")
@pytest.mark.parametrize(
    ("capabilities", "default", "bfloat16", "vnni"),
    [(["FP32"], "f32", False, False), (["BF16", "FP32"], "f32", False, True), (["BF16", "FP32"], "bf16", True, True)],
    ids=["Zen 3", "Arrow Lake", "Zen 5"],
)
def test_bfloat16_is_used_only_where_the_cpu_computes_in_it(monkeypatch, capabilities, default, bfloat16, vnni):
    types = library.openvino().Type
    assert isinstance(library.core().get_property("CPU", "INFERENCE_PRECISION_HINT"), types)
    properties = {"OPTIMIZATION_CAPABILITIES": capabilities, "INFERENCE_PRECISION_HINT": getattr(types, default)}
    monkeypatch.setattr(library, "core", lambda: SimpleNamespace(get_property=lambda device, name: properties[name]))
    assert (library.has_bfloat16(), library.is_known_to_have_vnni()) == (bfloat16, vnni)
