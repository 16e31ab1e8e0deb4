"""Decoding and inference of one input, each in its own thread.

    reader --pictures--> network --pictures with maps--> the caller, who writes
       `----------------------sound-------------------------^

The reader alone touches the input and the caller alone the output. Sound takes the short way, so that it never piles
up while the network waits for the rest of a clip.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from ..engine import Engine
from .picture import Picture
from .reading.sound import Sound, picture_first
from .reading.source import Header, Source
from .settings import Settings
from .shots import ShotFrame, number_shots, shot_by_shot
from .threads import Channel, Stopped, unless_stopped

DEPTH = 4

Items = Generator[Picture | Sound, None, None]


@dataclass(frozen=True)
class Mapped:
    """A picture with its map, and whether a scene cut comes before it. None comes before the first picture."""

    picture: Picture
    saliency: np.ndarray
    after_cut: bool


def gpu_for_codecs(engine: Engine, settings: Settings) -> int | None:
    return int(engine.device.partition(":")[2]) if settings.hardware and engine.device.startswith("cuda") else None


def open_input(
    name: str, settings: Settings, gpu: int | None, scratch: Path, stopped: Stopped
) -> tuple[Header, Items] | None:
    """Read up to the first picture, unless `stopped` first. The input stays open until its items end or are closed."""

    def read() -> Generator[Header | Picture | Sound, None, None]:
        with Source(name, settings.fps, gpu) as source:
            items = picture_first(source.read(settings.keeps_audio), source.live, scratch)
            first = next(items)
            assert isinstance(first, Picture)
            yield source.header(first, settings.keeps_audio)
            yield first
            yield from items

    def start() -> tuple[Header, Items]:
        items = read()
        return cast(Header, next(items)), cast(Items, items)

    return unless_stopped(start, stopped)


def add_maps(
    items: Items, engine: Engine, settings: Settings, stopped: Stopped
) -> Generator[Mapped | Sound, None, None]:
    """Each picture with its map, and the sound. If the input fails or is `stopped`, what was read still comes first."""
    pictures, results = Channel[ShotFrame](DEPTH), Channel[Mapped | Sound](DEPTH)
    reader = pictures.feed(_split(items, engine.spec.size, results))
    network = results.feed(_infer(pictures.receive(stopped), engine, settings.mode == "motion"))
    try:
        yield from results.receive()
    finally:
        pictures.abandon()
        results.abandon()
        network.join()
        reader.join(1)  # It may be waiting for a camera or the network. It closes the input once that returns.


def _split(items: Items, size: int, results: Channel[Mapped | Sound]) -> Iterator[ShotFrame]:
    def pictures() -> Iterator[Picture]:
        for item in items:
            if isinstance(item, Sound):
                results.put(item)
            else:
                yield item

    with closing(items):
        yield from number_shots(pictures(), size)


def _infer(pictures: Iterator[ShotFrame], engine: Engine, motion: bool) -> Iterator[Mapped]:
    waiting: deque[ShotFrame] = deque()
    failure: Exception | None = None

    def frames() -> Iterator[ShotFrame]:
        nonlocal failure
        try:
            for frame in pictures:
                waiting.append(frame)
                yield frame
        except Exception as error:  # Raised once the frames that the engine still holds have their maps.
            failure = error

    shot = None
    for saliency in shot_by_shot(frames(), engine.stream_motion if motion else engine.stream):
        frame = waiting.popleft()
        yield Mapped(frame.picture, saliency, after_cut=shot not in (None, frame.shot))
        shot = frame.shot
    if failure:
        raise failure
