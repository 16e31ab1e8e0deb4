"""Decoding and inference of one input, each in its own thread.

    reader --pictures--> network --pictures with maps--> the caller, who writes
       `----------------------sound-------------------------^

The reader alone touches the input and the caller alone the output. Sound takes the short way, so that it never piles
up while the network waits for the rest of a clip. The caller also does the full-size work on each map, beside the
network.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine import Engine
from .finders import Finder, finder_for
from .picture import Picture
from .reading.items import Items
from .reading.sound import Sound
from .settings import Settings
from .shots import ShotFrame, mark_cuts
from .threads import Channel, Stopped

DEPTH = 4

Ready = tuple[ShotFrame, Any]  # With what a `Finder` found in it.


@dataclass(frozen=True)
class Mapped:
    """A picture with its map, and whether a scene cut comes before it. None comes before the first picture.

    The map is small and float32. Only a refined one that will be drawn is uint8, at the picture's size.
    """

    picture: Picture
    saliency: np.ndarray
    after_cut: bool


def gpu_for_codecs(engine: Engine, settings: Settings) -> int | None:
    return int(engine.device.partition(":")[2]) if settings.hardware and engine.device.startswith("cuda") else None


def add_maps(
    items: Items, engine: Engine, settings: Settings, stopped: Stopped
) -> Generator[Mapped | Sound, None, None]:
    """Each picture with its map, and the sound. If the input fails or is `stopped`, what was read still comes first."""
    finder = finder_for(engine, settings)
    pictures, results = Channel[ShotFrame](DEPTH), Channel[Ready | Sound](DEPTH)
    reader = pictures.feed(_split(items, engine.spec.size, results))
    network = results.feed(_infer(pictures.receive(stopped), finder))
    try:
        for result in results.receive():
            if isinstance(result, Sound):
                yield result
            else:
                frame, found = result
                yield Mapped(frame.picture, finder.finish(found), frame.after_cut)
    finally:
        pictures.abandon()
        results.abandon()
        network.join()
        reader.join(1)  # It may be waiting for a camera or the network. It closes the input once that returns.


def _split(items: Items, size: int, results: Channel[Ready | Sound]) -> Iterator[ShotFrame]:
    def pictures() -> Iterator[Picture]:
        for item in items:
            if isinstance(item, Sound):
                results.put(item)
            else:
                yield item

    with closing(items):
        yield from mark_cuts(pictures(), size)


def _infer(frames: Iterator[ShotFrame], finder: Finder) -> Iterator[Ready]:
    waiting: deque[ShotFrame] = deque()
    failure: Exception | None = None

    def until_failure() -> Iterator[ShotFrame]:
        nonlocal failure
        try:
            yield from frames
        except Exception as error:  # Raised once the frames that the engine still holds have their maps.
            failure = error

    for frame in until_failure():
        waiting.append(frame)
        yield from ((waiting.popleft(), found) for found in finder.push(frame))
    yield from ((waiting.popleft(), found) for found in finder.flush())
    if failure:
        raise failure
