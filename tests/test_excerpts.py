"""`--start` and `--duration`."""

import av
import numpy as np
import pytest

from runtime import Engine, InputError
from runtime.video.frame import Frame, planes
from runtime.video.job import process
from runtime.video.reading.decoding import VideoDecoder
from runtime.video.reading.source import Source
from runtime.video.settings import Settings
from runtime.video.writing.audio import _TranscodedTrack

from .videos import balls, ffmpeg, needs_ffmpeg, piped, probe, read_audio, read_video, serving, synthetic, write_video


@pytest.fixture(scope="module")
def engine(toy):
    with Engine(toy, "cpu", threads=1) as engine:
        yield engine


def frames_of(path, start=None, duration=None):
    with Source(str(path)) as source:
        source.limit_to(start, duration)
        frames = [item for item in source.read(with_audio=True) if isinstance(item, Frame)]
        origin = source.header(frames[0], with_audio=False).origin
    assert not source.damaged_frames()
    return [(frame.seconds, planes(frame.av_frame)[0].tobytes()) for frame in frames], float(origin)


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open.mp4", ("-x264-params", "open-gop=1:keyint=15:scenecut=0", "-output_ts_offset", 7)),
        ("refresh.mkv", ("-x264-params", "intra-refresh=1:keyint=25:scenecut=0", "-s", "320x64")),
        ("interlaced.ts", ("-bf", 2, "-flags", "+ilme+ildct")),
        ("reordered.avi", ("-bf", 2)),
    ],
)
def test_the_frames_are_those_of_a_whole_run_and_few_others_are_decoded(tmp_path, monkeypatch, name, options):
    path = synthetic(tmp_path / name, *options, seconds=30, tone="r=32000")
    whole, origin = frames_of(path)
    decoded, decode = [], VideoDecoder.decode
    monkeypatch.setattr(VideoDecoder, "decode", lambda self, packet: decoded.append(1) or decode(self, packet))
    for start in (0.25, 13.65, 21.15, 29.45):
        decoded.clear()
        wanted = [frame for frame in whole if start <= frame[0] - origin < start + 1]
        assert frames_of(path, start, 1)[0] == wanted
        assert len(decoded) < 150


@needs_ffmpeg
@pytest.mark.parametrize(("source", "output"), [("in.mp4", "out.mp4"), ("in.mkv", "out.webm")])
def test_the_audio_is_cut_to_match(engine, tmp_path, caplog, source, output):
    """The audio is loud from 5.5 to 6 s. The excerpt starts at 5 s, with the first frame after 4.95 s."""
    gate = "aeval=val(0)*between(t\\,5.5\\,6)"
    path = synthetic(tmp_path / source, "-af", gate, "-g", 10, "-c:a", "flac", "-strict", -2, seconds=9)
    settings = Settings(raw=True, start=4.95, duration=2)
    assert process(path, tmp_path / output, engine, settings) == 20
    assert probe(tmp_path / output)["times"] == pytest.approx(np.arange(20) / 10, abs=0.008)
    samples = read_audio(tmp_path / output)
    assert len(samples) == pytest.approx(96000, abs=1024)  # An encoder fills its last packet.
    assert np.flatnonzero(np.abs(samples) > 1500)[[0, -1]] == pytest.approx([24000, 48000], abs=100)
    assert not caplog.text


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mov", "-r 24 -c:a pcm_s16le"), ("a.mkv", "-r 30000/1001 -c:a flac"), ("a.mkv", "-r 3 -c:a flac -ac 2")],
)
def test_adjacent_excerpts_have_every_audio_sample_exactly_once(engine, tmp_path, monkeypatch, name, options):
    """The samples are compared before the lossy encoder. Matroska rounds its timestamps to 48 samples."""

    def encode(track, frame):
        samples.append(frame.to_ndarray().copy())
        original(track, frame)

    samples, original = [], _TranscodedTrack._encode
    monkeypatch.setattr(_TranscodedTrack, "_encode", encode)
    path = synthetic(tmp_path / name, *options.split(), "-g", 3, seconds=3)
    for start, duration in ((0, 0.7), (0.7, 0.61), (1.31, 0.95), (2.26, None)):
        process(path, tmp_path / f"{start}.mp4", engine, Settings("mask", raw=True, start=start, duration=duration))
    with av.open(str(path)) as container:
        whole = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    np.testing.assert_array_equal(np.hstack(samples).T.ravel() * 2**15, whole)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.mkv", "a.flv", "a.avi", "a.wmv", "a.ogv", "a.m3u8"])
def test_a_hole_refuses_only_the_excerpts_that_it_is_in(tmp_path, name):
    """The hole is from 6 to 8 s."""
    options = {"a.mkv": ("-preset", "superfast"), "a.m3u8": ("-hls_list_size", 0, "-preset", "superfast")}.get(name, ())
    no_scene_cuts = ("-sc_threshold", 0 if options else 10**9)
    path = synthetic(tmp_path / name, "-g", 10, *no_scene_cuts, *options, seconds=16, tone=None)
    intact = {start: frames_of(path, start, 2) for start in (1, 13)}
    if name == "a.m3u8":
        (tmp_path / "a3.ts").unlink()
    else:
        with av.open(str(path)) as container:
            positions = sorted(packet.pos for packet in container.demux(video=0) if packet.size)
        with path.open("rb+") as file:
            file.seek(positions[61])
            file.write(bytes(positions[79] - positions[61]))
    for start, duration in ((None, None), (None, 7), (5, 4), (5, None), (6.5, 1), (7.5, 2)):
        with pytest.raises(InputError, match=r"damaged|incomplete"):
            frames_of(path, start, duration)
    assert {start: frames_of(path, start, 2) for start in intact} == intact


@pytest.mark.parametrize(("start", "duration"), [(0.5, 1), (8, 2), (7, 2.5), (30, None)])
def test_a_start_within_a_pause_gives_the_same_from_a_pipe_as_from_a_file(engine, tmp_path, start, duration):
    source = write_video(tmp_path / "in.mkv", balls(6), pts=[0, 9000, 9040, 9080, 90000, 90040])
    settings = Settings("boxes", start=start, duration=duration)
    process(source, tmp_path / "file.jsonl", engine, settings)
    with piped(source) as pipe:
        process(pipe, tmp_path / "pipe.jsonl", engine, settings)
    from_file, from_pipe = ((tmp_path / name).read_text() for name in ("file.jsonl", "pipe.jsonl"))
    assert from_pipe == from_file
    assert '"frame": 0, "time": 0.0,' in from_pipe


@needs_ffmpeg
def test_a_pipe_keeps_the_audio_of_a_long_pause(engine, tmp_path):
    pause = ("-vf", r"select=not(between(n\,1\,89))", "-fps_mode", "vfr", "-c:a", "pcm_s16le")
    with piped(synthetic(tmp_path / "in.mkv", *pause, seconds=10)) as pipe:
        assert process(pipe, tmp_path / "out.mp4", engine, Settings(raw=True, start=1, duration=1)) == 1
    assert (np.abs(read_audio(tmp_path / "out.mp4")) > 100).sum() == pytest.approx(48000, rel=0.05)


@needs_ffmpeg
def test_a_duration_ends_a_live_source(engine, tmp_path):
    content = synthetic(tmp_path / "in.ts", "-g", 10, seconds=12).read_bytes()
    with serving(content, stall=True) as port:
        settings = Settings("crop", raw=True, start=1, duration=1.5)
        assert process(f"tcp://127.0.0.1:{port}", tmp_path / "a.mp4", engine, settings) == 15
    assert len(read_video(tmp_path / "a.mp4")) == 15
    assert len(read_audio(tmp_path / "a.mp4")) == pytest.approx(72000, abs=2100)


@needs_ffmpeg
def test_a_frame_that_is_still_shown_at_the_start_is_the_first_of_the_excerpt(engine, tmp_path):
    source = write_video(tmp_path / "in.mp4", balls(5), pts=[0, 40, 5000, 5040, 9000])
    assert process(source, tmp_path / "out.mp4", engine, Settings(raw=True, start=3, duration=3)) == 3
    result = probe(tmp_path / "out.mp4")
    assert [*result["times"], float(result["format"]["duration"])] == pytest.approx([0, 2, 2.04, 3])


def test_a_folder_of_frames_keeps_their_names(engine, data_set, tmp_path):
    totals, settings = set(), Settings("mask", "png", fps=10, start=0.3, duration=0.3)
    process(data_set / "video0/Imgs", tmp_path / "out", engine, settings, progress=lambda _, total: totals.add(total))
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == ["00003", "00004", "00005"]
    assert totals == {3}


@needs_ffmpeg
@pytest.mark.parametrize(
    ("start", "duration", "message"),
    [(1e12, None, r"Its last is at 1\.90 s\. Give an earlier --start"), (1.02, 0.05, "Give a longer --duration")],
)
def test_an_excerpt_without_a_frame_is_an_error(engine, tmp_path, start, duration, message):
    path = tmp_path / "in.mp4"
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=96x64:r=10:d=2", path)
    with pytest.raises(InputError, match=message):
        process(path, tmp_path / "out.mp4", engine, Settings(start=start, duration=duration))
    assert list(tmp_path.iterdir()) == [path]
