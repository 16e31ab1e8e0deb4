"""Finding out beforehand whether a file's sound changes its channels or rate, as a broadcast's does."""

from contextlib import suppress
from typing import NamedTuple

import av

from .containers import all_packets, open_container, reading

# In these, each packet of sound may state its own form. MP4, MOV and WebM state one for the whole track.
CHANGEABLE_FORMATS = ("mpegts", "mpeg", "hls")


class Form(NamedTuple):
    channels: int
    rate: int


def forms_of(path: str) -> dict[int, set[Form]]:
    """For each audio stream's number. This decodes all the sound, and none of the picture."""
    forms: dict[int, set[Form]] = {}
    with open_container(path) as container, reading(path):
        decoders = {stream.index: stream.codec_context for stream in container.streams.audio if stream.codec_context}
        previous: dict[int, Form] = {}
        for packet in all_packets(container) if decoders else ():
            if (index := packet.stream.index) in decoders:
                with suppress(av.FFmpegError, ValueError):
                    for frame in decoders[index].decode(packet):
                        form = Form(frame.layout.nb_channels, frame.sample_rate)
                        if previous.get(index) == form:  # A single odd packet is damage.
                            forms.setdefault(index, set()).add(form)
                        previous[index] = form
    return forms
