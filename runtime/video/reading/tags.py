"""Reading the metadata that an output takes over from a video: timecode, 360-degree projection and stereo layout."""

import re
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av

# These are values of FFmpeg's AVSphericalProjection and AVStereo3DType.
EQUIRECTANGULAR, CUBEMAP, EQUIRECTANGULAR_TILE, _RECTILINEAR = 0, 1, 2, 4
_MONO, _SIDE_BY_SIDE, _TOP_BOTTOM = 0, 1, 2
# The keys are a stereo type, and whether the right eye comes first. The names are Matroska's.
_STEREO_LAYOUTS = {
    (_SIDE_BY_SIDE, False): "left_right",
    (_SIDE_BY_SIDE, True): "right_left",
    (_TOP_BOTTOM, False): "top_bottom",
    (_TOP_BOTTOM, True): "bottom_top",
}


class Projection(NamedTuple):
    """How a 360-degree video maps onto a sphere. The fields are those of FFmpeg's AVSphericalMapping, in its order."""

    kind: int
    yaw: int  # The three angles are in 1/65536 of a degree.
    pitch: int
    roll: int
    left: int  # The four bounds say how much of the sphere a tile omits at each edge, in 1/2**32 of the whole.
    top: int
    right: int
    bottom: int
    padding: int  # The number of pixels around each face of a cube map.


@dataclass(frozen=True)
class Tags:
    """What a video declares beyond its pixels and timing.

    Attributes:
        matrix: FFmpeg's number for the declared colour matrix, if there is a video stream.
        timecode: The SMPTE timecode of the first frame that is read, such as 01:02:03:04.
        projection: The projection, if this is a 360-degree video.
        stereo: The layout of a stereoscopic video: left_right, right_left, top_bottom, bottom_top or other.
    """

    matrix: int | None = None
    timecode: str | None = None
    projection: Projection | None = None
    stereo: str | None = None


def read_tags(stream: av.VideoStream, side_data: dict[str, bytes], rate: Fraction, skipped_frames: int) -> Tags:
    """Return the tags of a video stream that is read from `skipped_frames` frames after its start."""
    projection = stereo = None
    if data := side_data.get("SPHERICAL"):
        projection = Projection(*struct.unpack_from("4i5I", data))
    if data := side_data.get("STEREO3D"):
        kind, flags = struct.unpack_from("2i", data)
        stereo = None if kind == _MONO else _STEREO_LAYOUTS.get((kind, bool(flags & 1)), "other")
    container = stream.container
    all_metadata = [stream.metadata, container.metadata, *(other.metadata for other in container.streams.data)]
    timecodes = [value for metadata in all_metadata for key, value in metadata.items() if key.lower() == "timecode"]
    return Tags(
        matrix=stream.codec_context.colorspace,
        timecode=shift_timecode(timecodes[0], skipped_frames, rate) if timecodes else None,
        projection=projection if projection and projection.kind != _RECTILINEAR else None,
        stereo=stereo,
    )


def shift_timecode(timecode: str, frames: int, rate: Fraction) -> str | None:
    """Return the timecode that is `frames` frames later, or None if the text is not a timecode."""
    match = re.fullmatch(r"(\d\d):(\d\d):(\d\d)([:;.])(\d{1,4})", timecode)
    if not match:
        return None
    hour, minute, second, frame = map(int, match.group(1, 2, 3, 5))
    fps = max(round(rate), 1)
    # Drop-frame timecode omits this many frame numbers at the start of each minute, except every tenth minute.
    dropped = fps // 15 if match[4] != ":" and fps % 30 == 0 else 0

    def frames_before(minutes: int) -> int:
        """Count the frames from midnight to where this minute's frame number zero is, or would be."""
        return minutes * 60 * fps - dropped * (minutes - minutes // 10)

    count = (frames_before(60 * hour + minute) + second * fps + frame + frames) % frames_before(24 * 60)
    tens, rest = divmod(count, frames_before(10))
    minutes = 10 * tens + max(rest - dropped, 0) // frames_before(1)
    second, frame = divmod(count - frames_before(minutes), fps)
    return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}{';' if dropped else ':'}{frame:02}"
