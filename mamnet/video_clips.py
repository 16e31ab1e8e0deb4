"""Clips from all over one video file, with as little decoding as its key frames allow."""

import functools
from bisect import bisect_right
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np
from av.format import Flags

from runtime.clips import CLIP_FRAMES
from runtime.video.picture import Picture
from runtime.video.reading.containers import has_flag, open_container, reading, video_stream
from runtime.video.reading.decoding import DECODING_TIMES_ONLY
from runtime.video.reading.pictures import is_picture_file
from runtime.video.reading.source import Source

from .disk import file_identity

SEEK_FRAMES = 100  # A seek is worth it if it saves decoding more frames than this.
_LEAP_SECONDS = 10  # A longer gap between two frames of a broadcast means that its clock jumped.


@dataclass(frozen=True)
class PacketIndex:
    """`keys` number the frames at which decoding can begin. `starts` are the seconds to seek to for each."""

    frames: int
    keys: list[int]
    starts: list[float]

    @property
    def clips(self) -> int:
        return max(self.frames // CLIP_FRAMES, 1)


def read_index(path: Path) -> PacketIndex:
    """Count the packets, without decoding them. A header may state no length, or that of a longer audio track.

    That reads the whole file, so the result is kept for as long as the file stays unchanged.
    """
    return _read_index(path, file_identity(path))


@functools.cache
def _read_index(path: Path, identity: tuple[str, int, int]) -> PacketIndex:
    if is_picture_file(path):  # An animation that FFmpeg cannot read, or a photo.
        return PacketIndex(sum(1 for _ in _pictures(path, 0)), [], [])
    with open_container(str(path)) as container, reading(str(path)):
        stream = video_stream(container, str(path))
        unit, origin = float(stream.time_base or 0), (container.start_time or 0) / av.time_base
        is_broadcast = has_flag(container, Flags.ts_discont)
        by_dts = container.format.name in DECODING_TIMES_ONLY
        shown = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        packets = [(packet.dts if by_dts else packet.pts, packet.is_keyframe) for packet in shown]
    times = [pts * unit - origin for pts, _ in packets if pts is not None]
    leaps = is_broadcast and any(abs(after - before) > _LEAP_SECONDS for before, after in pairwise(times))
    key_times = [time for time, (_, is_key) in zip(times, packets, strict=False) if is_key]
    if len(times) < len(packets) or leaps or key_times != sorted(set(key_times)):
        return PacketIndex(len(packets), [], [])  # Its times do not say where a frame is.
    times.sort()
    keys = [bisect_right(times, time) - 1 for time in key_times]
    # A broadcast has no index. A seek lands near its time, and decoding begins at the next key frame.
    return PacketIndex(len(packets), keys, [max(time - 1, 0) if is_broadcast else time for time in key_times])


def decode_clips(path: Path, count: int, size: int) -> Iterator[np.ndarray]:
    """Up to `count` evenly spaced clips, uint8 RGB (4, size, size, 3), in order. No stretch is decoded twice."""
    index = read_index(path)
    count = min(count, index.clips)
    pictures, position = _pictures(path, 0), 0
    try:
        for number in range(count):
            first = CLIP_FRAMES * int((number + 0.5) * index.clips / count)
            key = bisect_right(index.keys, first) - 1
            if key >= 0 and index.keys[key] - position > SEEK_FRAMES:
                pictures.close()
                pictures, position = _pictures(path, index.starts[key]), index.keys[key]
            skipped = first - position
            clip = [picture.for_network(size) for picture in islice(pictures, skipped, skipped + CLIP_FRAMES)]
            position = first + CLIP_FRAMES
            if len(clip) == CLIP_FRAMES or (clip and number == 0):  # Only a video too short for a clip is padded.
                yield np.stack((clip + clip[-1:] * CLIP_FRAMES)[:CLIP_FRAMES])
        if index.frames - position <= SEEK_FRAMES:
            for _ in pictures:  # Its end shows whether the file was cut short.
                pass
    finally:
        pictures.close()


def _pictures(path: Path, start: float) -> Generator[Picture, None, None]:
    with Source(str(path)) as source:
        yield from source.pictures(start=start)
