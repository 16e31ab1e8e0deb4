"""An input that is shorter than it declares, or that changes while it is read, is refused."""

import os
import shutil

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import InputError
from runtime.video.reading.source import Source

from .helpers import ball, write_image
from .videos import balls, ffmpeg, needs_ffmpeg, seeded, serving, synthetic, write_video

INCOMPLETE = "truncated|is incomplete|that it is complete"


def count(path):
    with Source(str(path)) as source:
        return sum(1 for _ in source.frames())


@needs_ffmpeg
@pytest.mark.parametrize(
    "command",
    [
        "a.mp4 -movflags faststart",
        "a.mp4 -g 5 -movflags frag_keyframe+empty_moov",
        "a.mkv",
        "a.mkv -live 1",
        "a.flv -c:v libx264 -c:a aac",
        "a.avi",
        "a.wmv",
        "a.mxf -vf setpts=N/25/TB -r 25 -shortest",
        "a.ivf -an -c:v libvpx",
        "a.y4m -an",
        "a.apng -an",
    ],
)
def test_a_file_that_is_truncated_between_frames_or_ends_in_zeros_is_refused(tmp_path, command):
    name, *options = command.split()
    path = synthetic(tmp_path / name, *options)
    content = path.read_bytes()
    assert count(path) == 20
    with av.open(str(path)) as container:
        cut = sorted(packet.pos for packet in container.demux(video=0) if packet.size)[13]
    for damaged in (content[:cut], content[:cut].ljust(len(content), b"\0")):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=INCOMPLETE):
            count(path)


@needs_ffmpeg
@pytest.mark.parametrize("command", ["a.mkv", "a.flv", "a.gif", "a.mp4 -g 5 -movflags frag_keyframe+empty_moov"])
def test_a_file_with_zeros_in_the_middle_is_refused(tmp_path, command):
    name, *options = command.split()
    path = synthetic(tmp_path / name, *options, tone=None)
    content = bytearray(path.read_bytes())
    assert count(path) == 20
    with av.open(str(path)) as container:
        starts = sorted(packet.pos for packet in container.demux() if packet.size)
    start, end = starts[8] - 3 * (name == "a.mkv"), starts[12]
    content[start:end] = bytes(end - start)
    path.write_bytes(content)
    with pytest.raises(InputError, match=INCOMPLETE):
        count(path)


def test_a_packet_of_an_absurd_size_is_damage_and_not_a_lack_of_memory(tmp_path):
    path = write_video(tmp_path / "a.ivf", balls(), "libvpx")
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux()][5]
    with path.open("rb+") as file:
        file.seek(position)
        file.write(b"\xf0" * 4)
    with pytest.raises(InputError, match=INCOMPLETE):
        count(path)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.avi", "a.wmv", "a.m3u8"])
def test_pauses_a_late_start_and_longer_audio_are_not_errors(tmp_path, name):
    pause = ["-vf", r"trim=end=2,setpts=PTS+gte(N\,7)*1.5/TB", "-fps_mode", "vfr", "-output_ts_offset", 3]
    assert count(synthetic(tmp_path / name, *pause, "-ar", 44100, seconds=5)) == 20


@needs_ffmpeg
def test_frames_that_an_edit_list_hides_are_not_missing(tmp_path):
    ffmpeg("-ss", 1.25, "-i", synthetic(tmp_path / "a.mp4", "-g", 10), "-c", "copy", tmp_path / "b.mp4")
    assert count(tmp_path / "b.mp4") == 7


@needs_ffmpeg
@pytest.mark.parametrize("part", ["a1.m4s", "a2.m4s"])
def test_a_playlist_with_a_missing_segment_is_refused(tmp_path, part):
    path = synthetic(tmp_path / "a.m3u8", "-g", 20, "-hls_segment_type", "fmp4", "-hls_list_size", 0, seconds=6)
    assert count(path) == 60
    (tmp_path / part).unlink()
    with pytest.raises(InputError, match=r"of the 6\.00 seconds"):
        count(path)


@needs_ffmpeg
def test_a_broadcast_that_continues_with_another_programme_is_refused(tmp_path):
    first = synthetic(tmp_path / "a.ts", seconds=12).read_bytes()
    other = ["-mpegts_service_id", 5, "-mpegts_start_pid", 768, "-mpegts_pmt_start_pid", 4352]
    (tmp_path / "a.ts").write_bytes(first + synthetic(tmp_path / "b.ts", *other, seconds=4).read_bytes())
    with pytest.raises(InputError, match="another programme"):
        count(tmp_path / "a.ts")


@needs_ffmpeg
def test_joined_files_of_which_only_the_first_can_be_read_are_refused(tmp_path):
    path = synthetic(tmp_path / "a.flv", tone=None)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="damaged"):
        count(path)


@needs_ffmpeg
def test_a_download_that_ends_early_is_refused(tmp_path):
    content = synthetic(tmp_path / "a.mp4", "-movflags", "faststart").read_bytes()
    with av.open(str(tmp_path / "a.mp4")) as container:
        cut = sorted(packet.pos for packet in container.demux(video=0) if packet.size)[13]
    with serving(content[:cut], header="") as port, pytest.raises(InputError, match=INCOMPLETE):
        count(f"http://127.0.0.1:{port}/a.mp4")


@pytest.mark.parametrize("change", ["emptied", "grown", "replaced", "removed", "frame added", "frame rewritten"])
def test_an_input_that_changes_while_it_is_read_is_refused(tmp_path, change):
    video, folder = write_video(tmp_path / "a.ts", balls()), tmp_path / "frames"
    for t in range(3):
        write_image(folder / f"{t}.png", ball(t)[0])
    os.utime(video, (1, 1))
    with Source(str(folder if "frame" in change else video)) as source:
        frames = source.frames()
        next(frames)
        {
            "emptied": lambda: video.write_bytes(b""),
            "grown": lambda: video.write_bytes(video.read_bytes() * 2),
            "replaced": lambda: write_video(tmp_path / "b.ts", balls()).replace(video),
            "removed": video.unlink,
            "frame added": lambda: shutil.copy(folder / "0.png", folder / "3.png"),
            "frame rewritten": lambda: write_image(folder / "0.png", ball(seed=1)[0]),
        }[change]()
        with pytest.raises(InputError, match="changed while it was read"):
            list(frames)


def test_reading_starts_at_the_time_asked_for_however_far_the_key_frame_is(tmp_path):
    path = write_video(tmp_path / "a.mp4", balls(50), options={"g": "999", "sc_threshold": "0"})
    with Source(str(path)) as source:
        assert [round(frame.seconds, 2) for frame in source.frames(start=1.85)] == [1.88, 1.92, 1.96]


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_a_broadcast_capture_may_start_and_stop_at_any_byte(tmp_path, name):
    path = synthetic(tmp_path / name, "-c:v", "libx264", "-g", 5, "-c:a", "ac3", seconds=4)
    content = path.read_bytes()
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.is_keyframe) for packet in container.demux(video=0) if packet.size]

    @settings(seeded, max_examples=8)
    @given(st.integers(0, len(content) // 3), st.integers(2 * len(content) // 3, len(content)))
    def capture(start, stop):
        path.write_bytes(content[start:stop])
        first_key_frame = next(position for position, is_key in packets if is_key and position >= start)
        begun = sum(first_key_frame <= position < stop for position, _ in packets)
        assert begun - 1 <= count(path) <= begun

    capture()
