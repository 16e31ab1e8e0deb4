"""An input's audio: its packets, and tracks that change their codec, channels or sample rate midway."""

import pickle
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import av

from ...errors import raise_if_out_of_memory
from ..frame import Frame
from .containers import all_packets, ffmpeg_errors, open_container, stream_of

# In these containers, the audio format may change with any packet. MP4, MOV and WebM fix one format for each track.
VARIABLE_AUDIO_CONTAINERS = ("mpegts", "mpeg", "hls")

# The first bytes of a packet, for each audio codec that broadcasts use.
_SYNC_WORDS = {
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "aac_latm": rb"\x56[\xe0-\xff]",
    "ac3": rb"\x0b\x77...[\x00-\x57]",
    "eac3": rb"\x0b\x77...[\x58-\x87]",
    "mp2": rb"\xff[\xf4\xf5\xfc\xfd]",
    "mp3": rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
}
_PACKETS_IN_MEMORY = 256  # `frame_first` keeps at most this many packets in memory.


@dataclass(frozen=True)
class Audio:
    """An audio packet from the input's stream number `track`. It remains valid after the input is closed."""

    track: int
    packet: av.Packet


class AudioFormat(NamedTuple):
    codec: str
    channels: int
    rate: int


class AudioDecoder:
    """Decodes one audio track. If a broadcast changes its codec, which PyAV does not report, the decoder changes too.

    Attributes:
        declared_format: The format that the container declares for the track.
        codec: The codec of the latest packet.
    """

    def __init__(self, stream: av.AudioStream) -> None:
        context = self._context = stream.codec_context
        self.codec = context.codec.canonical_name
        self.declared_format = AudioFormat(self.codec, context.channels, context.sample_rate)
        self._may_change = stream.container.format.name in VARIABLE_AUDIO_CONTAINERS and self.codec in _SYNC_WORDS

    def decode(self, packet: av.Packet | None) -> list[av.AudioFrame]:
        if self._may_change and packet:
            data = bytes(packet)
            codec = next((name for name, sync in _SYNC_WORDS.items() if re.match(sync, data, re.DOTALL)), self.codec)
            if codec != self.codec:
                self.codec = codec
                self._context = cast(av.AudioCodecContext, av.CodecContext.create(codec, "r"))
        return self._context.decode(packet)


def scan_audio_formats(path: str) -> dict[int, set[AudioFormat]]:
    """Decode all of a file's audio, and return the formats that occur in each track, by stream number."""
    formats: dict[int, set[AudioFormat]] = {}
    previous: dict[int, AudioFormat] = {}
    with open_container(path) as container, ffmpeg_errors(path):
        decoders = {stream.index: AudioDecoder(stream) for stream in container.streams.audio if stream.codec_context}
        if not decoders:
            return formats
        for packet in all_packets(container):
            track = stream_of(packet).index
            if track not in decoders:
                continue
            try:
                for frame in decoders[track].decode(packet):
                    current = AudioFormat(decoders[track].codec, frame.layout.nb_channels, frame.sample_rate)
                    if previous.get(track) == current:  # A format that appears in only one packet is damage.
                        formats.setdefault(track, set()).add(current)
                    previous[track] = current
            except (av.FFmpegError, ValueError) as error:  # The writer reports damaged packets.
                raise_if_out_of_memory(error)
    return formats


def frame_first(items: Iterator[Frame | Audio], starts_at_frame: bool, scratch: Path) -> Iterator[Frame | Audio]:
    """Move the first frame ahead of any audio, because an output cannot be opened until the frame size is known.

    A file may have hours of audio before that frame, so the audio waits in a temporary file in `scratch`. If the
    output `starts_at_frame`, as a live source's recording does, then only the latest packets are needed and kept.
    """
    in_memory: deque[Audio] = deque(maxlen=_PACKETS_IN_MEMORY)
    with tempfile.SpooledTemporaryFile(2**20, dir=str(scratch)) as spool:
        spooled = 0
        for item in items:
            if isinstance(item, Frame):
                yield item
                break
            # The first packets stay in memory, because spooling would lose their side data about samples to skip.
            if starts_at_frame or len(in_memory) < _PACKETS_IN_MEMORY:
                in_memory.append(item)
            else:
                packet = item.packet
                timing = packet.pts, packet.dts, packet.duration, packet.time_base
                pickle.dump((item.track, bytes(packet), timing), spool)
                spooled += 1
        yield from in_memory
        spool.seek(0)
        for _ in range(spooled):
            track, data, timing = pickle.load(spool)
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts, packet.dts, packet.duration, packet.time_base = timing
            packet.is_keyframe = True
            yield Audio(track, packet)
    yield from items
