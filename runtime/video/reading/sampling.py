"""Sampling clips from all over a video file, with as little decoding as possible.

A clip is CLIP_FRAMES consecutive frames. A key frame here is the codec's: a frame at which decoding can start.
"""

import functools
from bisect import bisect_right
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np

from ...clips import CLIP_FRAMES
from ..frame import Frame
from .containers import ffmpeg_errors, is_broadcast, lacks_pts, open_container, video_stream
from .images import is_image_file
from .source import Source

_MIN_FRAMES_TO_SEEK = 100  # A seek is worth its cost only if it saves decoding more frames than this.
_CLOCK_JUMP_SECONDS = 10  # A longer gap between two frames of a broadcast is a timestamp discontinuity.


@dataclass(frozen=True)
class _Index:
    """A video's number of frames, and for each key frame its frame number and the seconds to seek to."""

    frames: int
    key_frames: list[int]
    seek_times: list[float]


def count_clips(path: Path) -> int:
    """Return how many clips fit into a video without overlapping, and 1 if the video is shorter than a clip.

    Args:
        path: A video file or an animation.
    """
    return max(_index_of(path).frames // CLIP_FRAMES, 1)


def decode_clips(path: Path, count: int, size: int) -> Iterator[np.ndarray]:
    """Yield evenly spaced clips in order, as uint8 RGB of shape (4, size, size, 3). No frame is decoded twice.

    Args:
        path: A video file or an animation. If it is shorter than a clip, its last frame is repeated.
        count: The number of clips. There are fewer if that many would overlap.
        size: The width and height, in pixels, to which the frames are resized.
    """
    index = _index_of(path)
    available = count_clips(path)
    count = min(count, available)
    frames = _frames_from(path, 0)
    position = 0  # The number of the frame that `frames` yields next.
    try:
        for number in range(count):
            first = CLIP_FRAMES * int((number + 0.5) * available / count)
            key = bisect_right(index.key_frames, first) - 1
            if key >= 0 and index.key_frames[key] - position > _MIN_FRAMES_TO_SEEK:
                frames.close()
                frames = _frames_from(path, index.seek_times[key])
                position = index.key_frames[key]
            skipped = first - position
            clip = [frame.for_network(size) for frame in islice(frames, skipped, skipped + CLIP_FRAMES)]
            position = first + CLIP_FRAMES
            if len(clip) == CLIP_FRAMES or (clip and number == 0):
                yield np.stack(clip + [clip[-1]] * (CLIP_FRAMES - len(clip)))
        if index.frames - position <= _MIN_FRAMES_TO_SEEK:
            for _ in frames:  # Reading to the end raises an error if the file is truncated.
                pass
    finally:
        frames.close()


def _frames_from(path: Path, start: float) -> Generator[Frame, None, None]:
    with Source(str(path)) as source:
        yield from source.frames(start)


def _index_of(path: Path) -> _Index:
    """Return a video's index. Building it reads the whole file, so it is cached until the file changes."""
    status = path.stat()
    return _build_index(path, (path.resolve(), status.st_size, status.st_mtime_ns))


@functools.cache
def _build_index(path: Path, cache_key: tuple[Path, int, int]) -> _Index:
    """Count the packets without decoding them. The header's length may be missing, or be a longer audio track's."""
    if is_image_file(path):
        return _Index(sum(1 for _ in _frames_from(path, 0)), [], [])
    with open_container(str(path)) as container, ffmpeg_errors(str(path)):
        stream = video_stream(container, str(path))
        time_base = float(stream.time_base or 0)
        origin = (container.start_time or 0) / av.time_base
        broadcast, use_dts = is_broadcast(container), lacks_pts(container)
        displayed = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        packets = [(packet.dts if use_dts else packet.pts, packet.is_keyframe) for packet in displayed]
    times = [pts * time_base - origin for pts, _ in packets if pts is not None]
    key_times = [time for time, (_, is_key_frame) in zip(times, packets, strict=False) if is_key_frame]
    clock_jumps = broadcast and any(abs(after - before) > _CLOCK_JUMP_SECONDS for before, after in pairwise(times))
    if len(times) < len(packets) or clock_jumps or key_times != sorted(set(key_times)):
        return _Index(len(packets), [], [])  # The timestamps do not identify frames, so seeking is not possible.
    times.sort()
    key_frames = [bisect_right(times, time) - 1 for time in key_times]
    # A broadcast has no index. A seek lands only near its target, and decoding starts at the next key frame after that.
    seek_times = [max(time - 1, 0) if broadcast else time for time in key_times]
    return _Index(len(packets), key_frames, seek_times)
