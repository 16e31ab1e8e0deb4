"""Sound that changes its codec, channels or rate midway, as a broadcast's does."""

import re
from contextlib import suppress
from typing import NamedTuple, cast

import av

from .containers import all_packets, open_container, reading

# In these, each packet of sound may state its own form. MP4, MOV and WebM state one for the whole track.
CHANGEABLE_FORMATS = ("mpegts", "mpeg", "hls")


# How a packet of each of a broadcast's codecs begins.
_STARTS = {
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "aac_latm": rb"\x56[\xe0-\xff]",
    "ac3": rb"\x0b\x77...[\x00-\x57]",
    "eac3": rb"\x0b\x77...[\x58-\x87]",
    "mp2": rb"\xff[\xf4\xf5\xfc\xfd]",
    "mp3": rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
}


class Form(NamedTuple):
    codec: str
    channels: int
    rate: int


class SoundDecoder:
    """A stream's decoder. In a broadcast it follows a change of codec, of which PyAV does not tell."""

    def __init__(self, stream: av.AudioStream) -> None:
        self._context = own = stream.codec_context
        self.stated = Form(own.codec.canonical_name, own.channels, own.sample_rate)
        self.codec = self.stated.codec
        self._may_change = stream.container.format.name in CHANGEABLE_FORMATS and self.codec in _STARTS

    def decode(self, packet: av.Packet | None) -> list[av.AudioFrame]:
        if self._may_change and packet:
            data = bytes(packet)
            codec = next((name for name, start in _STARTS.items() if re.match(start, data, re.DOTALL)), self.codec)
            if codec != self.codec:
                self.codec, self._context = codec, cast(av.AudioCodecContext, av.CodecContext.create(codec, "r"))
        return self._context.decode(packet)


def forms_of(path: str) -> dict[int, set[Form]]:
    """For each audio stream's number. This decodes all the sound, and none of the picture."""
    forms: dict[int, set[Form]] = {}
    with open_container(path) as container, reading(path):
        decoders = {stream.index: SoundDecoder(stream) for stream in container.streams.audio if stream.codec_context}
        previous: dict[int, Form] = {}
        for packet in all_packets(container) if decoders else ():
            if (index := packet.stream.index) in decoders:
                with suppress(av.FFmpegError, ValueError):
                    for frame in decoders[index].decode(packet):
                        form = Form(decoders[index].codec, frame.layout.nb_channels, frame.sample_rate)
                        if previous.get(index) == form:  # A single odd packet is damage.
                            forms.setdefault(index, set()).add(form)
                        previous[index] = form
    return forms
