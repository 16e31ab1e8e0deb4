"""A recording survives whatever ends it, and trouble with audio never stops the video."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import threading
import time
from fractions import Fraction

import av
import numpy as np
import pytest

from runtime import Engine, InputError
from runtime.cli import main
from runtime.video.job import process
from runtime.video.reading.source import Source
from runtime.video.settings import Settings
from runtime.video.writing.sinks import Sink
from runtime.video.writing.video_sink import VideoSink

from .helpers import BIN, invoke, noise
from .videos import balls, needs_ffmpeg, probe, read_audio, read_pngs, read_video, serving, synthetic, write_video

H264 = ("-c:v", "libx264", "-preset", "ultrafast", "-g", 10)
OUTPUTS = {
    "a.mp4": Settings(),
    "a.webm": Settings(),
    "a.mov": Settings("cutout"),
    "a.jsonl": Settings("boxes"),
    "a": Settings(format="png"),
}


@pytest.fixture(scope="module")
def engine(toy):
    with Engine(toy, "cpu", threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def broadcast(once):
    """Ten seconds with audio and wide pixels, on a clock that started long before."""

    def make(folder):
        synthetic(folder / "a.ts", *H264, "-vf", "setsar=2", "-output_ts_offset", 90, seconds=10)

    return (once("broadcast", make) / "a.ts").read_bytes()


def count_frames(path):
    """Count the frames of an output, and assert that none is damaged."""
    if path.suffix == ".jsonl":
        return len([json.loads(line) for line in path.read_text().splitlines()])
    if path.is_dir():
        return len(read_pngs(path))
    with Source(str(path)) as source:
        frames = sum(1 for _ in source.frames())
    assert not source.damaged_frames()
    return frames


def record(content, path, engine, **options):
    with serving(content) as port:
        return process(f"tcp://127.0.0.1:{port}", path, engine, OUTPUTS[path.name], **options)


@needs_ffmpeg
def test_stopping_keeps_an_ordinary_file(engine, broadcast, tmp_path):
    stop, path = threading.Event(), tmp_path / "a.mp4"
    with serving(broadcast, stall=True) as port:
        url = f"tcp://127.0.0.1:{port}"
        frames = process(url, path, engine, stop=stop, progress=lambda done, _: done == 30 and stop.set())
    assert 30 <= frames == len(read_video(path)) == int(probe(path)["video"]["nb_frames"]) < 60
    assert probe(path)["times"] == pytest.approx(np.arange(frames) / 10, abs=0.025)
    assert list(tmp_path.iterdir()) == [path]


@needs_ffmpeg
def test_losing_the_source_keeps_the_recording_and_says_so(engine, broadcast, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.video.reading.containers.TIMEOUT", 1.0)
    with serving(broadcast, True, header="") as port, pytest.raises(InputError, match="frames before that") as caught:
        process(f"http://user:secret@127.0.0.1:{port}/live.ts", tmp_path / "a.mp4", engine)
    assert "secret" not in str(caught.value)
    assert count_frames(tmp_path / "a.mp4") > 90


@needs_ffmpeg
@pytest.mark.parametrize("name", OUTPUTS)
def test_what_is_on_the_disk_plays_at_any_moment(engine, broadcast, tmp_path, name):
    """This is what kill -9 would leave."""
    path, found = tmp_path / name, {}

    def count_on_disk(done, _):
        if done in (40, 77):
            found[done] = count_frames(path)
            assert name != "a.webm" or probe(path)["video"]["sample_aspect_ratio"] == "2:1"

    assert record(broadcast, path, engine, progress=count_on_disk) == count_frames(path) == 100
    assert [done - 20 <= frames <= done for done, frames in found.items()] == [True, True]
    assert name != "a.webm" or probe(path)["video"]["sample_aspect_ratio"] == "2:1"


@needs_ffmpeg
def test_after_kill_9_the_recording_plays_and_the_next_run_keeps_it(toy, engine, broadcast, tmp_path):
    path = tmp_path / "a.mp4"
    with serving(broadcast, stall=True) as port:
        command = [BIN / "mam-run", f"tcp://127.0.0.1:{port}", "--engine", toy, "-o", path, "--raw"]
        with subprocess.Popen(command) as run:
            while run.poll() is None and not (path.exists() and path.read_bytes().count(b"moof") >= 8):
                time.sleep(0.05)
            run.kill()
    with pytest.raises(InputError, match="Add --overwrite"):
        record(broadcast, path, engine)
    assert len(read_video(path)) >= 70
    assert list(tmp_path.iterdir()) == [path]


@needs_ffmpeg
@pytest.mark.parametrize(("name", "fraction"), [("a.mp4", 0.7), ("a.mp4", 0.995), ("a.webm", 0.7), ("a.jsonl", 0.7)])
def test_a_full_disk_keeps_what_fitted(engine, broadcast, tmp_path, name, fraction):
    path, limits = tmp_path / name, resource.getrlimit(resource.RLIMIT_FSIZE)
    record(broadcast, path, engine)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(path.stat().st_size * fraction), limits[1]))
    try:
        with pytest.raises(OSError, match="The recording so far is kept"):
            record(broadcast, path, engine, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert count_frames(path) >= 100 * fraction - 20


@needs_ffmpeg
def test_a_failure_to_write_audio_is_reported_though_a_crop_still_buffers_frames(
    engine, broadcast, tmp_path, monkeypatch
):
    def write_audio(sink, audio):
        if sink.frames >= 10:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(VideoSink, "write_audio", write_audio)
    with serving(broadcast) as port, pytest.raises(OSError, match=r"No space left on device.+The recording so far"):
        process(f"tcp://127.0.0.1:{port}", tmp_path / "a.mp4", engine, Settings("crop"))
    assert 10 <= count_frames(tmp_path / "a.mp4") < 100


@needs_ffmpeg
def test_any_other_failure_keeps_the_recording(engine, broadcast, tmp_path):
    with pytest.raises(ZeroDivisionError):
        record(broadcast, tmp_path / "a.mp4", engine, progress=lambda done, _: 1 / (done - 25))
    assert count_frames(tmp_path / "a.mp4") == 25


def test_a_change_of_size_ends_a_recording_and_keeps_it(engine, tmp_path):
    parts = [write_video(tmp_path / f"{width}.ts", balls(8, width=width)).read_bytes() for width in (96, 128)]
    with pytest.raises(InputError, match=r"changes size.*The 8 frames before that are in"):
        record(b"".join(parts), tmp_path / "a.mp4", engine)
    assert count_frames(tmp_path / "a.mp4") == 8


@pytest.mark.parametrize("output", ["a.mp4", "out/"])
def test_the_summary_counts_the_frames_of_a_recording_that_failed(toy, tmp_path, output):
    parts = [write_video(tmp_path / f"{width}.ts", balls(8, width=width)).read_bytes() for width in (96, 128)]
    with serving(b"".join(parts)) as port:
        url = f"tcp://127.0.0.1:{port}"
        result = invoke(main, url, "--engine", toy, "--raw", "-o", f"{tmp_path}/{output}", "--json")
    (entry,) = json.loads(result.stdout)["outputs"]
    assert (entry["status"], entry["frames"]) == ("failed", 8)


@needs_ffmpeg
@pytest.mark.parametrize(("others", "code"), [(0, 0), (1, 130)])
def test_a_signal_keeps_a_batchs_recording_and_ends_the_batch(toy, broadcast, tmp_path, monkeypatch, others, code):
    write = Sink.write

    def write_and_signal(sink, frame):
        write(sink, frame)
        if sink.frames == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Sink, "write", write_and_signal)
    with serving(broadcast, stall=True) as port:
        inputs = [f"tcp://127.0.0.1:{port}", *[write_video(tmp_path / "b.mp4", balls(1))] * others]
        result = invoke(main, *inputs, "--engine", toy, "--raw", "-o", f"{tmp_path}/out/", "--json")
    summary = json.loads(result.stdout)
    (recording,) = tmp_path.glob("out/*.mp4")
    assert (result.exit_code, summary["complete"], summary["unfinished"]) == (code, False, others)
    assert (summary["outputs"][0]["stopped"], summary["frames"]) == (True, count_frames(recording))


@needs_ffmpeg
def test_a_recording_that_never_starts_replaces_nothing(engine, broadcast, tmp_path):
    path = tmp_path / "a.mp4"
    path.write_bytes(b"earlier")
    with serving(broadcast) as port, pytest.raises(InputError, match="neither a file nor"):
        process(f"tcp://127.0.0.1:{port}", path, engine, Settings("replace", background="nonsense"), overwrite=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"earlier", [path])


def with_audio_changed(path, change):
    """The bytes of a copy in which `change(number, packet)` may edit each audio packet, or return True to drop it."""
    copy = path.with_stem("changed")
    numbers = itertools.count(1)
    with av.open(str(path)) as source, av.open(str(copy), "w") as output:
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.dts is not None and not (packet.stream.type == "audio" and change(next(numbers), packet)):
                packet.stream = streams[packet.stream.index]
                output.mux(packet)
    return copy.read_bytes()


def loudness(path):
    """The audio's standard deviation in each tenth of a second."""
    samples = read_audio(path)
    return samples[: len(samples) // 4800 * 4800].reshape(-1, 4800).std(1)


@needs_ffmpeg
@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(("codec", "name"), [("mp2", "a.mp4"), ("aac", "a.mp4"), ("ac3", "a.webm")])
def test_damaged_audio_is_left_out_with_a_warning(engine, tmp_path, caplog, live, codec, name):
    def damage(number, packet):
        if number == 40:
            packet.update(bytes(packet)[:7] + noise(packet.size).tobytes()[: packet.size - 7])
        if number == 45:
            packet.update(bytes(4) + bytes(packet)[4:])

    content = with_audio_changed(synthetic(tmp_path / "in.ts", *H264, "-c:a", codec, seconds=3), damage)
    path = tmp_path / name
    assert (record(content, path, engine) if live else process(tmp_path / "changed.ts", path, engine)) == 30
    assert float(probe(path)["format"]["duration"]) == pytest.approx(3, abs=1.5)
    assert loudness(path)[-8:-1].min() > 2000
    assert (not live and codec == "aac") or "Audio track 1 of" in caplog.text  # Copied audio is not decoded.


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_audio_that_drops_out_comes_back_in_sync(engine, tmp_path, name):
    source = synthetic(tmp_path / "in.ts", *H264, "-c:a", "mp2", seconds=12)
    content = with_audio_changed(source, lambda number, _: not (42 < number <= 84 or number > 417))  # 24 ms each.
    assert record(content, tmp_path / name, engine) == 120
    heard = np.flatnonzero(loudness(tmp_path / name) > 2000)
    assert heard[:25].tolist() == [*range(10, 20), *range(100, 115)]


@needs_ffmpeg
@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    ("codec", "second_part"),
    [
        ("aac", ()),
        ("aac", ("-output_ts_offset", 30000)),
        ("aac", ("-mpegts_start_pid", 512)),
        ("mp2", ("-ac", 2, "-ar", 32000)),
    ],
)
def test_a_restart_keeps_all_frames_and_audio_in_sync(engine, tmp_path, live, codec, second_part):
    options = (*H264, "-c:a", codec, "-mpegts_flags", "initial_discontinuity")
    parts = [synthetic(tmp_path / "in.ts", *options, *more).read_bytes() for more in ((), second_part, ())]
    joined = tmp_path / "in.ts"
    joined.write_bytes(b"".join(parts))
    path = tmp_path / "a.mp4"
    assert (record(joined.read_bytes(), path, engine) if live else process(joined, path, engine)) == 60
    video, audio = (probe(path)[kind] for kind in ("video", "audio"))
    for key in ("start_time", "duration"):
        assert float(audio[key]) == pytest.approx(float(video[key]), abs=0.1)
    assert float(video["duration"]) == pytest.approx(6, abs=0.2)
    assert (loudness(path) > 2000).sum() >= 57


@needs_ffmpeg
def test_audio_long_before_the_first_frame_is_kept(engine, tmp_path):
    source = synthetic(tmp_path / "in.mkv", "-vf", "trim=start=29", "-fps_mode", "vfr", "-c:a", "mp3", seconds=30)
    assert process(source, tmp_path / "a.mp4", engine) == 10
    assert loudness(tmp_path / "a.mp4")[1:-1].min() > 2000
    assert len(read_audio(tmp_path / "a.mp4")) == pytest.approx(30 * 48000, abs=3000)
    assert probe(tmp_path / "a.mp4")["times"][0] == pytest.approx(29, abs=0.05)


def test_the_callers_stop_is_only_read(engine, tmp_path):
    stop, good = threading.Event(), write_video(tmp_path / "in.mp4", balls())
    (tmp_path / "bad.mp4").write_bytes(b"junk")
    with pytest.raises(InputError):
        process(tmp_path / "bad.mp4", tmp_path / "a.mp4", engine, stop=stop)
    with pytest.raises(ZeroDivisionError):
        process(good, tmp_path / "a.mp4", engine, stop=stop, progress=lambda *_: Fraction(1, 0))
    assert process(good, tmp_path / "a.mp4", engine, stop=stop) == 9
    stop.set()
    with pytest.raises(KeyboardInterrupt):
        process(good, tmp_path / "b.mp4", engine, stop=stop)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "bad.mp4", "in.mp4"]
