"""NVENC without a GPU: the fallback to x264 with its note, and which CUDA context the real FFmpeg encodes in."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, nullcontext
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

from runtime.video.frame import BT601, Frame, convert
from runtime.video.reading.tags import Tags
from runtime.video.settings import Settings
from runtime.video.writing import video_sink
from runtime.video.writing.video_sink import CAN_SHARE_CUDA_CONTEXT, LOW_LATENCY, NVENC, VideoSink

needs_nvenc = pytest.mark.skipif("h264_nvenc" not in av.codecs_available, reason="needs an FFmpeg built with NVENC")
MISSING_GPU = 99
TESTS = Path(__file__).parent


def write(path, gpu, mode="overlay", width=96):
    """Write three frames, and return the closed sink."""
    image = np.random.default_rng(0).integers(0, 256, (64, width, 3), np.uint8)
    pixels = convert(av.VideoFrame.from_ndarray(image, "rgb24"), "yuv444p", BT601)
    frames = [Frame(pixels, index, 1, Fraction(1, 25), Fraction(1)) for index in range(3)]
    header = SimpleNamespace(name="in.mp4", first=frames[0], rate=25, origin=0, live=False, has_pauses=False, audio=[])
    header.tags, header.stopped = Tags(), lambda: False
    with closing(VideoSink(path, Settings(mode, path.suffix[1:]), header, gpu)) as sink:
        for frame in frames:
            sink.write(SimpleNamespace(frame=frame, saliency=np.eye(8, dtype=np.float32)))
        sink.finish()
    return sink


@pytest.mark.parametrize(("width", "cause"), [(96, "needs CUDA. "), (97, "is only used for even sizes")])
def test_a_fallback_writes_the_software_encoders_file_and_notes_the_cause(tmp_path, width, cause):
    (note,) = write(tmp_path / "fallback.mp4", MISSING_GPU, width=width).notes()
    assert note.startswith(f"in.mp4 was encoded in software, because NVENC {cause}")
    assert write(tmp_path / "software.mp4", None, width=width).notes() == []
    assert (tmp_path / "fallback.mp4").read_bytes() == (tmp_path / "software.mp4").read_bytes()


def test_an_ffmpeg_without_nvenc_is_named_as_the_cause(tmp_path, monkeypatch):
    codec = video_sink._Codec
    monkeypatch.setattr(video_sink, "_Codec", lambda name, *rest: codec(name.replace("nvenc", "missing"), *rest))
    monkeypatch.setattr(video_sink, "Device", lambda gpu: nullcontext())
    (note,) = write(tmp_path / "a.mp4", 0).notes()
    assert "NVENC is missing from this build of FFmpeg" in note


@pytest.mark.parametrize(("name", "mode"), [("a.webm", "overlay"), ("a.mov", "cutout")])
def test_codecs_other_than_h264_do_not_try_nvenc(tmp_path, name, mode):
    assert write(tmp_path / name, MISSING_GPU, mode).notes() == []


@needs_nvenc
@pytest.mark.skipif(not hasattr(av.CodecContext, "supported_options"), reason="needs a PyAV that lists options")
def test_ffmpeg_knows_each_nvenc_option_and_value():
    listed = av.CodecContext.create("h264_nvenc", "w").supported_options
    known = {option.name: option for option in (*listed.generic, *listed.private)}
    for name, value in (NVENC | LOW_LATENCY["h264_nvenc"] | {"gpu": "1"}).items():
        if value.isdigit():
            assert known[name].min <= int(value) <= known[name].max
        else:
            assert value in [choice.name for choice in known[name].choices]


# This runs in a new process, because FFmpeg would otherwise keep the stub as its driver. The engine's context is 7.
WITH_THE_STUB = """
import ctypes, gc, os, sys
from pathlib import Path
from runtime.video.writing import video_sink
from tests.test_hardware_encoding import write

class Device:
    def __init__(self, index):
        pass
    def __enter__(self):
        stub.cuCtxPushCurrent_v2(ctypes.c_long(7))
        return self
    def __exit__(self, *_):
        stub.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_long()))

folder = Path(sys.argv[1])
stub = ctypes.CDLL("libcuda.so.1")
video_sink.Device = Device
gc.disable()
sinks = [write(folder / name, 0) for name in ("first.mp4", "second.mp4")]
print("done", [sink.notes() for sink in sinks], flush=True)
os.environ["STUB_HAS_NO_ENCODER"] = "1"
print(*write(folder / "fallback.mp4", 0).notes(), flush=True)
gc.collect()
"""


@pytest.fixture(scope="module")
def stub_run(tmp_path_factory):
    """Write three videos with the real FFmpeg on `nvenc_stub.c`. Return their folder and the lines printed."""
    libraries = list(Path(av.__file__).parent.with_name("av.libs").glob("libavutil*.so*"))
    if not (CAN_SHARE_CUDA_CONTEXT and libraries and shutil.which("cc")):
        pytest.skip("needs a C compiler and the Linux wheel of PyAV 18 or later")
    folder = tmp_path_factory.mktemp("stub")
    source = (TESTS / "nvenc_stub.c").read_text()
    wanted = {name.decode() for name in re.findall(rb"\bcu[A-Z]\w+", libraries[0].read_bytes())}
    source += "".join(f"int {name}(void) {{ return 0; }}\n" for name in wanted if f" {name}(" not in source)
    compiler = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
    (folder / "libnvidia-encode.so.1").symlink_to("libcuda.so.1")
    command = [sys.executable, "-c", WITH_THE_STUB, folder]
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    result = subprocess.run(command, cwd=TESTS.parent, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout.splitlines()


@needs_nvenc
def test_each_video_has_one_session_in_the_engines_context_and_no_context_is_created_or_destroyed(stub_run):
    _, lines = stub_run
    one_video = ["open_session 7", *["upload 7"] * 9, "close_session 7"]  # Each of three frames has three planes.
    assert lines[:-1] == [*one_video, *one_video, "done [[], []]"]


@needs_nvenc
def test_a_gpu_without_an_encoder_falls_back_to_software_with_ffmpegs_error(stub_run):
    folder, lines = stub_run
    assert lines[-1].startswith(
        "in.mp4 was encoded in software, because NVENC did not open on cuda:0 (Function not impl"
    )
    write(folder / "software.mp4", None)
    assert (folder / "fallback.mp4").read_bytes() == (folder / "software.mp4").read_bytes()
