"""Getting a frame's side data, such as its rotation and ICC profile, past two limitations of PyAV.

Both workarounds attach the data to each packet, from which FFmpeg's decoders copy it to the frame.
"""

import struct
import zlib
from contextlib import suppress

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from .nvdec import Nvdec

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MAX_PROFILE_BYTES = 2**24


class SideData:
    """Makes sure that the frames of one stream have their side data. `decoder` must not have decoded anything yet.

    Attributes:
        of_first_frame: The first frame's rotation, projection and stereo layout, under FFmpeg's names for them.
    """

    def __init__(self, stream: av.VideoStream, decoder: av.VideoCodecContext, nvdec: Nvdec) -> None:
        self.of_first_frame: dict[str, bytes] = {}
        self._nvdec = nvdec
        self._is_png = decoder.name in ("png", "apng")
        self._png_profile = b""
        if self._is_png and decoder.extradata:  # An animated PNG has one header for all of its frames.
            decoder.extradata, self._png_profile = _hide_png_profile(decoder.extradata)
        # PyAV passes the container's side data only to the default decoder, so we read it from a frame of that decoder.
        self._default_decoder = None if decoder is stream.codec_context else stream.codec_context
        self._rotation = b""

    def attach_to(self, packet: av.Packet) -> None:
        """Call this for each packet that has data, before it is decoded."""
        if self._default_decoder and packet.is_keyframe:
            with suppress(av.FFmpegError):  # The real decoder meets the same damage, and counts it.
                for frame in self._nvdec.decode(self._default_decoder, packet):
                    self.read_first_frame(frame)
            self._default_decoder, self._rotation = None, self.of_first_frame.get("DISPLAYMATRIX", b"")
        _attach(packet, "display_matrix", self._rotation)
        if self._is_png:
            content, profile = _hide_png_profile(bytes(packet))
            packet.update(content)
            _attach(packet, "icc_profile", profile or self._png_profile)

    def read_first_frame(self, frame: av.VideoFrame) -> None:
        for name in ("DISPLAYMATRIX", "SPHERICAL", "STEREO3D"):
            if (data := frame.side_data.get(name)) is not None:
                self.of_first_frame[name] = bytes(data)


def _attach(packet: av.Packet, kind: "av.packet.PktSideDataT", content: bytes) -> None:
    if content:
        # PyAV's type stubs omit this constructor.
        side_data = PacketSideData(packet_sidedata_type_from_literal(kind), len(content))  # type: ignore[call-arg]
        side_data.update(content)
        packet.set_sidedata(side_data)


def _hide_png_profile(content: bytes) -> tuple[bytes, bytes]:
    """Return PNG data in which the iCCP chunk has a name that decoders ignore, and the ICC profile from that chunk.

    FFmpeg would label the frame's side data with the profile's name. PyAV frees that label twice, and crashes.
    """
    edited, profile = bytearray(content), b""
    position = len(_PNG_SIGNATURE) if content.startswith(_PNG_SIGNATURE) else 0
    while position + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, position)
        if kind == b"iCCP":
            edited[position + 4 : position + 8] = b"skIp"
            compressed = content[position + 8 : position + 8 + length].partition(b"\0\0")[2]  # It follows the name.
            with suppress(zlib.error):  # Viewers ignore a broken profile.
                profile = zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
        position += 12 + length
    return bytes(edited), profile
