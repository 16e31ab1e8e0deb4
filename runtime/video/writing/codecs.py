"""The codec and the container's settings for each kind of output."""

import functools
from dataclasses import dataclass, replace
from fractions import Fraction

import av

from ..settings import MAP_MODES


@dataclass(frozen=True)
class Codec:
    name: str
    layout: str  # The planes to render in.
    options: dict[str, str]
    pixel_format: str | None = None  # Set where the codec does not take `layout` as it is.


X264 = {"preset": "veryfast", "crf": "18"}
# A map is flat but for its edges, so a search for motion gains little, and it would take cores from a CPU engine.
X264_MAPS = {"preset": "ultrafast", "crf": "18", "x264-params": "cabac=1:deblock=0,0"}
# Constant quality, with no target bit rate. FFmpeg's default profile for NVENC is Main, and x264's is High.
NVENC = {"preset": "p4", "profile": "high", "rc": "vbr", "cq": "19", "b": "0"}
VP9 = {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"}
# Frames that an encoder holds back would be lost with a recording's process.
NO_DELAY = {
    "libx264": {"tune": "zerolatency"},
    "h264_nvenc": {"bf": "0", "delay": "0"},
    "libvpx-vp9": {"lag-in-frames": "0"},
}


def choose_codec(container: str, mode: str, width: int, height: int, gpu: int | None) -> Codec:
    if container == "webm":
        return Codec("libvpx-vp9", "yuv420p", VP9)
    if mode == "cutout":
        # A fixed quantiser skips the encoder's slow search for a bit rate.
        return Codec(
            "prores_ks", "yuv444p", {"profile": "4444", "flags": "+qscale", "global_quality": "472"}, "yuva444p10le"
        )
    x264 = X264_MAPS if mode in MAP_MODES else X264
    if width % 2 or height % 2:
        return Codec("libx264", "yuv444p", x264)  # H.264 has odd sizes only with full chroma.
    if gpu is not None and _nvenc_opens(width, height, gpu):
        return Codec("h264_nvenc", "yuv420p", NVENC | {"gpu": str(gpu)})
    return Codec("libx264", "yuv420p", x264)


def without_delay(codec: Codec) -> Codec:
    return replace(codec, options=codec.options | NO_DELAY.get(codec.name, {}))


def without_reordering(codec: Codec) -> Codec:
    """With B-frames at uneven steps, an MP4 track's durations do not add up to its length."""
    return replace(codec, options=codec.options | {"bf": "0"})


def muxer_options(container: str, live: bool) -> dict[str, str]:
    """A recording is written in pieces of a second, each of which plays without an index at the end."""
    # A silent audio track holds the video back for half a second at most.
    prompt = {"flush_packets": "1", "max_interleave_delta": "500000"}
    if container == "webm":  # Flushed in any case, since the pixel aspect is set in the header on the disk.
        return prompt | {"cluster_time_limit": "1000"} if live else {"flush_packets": "1"}
    if live:  # If it is finished, it becomes an ordinary file.
        return prompt | {"movflags": "+hybrid_fragmented+empty_moov", "frag_duration": "1000000"}
    return {"movflags": "+faststart", "movie_timescale": "90000"}


@functools.cache
def _nvenc_opens(width: int, height: int, gpu: int) -> bool:
    """Data centre GPUs have no encoder, and the others have limits on size."""
    try:
        encoder = av.CodecContext.create("h264_nvenc", "w")
        assert isinstance(encoder, av.VideoCodecContext)
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = width, height, "yuv420p", Fraction(1, 25)
        encoder.options = NVENC | {"gpu": str(gpu)}
        encoder.open()
    except (av.FFmpegError, ValueError):
        return False
    return True
