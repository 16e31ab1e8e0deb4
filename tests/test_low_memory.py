"""Too little memory is reported as that, and never blamed on the input or the format."""

import errno

import av
import pytest
from PIL import ImageFile

from runtime import errors
from runtime.cli import main
from runtime.video.reading.audio import AudioDecoder
from runtime.video.reading.display import DisplayFilter
from runtime.video.reading.nvdec import Nvdec
from runtime.video.writing.video_sink import VideoSink

from .helpers import ball, invoke, write_image
from .videos import balls, write_video

STAGES = {
    "opening": (av, "open"),
    "decoding": (Nvdec, "decode"),
    "filtering": (DisplayFilter, "push"),
    "decoding audio": (AudioDecoder, "decode"),
    "encoding": (VideoSink, "_open_encoder"),
}


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def assert_reports_memory(source, engine, output):
    result = invoke(main, source, "--engine", engine, "--library", "onnxruntime", "--raw", "-o", output)
    assert (result.exit_code, result.stderr) == (1, f"error: {errors.NO_MEMORY}\n")
    assert not output.exists()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", ["ENOMEM", "EAGAIN", "generic"])
def test_ffmpeg_running_out_of_memory_is_reported_as_that(toy, tmp_path, monkeypatch, stage, kind):
    source = write_video(tmp_path / "a.mkv", balls(2), audio="flac")
    error = {
        "ENOMEM": av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory"),
        "EAGAIN": av.error.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable"),
        "generic": av.error.ExternalError(542398533, "Generic error in an external library"),
    }[kind]
    if kind == "generic":
        monkeypatch.setattr(errors, "_MIN_FREE_BYTES", 2**60)

    def fail_when_iterated(*_):
        yield raising(error)()

    monkeypatch.setattr(*STAGES[stage], fail_when_iterated if stage == "filtering" else raising(error))
    assert_reports_memory(source, toy, tmp_path / "out.mp4")


def test_frames_that_a_filter_drops_for_lack_of_threads_are_noticed(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(DisplayFilter, "push", lambda *_: iter(()))
    assert_reports_memory(write_video(tmp_path / "a.mkv", balls(2)), toy, tmp_path / "out.mp4")


@pytest.mark.parametrize(
    "error",
    [OSError("out of memory when reading image file"), ImportError("a.so: failed to map segment from shared object")],
)
def test_an_image_decoder_or_a_library_running_out_of_memory_is_reported_as_that(toy, tmp_path, monkeypatch, error):
    write_image(tmp_path / "a.png", ball()[0])
    monkeypatch.setattr(ImageFile.ImageFile, "load", raising(error))
    assert_reports_memory(tmp_path / "a.png", toy, tmp_path / "out.png")


@pytest.mark.parametrize("name", ["out of memory.mp4", "out of memory.png"])
def test_a_files_name_is_not_taken_for_a_lack_of_memory(toy, tmp_path, name):
    (tmp_path / name).write_bytes(b"junk")
    assert invoke(main, tmp_path / name, "--engine", toy, "-o", tmp_path / "out.jsonl").exit_code == 3
