"""Decoding on an NVIDIA GPU with NVDEC, and recording why a video was decoded in software instead."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import av
from av.codec.hwaccel import HWAccel

from ...cuda.driver import Device
from ...errors import BackendError, first_line
from .containers import SIZE_LIMIT

# NVDEC has at most 32 surfaces for a video. Reference frames and FFmpeg's spare surfaces take up to about 24, and each
# frame thread takes one more. FFmpeg's default of up to 16 threads would exceed that, so we allow fewer.
MAX_THREADS = 8

# FFmpeg opens AV1 with libdav1d, which runs only on the CPU. Its decoder named av1 runs only on hardware.
_SOFTWARE_AV1, _HARDWARE_AV1 = "libdav1d", "av1"


@functools.cache
def _connect(gpu: int) -> tuple[Device, HWAccel]:
    """Return the GPU's primary CUDA context, and options that make FFmpeg use it. Raise an error if FFmpeg cannot.

    FFmpeg takes no reference to the context. The cache holds one until the process ends, because a decoder may outlive
    the inference engine, which uses the same context.
    """
    device = Device(gpu)
    # Without an option, FFmpeg creates a context for each video. With primary_ctx, it refuses a primary context that is
    # already active with other scheduling flags than FFmpeg wants, and the engine's context has other flags.
    hwaccel = HWAccel("cuda", str(gpu), options={"current_ctx": "1"})
    with device:
        # Try it now, because the same error would otherwise make opening the input fail.
        av.CodecContext.create("h264", "r", hwaccel)
    return device, hwaccel


class Nvdec:
    """Decodes one video on GPU number `gpu`. If `gpu` is None, it decodes in software and records no reason.

    Attributes:
        hwaccel: The options to open the container with, or None if the GPU cannot be used at all.
        device: Makes the engine's CUDA context current. Open the container inside `with device:`.
        fallback_reason: Why frames were decoded in software although a GPU was given, or None.
    """

    def __init__(self, gpu: int | None) -> None:
        self.hwaccel: HWAccel | None = None
        self.device: AbstractContextManager[object] = nullcontext()
        self.fallback_reason: str | None = None
        if gpu is not None:
            try:
                self.device, self.hwaccel = _connect(gpu)
            except (BackendError, av.FFmpegError, ValueError) as error:
                self.fallback_reason = f"FFmpeg cannot use cuda:{gpu} ({first_line(error).partition('. ')[0]})"

    def choose_decoder(self, default: av.VideoCodecContext, first_packet: av.Packet) -> av.VideoCodecContext:
        """Return the decoder to use for the video. `default` must not have decoded anything yet."""
        if self.hwaccel is None:
            return default
        if default.name == _SOFTWARE_AV1:
            return self._choose_av1_decoder(default, first_packet)
        if default.is_hwaccel:
            default.thread_count = MAX_THREADS
        else:
            self.fallback_reason = f"FFmpeg's {default.name} decoder cannot use NVDEC"
        return default

    def decode(self, decoder: av.VideoCodecContext, packet: av.Packet) -> list[av.VideoFrame]:
        """Decode one packet, and notice if FFmpeg has switched to software, which it does without an error."""
        # `device` also allows this thread to wait for the GPU while the engine captures a CUDA graph in another.
        with self.device:
            frames = decoder.decode(packet)
        if frames and self.hwaccel and not self.fallback_reason and decoder.pix_fmt != "cuda":
            video = f"{decoder.name} in {frames[0].format.name} at {frames[0].width}x{frames[0].height}"
            self.fallback_reason = f"NVDEC does not support {video} on this GPU, or could not be started"
        return frames

    def _choose_av1_decoder(self, software: av.VideoCodecContext, first_packet: av.Packet) -> av.VideoCodecContext:
        """Return the hardware AV1 decoder if it passes a trial on one frame. It cannot fall back to software later."""
        try:
            with self.device:
                hardware = cast(av.VideoCodecContext, av.CodecContext.create(_HARDWARE_AV1, "r", self.hwaccel))
                hardware.options = dict(SIZE_LIMIT)
                hardware.extradata = software.extradata
                metadata = _frame_metadata(hardware, first_packet)
            # PyAV cannot pass the container's metadata to a decoder that we create, so check that none is lost.
            if metadata == _frame_metadata(software, first_packet):
                return hardware
            self.fallback_reason = "the AV1 decoder for NVDEC would lose its rotation or colour metadata"
        except av.FFmpegError as error:
            self.fallback_reason = f"NVDEC cannot decode its first AV1 frame on this GPU ({error.strerror})"
        return software


def _frame_metadata(decoder: av.VideoCodecContext, packet: av.Packet) -> list[tuple[int, ...]]:
    """Decode one packet, reset the decoder, and return the properties that decide how each frame is displayed."""
    try:
        frames = decoder.decode(packet) + decoder.decode(None)
    finally:
        decoder.flush_buffers()
    return [
        (
            frame.width,
            frame.height,
            frame.colorspace,
            frame.color_range,
            frame.color_primaries,
            frame.color_trc,
            frame.side_data.get("DISPLAYMATRIX") is None,
            frame.side_data.get("MASTERING_DISPLAY_METADATA") is None,
        )
        for frame in frames
    ]
