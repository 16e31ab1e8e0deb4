"""Rules that hold for any input, tried on seeded random ones."""

import io
import json
import os
import shutil
import tempfile
import unicodedata
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runtime import MamError
from runtime.video.batches.manifest import Manifest
from runtime.video.batches.planning import Task, name_outputs, short_hash
from runtime.video.reading import locations
from runtime.video.reading.locations import display_name, stem_of
from runtime.video.reading.source import Source
from runtime.video.reading.tags import Tags
from runtime.video.reading.timeline import TimedPacket, Timeline, monotonic_pts
from runtime.video.reading.validation import declared_size, has_broken_blocks
from runtime.video.settings import Settings
from runtime.video.writing.track_header import patch_webm, placeholder_for, webm_fields

from .videos import balls, needs_ffmpeg, seeded, synthetic, write_video

TAKEN = f"a-{short_hash('/in/a.mp4', 8)}"
STEMS = st.sampled_from(
    ["a", "A", "a.mp4", ".", "..", ".mam-run", "\xe9", "e\u0301", "\udcff", "é" * 125, "x" * 251, TAKEN]
)
FOLDERS = st.lists(st.sampled_from(["a", "A", "a.mp4"]), max_size=2)


@seeded
@given(st.lists(st.tuples(FOLDERS, STEMS, st.sampled_from([".mp4", ".webm", ".ts", ".jpg"]))), st.booleans())
@example([([], "a", ".mp4"), ([], "a", ".ts"), ([], TAKEN, ".mp4")], False)
def test_outputs_have_names_of_their_own_inside_the_folder_in_any_order(inputs, as_png):
    paths = [Path(*folders, stem + suffix) for folders, stem, suffix in inputs]
    places = {f"/in/{path}": path.parent / stem_of(f"/in/{path}") for path in paths}
    chosen = Settings(format="png" if as_png else None)
    tasks = name_outputs(places, Path("/out"), chosen)
    assert set(tasks) == set(name_outputs(dict(reversed(places.items())), Path("/out"), chosen))
    names = {Path(unicodedata.normalize("NFC", str(task.output)).lower()) for task in tasks}
    assert len(names) == len(places)
    assert names.isdisjoint(parent for name in names for parent in name.parents)
    for task in tasks:
        assert task.output.parent == Path("/out", Path(task.source).parent.relative_to("/in"))
        assert task.output.name not in ("..", ".mam-run")
        assert len(os.fsencode(task.output.name)) <= 255


@settings(seeded, max_examples=300)
@given(
    st.sampled_from(
        ["rtsp://me:{}@[::1]/a.sdp", "http://[::1]/a.ts?u=a@b&p={}", "http://[::1]/{}.ts", "rtsp://a{}.localhost/a.sdp"]
    ),
    st.lists(st.sampled_from([*"@/?#:&=%. ", "Z", "77", ".ts"]), min_size=1, max_size=7).map("".join),
)
def test_no_part_of_a_password_is_shown(pattern, password):
    url = pattern.format(password)
    with mock.patch.object(locations, "url_hash", return_value="hash"):  # The real hash is slow, and may contain a 7.
        assert not {"Z", "7"} & set(display_name(url) + stem_of(url))


def repaired(packets, may_jump_ahead=True):
    return [(packet, packet.time + shift) for packet, shift in Timeline(may_jump_ahead).repair(wrapped(packets))]


def wrapped(packets):
    """Make each packet its own payload, so that it comes back with its original times."""
    return (TimedPacket(packet, packet.track, packet.time, packet.end, packet.is_key_frame) for packet in packets)


def recording(part, start, seconds, audio_lead):
    """Return video (track 0) and audio (track 1) packets, with the audio stored `audio_lead` seconds early."""
    video = [TimedPacket(part, 0, start + t / 10, start + (t + 1) / 10, t % 10 == 0) for t in range(10 * seconds)]
    audio = [TimedPacket(part, 1, start + t / 16, start + (t + 1) / 16) for t in range(16 * seconds)]
    return sorted(video + audio, key=lambda packet: packet.time - audio_lead * packet.track)


@seeded
@given(st.lists(st.tuples(st.sampled_from([0, 1, 500, 90000]), st.integers(3, 5), st.floats(-0.5, 0.5)), max_size=4))
def test_joined_recordings_follow_each_other_with_their_audio_in_sync(parts):
    result = repaired(packet for part, details in enumerate(parts) for packet in recording(part, *details))
    for part in range(len(parts)):
        assert len({round(time - timed.time, 6) for timed, time in result if timed.packet == part}) == 1
    for track, rate in ((0, 10), (1, 16)):
        times = [time for timed, time in result if timed.track == track]
        assert len(times) == rate * sum(seconds for _, seconds, _ in parts)
        assert all(0 < later - earlier < 0.2 for earlier, later in pairwise(times))


@seeded
@given(st.integers(4, 60), st.floats(-1e5, 1e5).filter(lambda error: abs(error) > 2))
def test_one_wrong_timestamp_moves_no_other(index, error):
    packets = recording("right", 7, 3, 0)
    right = packets[index]
    packets[index] = TimedPacket("wrong", right.track, right.time + error, right.end + error)
    assert all(
        time == pytest.approx(timed.time if timed.packet == "right" else right.time)
        for timed, time in repaired(packets)
    )


@seeded
@given(st.lists(st.floats(0.001, 1000)))
def test_a_files_pauses_are_kept(steps):
    times = [sum(steps[:count]) for count in range(len(steps))]
    assert [
        time for _, time in repaired((TimedPacket("", 0, t, t + 0.04, True) for t in times), may_jump_ahead=False)
    ] == times


@seeded
@given(st.lists(st.tuples(st.integers(0, 1), st.none() | st.integers(-50, 50) | st.integers(-(2**40), 2**40))))
def test_any_timestamps_lose_no_packet_and_give_frames_in_order(timestamps):
    packets = [TimedPacket(number, track, time, (time or 0) + 1) for number, (track, time) in enumerate(timestamps)]
    order = [number for number, _ in Timeline(True).repair(packets)]
    assert sorted(order, key=lambda number: timestamps[number][0]) == sorted(
        range(len(timestamps)), key=lambda n: timestamps[n][0]
    )
    last = None
    for _, time in timestamps:
        pts = monotonic_pts(time, last, 4)
        assert last is None or pts > last[0]
        assert pts == time or time is None or time <= last[0]
        last = pts, 4


def recorded(folder, frames):
    """Write a folder of frames, its output and its manifest. Return a function that opens the manifest."""
    (folder / "in").mkdir()
    (folder / "a.mp4").write_bytes(b"output")
    fill(folder / "in", frames)

    def record():
        return Manifest(Task(str(folder / "in"), folder / "a.mp4", "mp4"), "engine", Settings())

    record().write(record().fingerprint_input(), folder / "a.mp4")
    return record


def fill(folder, frames):
    """Replace the folder's frames. The new files are written first, so that none reuses an old file's inode."""
    (new := folder.with_name("new")).mkdir()
    for name, content in frames.items():
        (new / f"{name}.png").write_bytes(content)
        os.utime(new / f"{name}.png", (1, 1))
    shutil.rmtree(folder)
    new.rename(folder)


FRAMES = st.dictionaries(st.sampled_from("123"), st.sampled_from([b"a", b"b", b"ab"]), min_size=1)


@settings(seeded, max_examples=50)
@given(FRAMES, FRAMES)
@example({"1": b"a", "2": b"b"}, {"1": b"b", "2": b"a"})
@example({"1": b"a", "2": b"b"}, {"3": b"a", "2": b"b"})
@example({"1": b"a", "2": b"b"}, {"1": b"a", "2": b"b"})
def test_an_output_is_stale_exactly_when_frames_names_or_order_changed(before, after):
    with tempfile.TemporaryDirectory() as name:
        record = recorded(Path(name), before)
        assert record().stale_reason() is None
        fill(Path(name, "in"), after)
        assert [record().stale_reason() is None for _ in range(2)] == [before == after] * 2


JSON = st.recursive(
    st.none() | st.integers(-1, 2) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["listing", "format"]), inner),
    max_leaves=4,
)


@settings(seeded, max_examples=50)
@given(st.sampled_from([None, "engine", "settings", "input", "output"]), JSON)
def test_a_mangled_record_means_stale(key, value):
    with tempfile.TemporaryDirectory() as name:
        record = recorded(Path(name), {"1": b"a"})()
        record.path.write_text(json.dumps(json.loads(record.path.read_text()) | {key: value} if key else value))
        assert record.stale_reason()


@st.composite
def mangled(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, 64) | st.integers(0, 600) | st.integers(0, len(content)))
        new = draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, bytes(8), b"\0\0\0\1", b"\1"]))
        content[start : start + len(new)] = new
    return bytes(content[: draw(st.none() | st.integers(0, len(content)))])


@needs_ffmpeg
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "wmv", "ogv", "gif", "apng", "ts"])
def test_a_mangled_file_gives_only_our_errors(tmp_path, suffix):
    path = synthetic(tmp_path / f"a.{suffix}", seconds=0.4, tone=None)

    @settings(seeded, max_examples=40)
    @given(mangled(path.read_bytes()))
    def read(content):
        path.write_bytes(content)
        with path.open("rb") as file:
            assert declared_size(file) >= 0
            has_broken_blocks(file)
        with suppress(MamError), Source(str(path)) as source:
            assert list(source.frames())

    read()


def test_the_webm_patch_moves_nothing_or_gives_our_error(tmp_path):
    name = placeholder_for(webm_fields(96, 96, Fraction(2), Tags()), is_webm=True)
    path = write_video(tmp_path / "a.webm", balls(2), "libvpx-vp9", setup=lambda s: s.metadata.update(title=name))

    @settings(seeded, max_examples=200)
    @given(mangled(path.read_bytes()), st.integers(1, 8192), st.integers(1, 2**31), st.integers(1, 2**31))
    @example(path.read_bytes(), 96, 4, 3)
    def patch(content, side, wide, high):
        file = io.BytesIO(content)
        try:
            patch_webm(file, webm_fields(side, side, Fraction(wide, high), Tags()))
        except MamError:
            assert file.getvalue() == content
        else:
            assert len(file.getvalue()) == len(content)
            assert wide == high or b"\x53\x6e\x89" + name.encode() not in file.getvalue()

    patch()
