"""Time, audio, damage, alpha and backgrounds are handled as a player handles them."""

import json

import av
import numpy as np
import pytest

from runtime import Engine, InputError
from runtime.cli import main
from runtime.video.job import process
from runtime.video.reading import decoding
from runtime.video.reading.source import Source
from runtime.video.settings import Settings
from runtime.video.transparency import BACKDROP

from .helpers import ball, invoke, noise
from .videos import balls, ffmpeg, needs_ffmpeg, read_audio, read_pngs, synthetic, write_video

H264 = ("-c:v", "libx264", "-preset", "veryfast")


@pytest.fixture(scope="module")
def engine(toy):
    with Engine(toy, "cpu", threads=1) as engine:
        yield engine


def times_of(path):
    """Return each frame's time, and the whole file's length."""
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)], container.duration / av.time_base


def read(path):
    with Source(str(path)) as source:
        return list(source.frames()), source.damaged_frames()


def damage(path, number, change):
    with av.open(str(path)) as container:
        packet = [bytes(packet) for packet in container.demux(video=0)][number]
    path.write_bytes(path.read_bytes().replace(packet, change(packet)))
    return path


def without_header(packet):
    return b"\xff" * 8 + packet[8:]


def with_a_hole(packet):
    return packet[: len(packet) // 2].ljust(len(packet) - 20, b"\0") + packet[-20:]


@needs_ffmpeg
@pytest.mark.parametrize(("name", "clock"), [("a.ts", 36000), ("a.ts", 95442), ("a.mkv", 500)])
def test_time_starts_at_zero(engine, tmp_path, name, clock):
    source = synthetic(tmp_path / name, *H264, "-c:a", "aac", "-output_ts_offset", clock, seconds=1)
    process(source, tmp_path / "out.mp4", engine)
    times, length = times_of(tmp_path / "out.mp4")
    assert times == pytest.approx(0.021 + np.arange(10) / 10, abs=0.002)  # The audio's priming samples come first.
    assert length == pytest.approx(1.02, abs=0.02)
    process(source, tmp_path / "out.jsonl", engine, Settings("boxes"))
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["time"] for line in lines] == pytest.approx(times, abs=1e-3)


@needs_ffmpeg
@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "mpeg2video"])
def test_b_frames_in_avi_keep_a_constant_frame_rate(engine, tmp_path, codec):
    source = synthetic(tmp_path / "a.avi", "-c:v", codec, "-bf", 2, seconds=1, tone=None)
    process(source, tmp_path / "out.mp4", engine)
    assert times_of(tmp_path / "out.mp4") == (pytest.approx(np.arange(10) / 10), pytest.approx(1))


@needs_ffmpeg
def test_b_frames_that_were_copied_out_of_an_avi_keep_a_constant_frame_rate(tmp_path):
    ffmpeg("-i", synthetic(tmp_path / "a.avi", *H264, tone=None), "-c", "copy", tmp_path / "a.mp4")
    assert [frame.seconds for frame in read(tmp_path / "a.mp4")[0]] == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize("kind", ["mp4", "webm"])
@pytest.mark.parametrize("last_duration", [40, 2000])
def test_a_screen_recording_with_pauses_lasts_as_long(engine, tmp_path, kind, last_duration):
    pts = [0, 40, 80, 120, 1600, 2800, 2840, 2880, 2920]
    master = write_video(tmp_path / "a.mkv", balls(), pts=pts)
    with av.open(str(master)) as old, av.open(str(tmp_path / "a.mp4"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet, dts in zip(old.demux(), [-80, -40, *pts[:-2]], strict=False):
            packet.stream, packet.dts = stream, dts
            packet.duration = last_duration if packet.pts == pts[-1] else 40
            new.mux(packet)
    output = tmp_path / f"out.{kind}"
    process(tmp_path / "a.mp4", output, engine)
    times, length = times_of(tmp_path / "a.mp4")
    assert times_of(output) == (pytest.approx(times), pytest.approx(length, abs=0.002))


@needs_ffmpeg
@pytest.mark.parametrize(
    "formats",
    [
        [("aac", 1, 48000), ("aac", 6, 32000)],
        [("mp2", 1, 48000), ("mp2", 2, 32000)],
        [("ac3", 2, 48000), ("ac3", 6, 48000)],
        [("aac", 1, 48000), ("mp2", 1, 48000)],
        [("aac", 1, 48000), ("ac3", 1, 48000)],
    ],
)
def test_joined_broadcasts_whose_audio_changes_keep_all_of_it(engine, tmp_path, caplog, formats):
    parts = [
        synthetic(tmp_path / "part.ts", *H264, "-c:a", codec, "-ac", channels, "-ar", rate).read_bytes()
        for codec, channels, rate in formats
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    output = tmp_path / "out.mp4"
    process(tmp_path / "a.ts", output, engine)
    with av.open(str(output)) as container:
        assert container.streams.audio[0].channels == formats[1][1]
    samples = read_audio(output)
    assert len(samples) / 48000 == pytest.approx(times_of(output)[0][-1] + 0.1, abs=0.1)
    for start in (9600, 144000):  # The tone keeps its pitch in both parts.
        assert np.abs(np.fft.rfft(samples[start : start + 24000])).argmax() * 2 == 440
    assert not caplog.messages


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("a.ts", "-c:a aac -mpegts_flags latm", ""),
        ("a.mkv", "-c:a libmp3lame -ar 8000", ""),
        ("a.mkv", "-c:a pcm_s16le -ac 4", "mixed down from 4 channels to 2"),
    ],
)
def test_audio_that_cannot_be_copied_is_encoded(engine, tmp_path, caplog, name, options, warning):
    process(synthetic(tmp_path / name, *H264, *options.split(), seconds=1), tmp_path / "out.mp4", engine)
    assert (np.abs(read_audio(tmp_path / "out.mp4")) > 100).sum() == pytest.approx(48000, rel=0.1)
    assert warning in caplog.text if warning else not caplog.text


@needs_ffmpeg
@pytest.mark.parametrize("output", ["out.mp4", "out.mov"])
def test_mp4_and_mov_get_audio_that_every_player_plays(engine, tmp_path, output):
    codecs = ["libopus", "flac", "ac3", "libmp3lame", "alac", "aac"]
    tracks = [option for number, codec in enumerate(codecs) for option in ("-map", 1, f"-c:a:{number}", codec)]
    source = synthetic(tmp_path / "a.mkv", *H264, "-map", 0, *tracks, "-profile:a:5", "aac_main", seconds=0.3)
    process(source, tmp_path / output, engine, Settings(raw=True))
    with av.open(str(tmp_path / output)) as container:
        assert [(stream.codec_context.name, stream.profile) for stream in container.streams.audio] == [
            ("aac", "LC")
        ] * 6


@needs_ffmpeg
@pytest.mark.parametrize(
    ("output", "labels", "warning"),
    [
        ("out.mp4", [("deu", ["comment"]), ("fil", ["default"])], ""),
        ("out.mov", [("ger", []), (None, ["default"])], "loses its language 'fil'"),
        ("out.webm", [("deu", []), ("fil", ["default"])], "loses its disposition comment"),
    ],
)
def test_languages_and_dispositions_are_kept_or_named_in_a_warning(engine, tmp_path, caplog, output, labels, warning):
    options = (
        "-map 0 -map 1 -map 1 -c:a:0 aac -c:a:1 libopus -metadata:s:a:0 language=deu -metadata:s:a:1 language=fil "
        "-disposition:a:0 comment -disposition:a:1 default"
    )
    source = synthetic(tmp_path / "a.mkv", *H264, *options.split(), seconds=0.3)
    process(source, tmp_path / output, engine, Settings(raw=True))
    with av.open(str(tmp_path / output)) as container:
        assert [
            (stream.language, [flag.name for flag in type(stream.disposition) if flag in stream.disposition])
            for stream in container.streams.audio
        ] == labels
    assert warning in caplog.text if warning else not caplog.text


@needs_ffmpeg
def test_a_track_without_a_decoder_is_left_out_with_a_warning(engine, tmp_path, caplog):
    tracks = ["-map", 0, "-map", 1, "-map", 1, "-c:a:0", "aac", "-c:a:1", "pcm_mulaw"]
    source = synthetic(tmp_path / "a.mov", *H264, *tracks, seconds=1)
    source.write_bytes(source.read_bytes().replace(b"ulaw", b"apac"))
    process(source, tmp_path / "out.mp4", engine)
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert [stream.codec_context.name for stream in container.streams.audio] == ["aac"]
    assert "Audio track 2" in caplog.text


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("number", [0, 4, 9, 11])
def test_a_frame_that_cannot_be_decoded_is_replaced_by_its_neighbour_and_no_other_is_lost(
    tmp_path, monkeypatch, number, threads
):
    def with_threads(stream):
        stream.codec_context.thread_count = threads
        return stream.codec_context

    monkeypatch.setattr(decoding, "_context_for", with_threads)
    path = write_video(tmp_path / "a.mp4", balls(12), options={"g": "1", "crf": "8"})
    whole, _ = read(path)
    frames, damaged = read(damage(path, number, without_header))
    assert ([frame.pts for frame in frames], damaged) == ([frame.pts for frame in whole], 1)
    whole[number] = whole[abs(number - 1)]
    np.testing.assert_array_equal(*([each.for_network(32) for each in some] for some in (frames, whole)))


@pytest.mark.parametrize(("codec", "pix_fmt"), [("mpeg4", "yuv420p"), ("mjpeg", "yuvj420p")])
def test_concealed_frames_are_counted_in_the_summary(toy, tmp_path, codec, pix_fmt):
    path = write_video(tmp_path / "a.mkv", list(noise(5, 64, 96)), codec, pix_fmt, options={"g": "1"})
    result = invoke(main, damage(path, 2, with_a_hole), "--engine", toy, "-o", f"{tmp_path}/out/")
    assert (result.exit_code, len(times_of(tmp_path / "out" / "a.mp4")[0])) == (0, 5)
    assert "a.mkv has 1 damaged frame" in result.stderr
    assert result.stderr.endswith("0 failed. Damaged frames: 1, in 1 of those done\n")


@needs_ffmpeg
def test_a_dv_file_that_ends_within_a_frame_is_refused(tmp_path):
    path = synthetic(tmp_path / "a.dv", "-s", "720x576", "-r", 25, "-frames:v", 3, tone=None)
    content = path.read_bytes()
    assert len(read(path)[0]) == 3
    for cut in (content[:-80], content[:200000], content[:-5000].ljust(len(content), b"\0")):
        path.write_bytes(cut)
        with pytest.raises(InputError, match=r"within a frame|truncated"):
            read(path)


@needs_ffmpeg
@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_what_a_webms_alpha_hides_is_grey(tmp_path, codec):
    frame = np.full((64, 64, 4), (30, 200, 30, 255), np.uint8)
    frame[:, 32:, 3] = 0
    master = write_video(tmp_path / "a.mkv", [frame] * 2, "ffv1", "bgra")
    ffmpeg("-i", master, "-c:v", codec, "-pix_fmt", "yuva420p", "-auto-alt-ref", 0, tmp_path / "a.webm")
    shown = np.array([frame.for_network(64) for frame in read(tmp_path / "a.webm")[0]], int)
    assert len(shown) == 2
    assert np.abs(shown[:, :, :30] - (30, 200, 30)).max() < 6
    assert np.abs(shown[:, :, 34:] - BACKDROP).max() < 3


def test_a_background_video_plays_by_the_clock_and_loops(engine, tmp_path):
    greys = [np.full((16, 16, 3), level, np.uint8) for level in (0, 100, 200)]
    background = write_video(tmp_path / "back.mkv", greys, "ffv1", "bgr0")
    pts = [1000 + time for time in (0, 20, 40, 80, 120, 170, 1280)]
    source = write_video(tmp_path / "a.mkv", [ball()[0]] * len(pts), pts=pts)
    process(source, tmp_path / "out", engine, Settings("replace", "png", str(background)))
    assert read_pngs(tmp_path / "out")[:, -1, -1, 0].tolist() == [0, 0, 100, 200, 0, 100, 200]
