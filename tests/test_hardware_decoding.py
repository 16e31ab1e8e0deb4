"""What is asked of FFmpeg for NVDEC, and how a fallback to software is reported. No test here runs NVDEC itself."""

import functools
from contextlib import closing
from types import SimpleNamespace

import av
import numpy as np
import pytest

from runtime import BackendError, Engine
from runtime.video.job import process
from runtime.video.reading import container_reader, nvdec
from runtime.video.reading.containers import open_container
from runtime.video.reading.source import Source

from .helpers import write_image
from .videos import balls, write_video

MISSING_GPU = 99


class FakeDevice:
    """Stands in for a GPU's primary context, and knows whether it is current."""

    def __init__(self):
        self.is_current = False

    def __enter__(self):
        self.is_current = True

    def __exit__(self, *_):
        self.is_current = False


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that FFmpeg appears to accept. Each call that would set up CUDA is recorded, and runs without it."""
    device, requests, retained = FakeDevice(), [], []

    def create_decoder(name, mode, hwaccel):
        requests.append((hwaccel.options, device.is_current))
        return av.CodecContext.create(name, mode)

    def open_without_gpu(location, hwaccel):
        if hwaccel:
            requests.append((hwaccel.options, device.is_current))
        return open_container(location)

    monkeypatch.setattr(nvdec, "_connect", functools.cache(nvdec._connect.__wrapped__))
    monkeypatch.setattr(nvdec, "Device", lambda index: retained.append(index) or device)
    fake_av = SimpleNamespace(**vars(av) | {"CodecContext": SimpleNamespace(create=create_decoder)})
    monkeypatch.setattr(nvdec, "av", fake_av)
    monkeypatch.setattr(container_reader, "open_container", open_without_gpu)
    return SimpleNamespace(device=device, requests=requests, retained=retained)


def read(path, gpu):
    with Source(str(path), gpu=gpu) as source:
        return np.array([frame.for_network(32) for frame in source.frames()]), source.notes()


def write_av1(path, rotation=0):
    def rotate(stream):
        if rotation:
            stream.set_display_rotation(rotation)

    return write_video(path, balls(5), "libsvtav1", options={"preset": "12", "svtav1-params": "lp=1"}, setup=rotate)


def test_every_video_uses_the_primary_context_and_none_creates_its_own(gpu, tmp_path):
    path = write_video(tmp_path / "a.mp4", balls(2))
    for _ in range(3):
        read(path, gpu=1)
    assert gpu.retained == [1]
    assert gpu.requests == [({"current_ctx": "1"}, True)] * 4  # One trial for the process, and one for each video.
    assert not gpu.device.is_current


def test_a_gpu_that_ffmpeg_cannot_use_is_reported_and_changes_no_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", balls(5))
    expected, no_notes = read(path, gpu=None)
    frames, (note,) = read(path, gpu=MISSING_GPU)
    np.testing.assert_array_equal(frames, expected)
    assert no_notes == []
    assert "a.mp4 was decoded in software" in note
    assert f"FFmpeg cannot use cuda:{MISSING_GPU} (" in note


def test_an_error_from_ffmpegs_own_cuda_setup_is_a_fallback_too(monkeypatch, tmp_path):
    monkeypatch.setattr(nvdec, "Device", lambda index: FakeDevice())
    frames, (note,) = read(write_video(tmp_path / "a.mp4", balls(2)), gpu=MISSING_GPU)
    assert len(frames) == 2
    assert f"FFmpeg cannot use cuda:{MISSING_GPU} (" in note


def test_the_fallback_is_a_warning_of_the_run(toy, tmp_path, monkeypatch, caplog):
    def refuse(index):
        raise BackendError("The driver is too old. Upgrade it.")

    monkeypatch.setattr(nvdec, "_connect", refuse)
    monkeypatch.setattr(container_reader, "Nvdec", lambda gpu: nvdec.Nvdec(0))
    with Engine(toy, "cpu", threads=1) as engine:
        assert process(write_video(tmp_path / "a.mp4", balls(2)), tmp_path / "b.jsonl", engine) == 2
    (warning,) = caplog.messages
    assert warning.endswith("because FFmpeg cannot use cuda:0 (The driver is too old).")


def test_a_codec_without_hardware_support_is_named(gpu, tmp_path):
    _, (note,) = read(write_video(tmp_path / "a.mkv", balls(2), "ffv1", "bgr0"), gpu=0)
    assert "ffv1 decoder cannot use NVDEC" in note


def test_image_files_give_no_warning(tmp_path):
    write_image(tmp_path / "a.png", balls(1)[0])
    assert read(tmp_path / "a.png", gpu=MISSING_GPU)[1] == []


@pytest.mark.parametrize("decoded_as", ["cuda", "yuv422p10le"])
def test_a_hardware_decoder_gets_few_threads_and_its_silent_switch_to_software_is_noticed(gpu, decoded_as):
    def decode(packet):
        assert gpu.device.is_current
        decoder.pix_fmt = decoded_as
        return [av.VideoFrame(64, 48, "nv12" if decoded_as == "cuda" else decoded_as)]

    decoder = SimpleNamespace(name="h264", is_hwaccel=True, pix_fmt="cuda", thread_count=0, decode=decode)
    hardware = nvdec.Nvdec(0)
    assert hardware.choose_decoder(decoder, av.Packet(1)) is decoder
    assert 0 < decoder.thread_count <= 32 - 24  # Zero would mean a thread for each core.
    assert len(hardware.decode(decoder, av.Packet(1))) == 1
    if decoded_as == "cuda":
        assert hardware.fallback_reason is None
    else:
        assert "h264 in yuv422p10le at 64x48" in hardware.fallback_reason


def test_the_decoder_that_is_chosen_for_av1_supports_nvdec():
    if "cuda" not in av.codec.hwaccel.hwdevices_available():
        pytest.skip("needs an FFmpeg that was built with CUDA")
    assert "cuda" in [config.device_type.name for config in av.Codec(nvdec._HARDWARE_AV1, "r").hardware_configs]


def test_av1_that_the_gpu_cannot_decode_falls_back_without_losing_a_frame(gpu, tmp_path):
    """Without a GPU, FFmpeg's own AV1 decoder fails just as it does on a GPU that has no AV1 support."""
    path = write_av1(tmp_path / "a.mp4")
    frames, (note,) = read(path, gpu=0)
    assert len(frames) == 5
    np.testing.assert_array_equal(frames, read(path, gpu=None)[0])
    assert "NVDEC cannot decode its first AV1 frame" in note


@pytest.mark.parametrize("rotation", [0, 90])
def test_av1_switches_decoder_unless_that_would_lose_its_rotation(gpu, tmp_path, monkeypatch, rotation):
    monkeypatch.setattr(nvdec, "_HARDWARE_AV1", "libdav1d")  # A second software decoder plays the hardware's part.
    path = write_av1(tmp_path / "a.mp4", rotation)
    hardware = nvdec.Nvdec(0)
    with closing(open_container(str(path))) as container:
        default = container.streams.video[0].codec_context
        chosen = hardware.choose_decoder(default, next(container.demux()))
    assert (chosen is default) == bool(rotation)
    assert ("rotation" in (hardware.fallback_reason or "")) == bool(rotation)
    np.testing.assert_array_equal(read(path, gpu=0)[0], read(path, gpu=None)[0])
