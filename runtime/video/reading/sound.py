"""Audio on its way from an input to an output."""

import pickle
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av

from ..picture import Picture

_PACKETS_IN_MEMORY = 256


@dataclass(frozen=True)
class Sound:
    """A packet of the input's stream number `track`. It stays usable when the input is closed."""

    track: int
    packet: av.Packet


def picture_first(items: Iterator[Picture | Sound], live: bool, scratch: Path) -> Iterator[Picture | Sound]:
    """Move the first picture to the front, since an output cannot open without it.

    A file may have hours of sound before it, which waits on the disk in `scratch`. A recording starts at that picture.
    """
    held: deque[Sound] = deque(maxlen=_PACKETS_IN_MEMORY)
    with tempfile.SpooledTemporaryFile(2**20, dir=str(scratch)) as spool:
        spooled = 0
        for item in items:
            if isinstance(item, Picture):
                yield item
                break
            # The first packets stay in memory, since the disk would lose their side data on samples to skip.
            if live or len(held) < _PACKETS_IN_MEMORY:
                held.append(item)
            else:
                packet = item.packet
                pickle.dump(
                    (item.track, bytes(packet), packet.pts, packet.dts, packet.duration, packet.time_base), spool
                )
                spooled += 1
        yield from held
        spool.seek(0)
        for _ in range(spooled):
            track, data, *times = pickle.load(spool)
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts, packet.dts, packet.duration, packet.time_base = times
            packet.is_keyframe = True
            yield Sound(track, packet)
    yield from items
