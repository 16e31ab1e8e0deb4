"""Opening an input as a run's settings ask, in a way that can be stopped while a camera or a server is silent."""

from collections.abc import Generator
from pathlib import Path
from typing import cast

from ..picture import Picture
from ..settings import Settings
from ..threads import Stopped, unless_stopped
from .header import Header
from .sound import Sound, picture_first
from .source import Source

Items = Generator[Picture | Sound, None, None]


def open_input(
    name: str, settings: Settings, *, gpu: int | None, scratch: Path, stopped: Stopped
) -> tuple[Header, Items] | None:
    """Read up to the first picture, unless `stopped` first. The input stays open until its items end or are closed."""

    def read() -> Generator[Header | Picture | Sound, None, None]:
        with Source(name, settings.fps, gpu) as source:
            source.limit_to(settings.start, settings.duration)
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
