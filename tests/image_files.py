"""Making image files that no installed library writes."""

import struct
from fractions import Fraction

import av
import numpy as np
from PIL import ImageCms

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_IS_GREEN = SRGB.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")


def encode(codec, frame, options=None):
    """One frame's bytes."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.time_base, encoder.options = Fraction(1, 25), options or {}
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))


def to_hdr(light, transfer):
    """The BT.2020 signal from 0 to 1, in PQ (16) or HLG (18), for linear BT.709 light whose white is 203 nits."""
    nits = 203 * light @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]).T
    if transfer == 16:
        power = (nits / 10000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = nits @ (0.2627, 0.678, 0.0593) / 1000
    scene = nits / 1000 / np.maximum(luminance[..., None], 1e-9) ** (1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def box(kind, *parts, version=None):
    content = (b"" if version is None else bytes([version, 0, 0, 0])) + b"".join(parts)
    return struct.pack(">I4s", len(content) + 8, kind) + content


def tiled_heic(image, quarter_turns=0, primaries=1, transfer=13):
    """As phones write it: a grid of HEVC tiles, here two of 64 by 64, and the rotation that makes it upright."""
    tiles = []
    for left in (0, 64):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image[:, left : left + 64]), "rgb24")
        stream = encode("libx265", frame.reformat(format="yuv420p"), {"x265-params": "log-level=none:qp=4:info=0"})
        *headers, coded_image = (unit.rstrip(b"\0") for unit in stream.split(b"\0\0\1")[1:])
        tiles.append(struct.pack(">I", len(coded_image)) + coded_image)
    items = [struct.pack(">4B2H", 0, 0, 0, 1, 128, 64), *tiles]
    arrays = [struct.pack(">BHH", unit[0] >> 1, 1, len(unit)) + unit for unit in headers]
    properties = [
        box(b"hvcC", bytes.fromhex("0101600000009000000000001ef000fcfdf8f800000f"), bytes([len(arrays)]), *arrays),
        box(b"ispe", struct.pack(">2I", 64, 64), version=0),
        box(b"colr", b"nclx", struct.pack(">3HB", primaries, transfer, 6, 0)),
        box(b"ispe", struct.pack(">2I", 128, 64), version=0),
        box(b"irot", bytes([quarter_turns])),
    ]
    uses = [struct.pack(">H4B", item, 3, *used) for item, used in enumerate([(3, 4, 133), *[(129, 2, 3)] * 2], 1)]
    kinds = [
        box(b"infe", struct.pack(">2H4sx", item, 0, kind), version=2)
        for item, kind in enumerate([b"grid", b"hvc1", b"hvc1"], 1)
    ]

    def head(start):
        starts = start + np.cumsum([0, *map(len, items)])
        places = [struct.pack(">3H2I", n + 1, 0, 1, starts[n], len(item)) for n, item in enumerate(items)]
        return box(b"ftyp", b"heic\0\0\0\0mif1heic") + box(
            b"meta",
            box(b"hdlr", struct.pack(">4x4s13x", b"pict"), version=0),
            box(b"pitm", b"\0\1", version=0),
            box(b"iloc", b"\x44\0\0\3", *places, version=0),
            box(b"iinf", b"\0\3", *kinds, version=0),
            box(b"iref", box(b"dimg", struct.pack(">4H", 1, 2, 2, 3)), version=0),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", b"\0\0\0\3", *uses, version=0)),
            version=0,
        )

    return head(len(head(0)) + 8) + box(b"mdat", *items)
