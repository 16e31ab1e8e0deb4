"""Decoding and inference for one input, each on its own thread.

    reader thread: decode, Live.prepare --frames--> network thread: Live.infer --results--> the caller: edges, output
         `-----------------------------------------audio---------------------------------------^

Only the reader touches the input, and only the caller touches the output. Audio bypasses the network thread, so that it
does not pile up while the network waits for the rest of a clip.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ..engine import Engine
from ..live import Live, PreparedFrame, Result
from ..views import Region
from .frame import Frame
from .reading.audio import Audio
from .reading.source import Items
from .settings import Settings
from .threads import Channel, StopCheck

QUEUE_LENGTH = 4
READER_EXIT_SECONDS = 1


@dataclass(frozen=True)
class MappedFrame:
    """A frame with its map, and whether a scene cut comes just before it. That is never true for the first frame.

    The map covers the whole frame. A refined map that will be drawn is uint8 at the frame's size. Any other map is
    float32, at the network's size or the frame's. `picture` is the active picture: the part of the frame that is not
    bars or a still page. The map is zero outside it. None stands for the whole frame.
    """

    frame: Frame
    saliency: np.ndarray
    after_cut: bool
    picture: Region | None = None


def add_maps(
    items: Items, engine: Engine, settings: Settings, stopped: StopCheck, on_audio: Callable[[Audio], None]
) -> Generator[MappedFrame, None, None]:
    """Yield each frame of `items` with its map. Audio goes to `on_audio` instead, which runs on the caller's thread.

    If the input fails or is `stopped`, the frames that have reached the engine are still yielded first.
    """
    refine = not settings.raw and settings.mode not in ("boxes", "motion")
    map_of = Result.low_res_map if settings.mode == "crop" else Result.alpha if refine else Result.raw_map
    live = Live(engine.session, "motion" if settings.mode == "motion" else "saliency", refine)
    frames = Channel[PreparedFrame](QUEUE_LENGTH)
    results = Channel[Result | Audio](QUEUE_LENGTH)
    try:
        frames.feed(_read(items, live, on_audio=results.put))
        results.feed(_infer(frames.receive(stopped), live))
        for result in results.receive():
            if isinstance(result, Audio):
                on_audio(result)
            else:
                frame = result.frame
                yield MappedFrame(frame.view, map_of(result), frame.after_cut, frame.picture)
    finally:
        frames.abandon()
        results.abandon()
        results.join()
        # The reader may be blocked on a camera or a server. It closes the input by itself once that call returns.
        frames.join(READER_EXIT_SECONDS)


def _read(items: Items, live: Live, on_audio: Callable[[Audio], None]) -> Iterator[PreparedFrame]:
    with closing(items):
        for item in items:
            if isinstance(item, Audio):
                on_audio(item)
            else:
                yield live.prepare(item, force_cut=item.stands_alone)


def _infer(frames: Iterator[PreparedFrame], live: Live) -> Iterator[Result]:
    try:
        for frame in frames:
            yield from live.infer(frame)
    except Exception:
        # If the input failed, a recording keeps the frames that were waiting. If the engine failed, there are none.
        yield from live.drain()
        raise
    yield from live.drain()
