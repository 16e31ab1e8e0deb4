"""Several cameras on one engine, under asyncio. Each prints its number and the box around its object, for each frame.

Usage: python examples/async_cameras.py model.plan 0 1 street.mp4    (camera numbers, files or URLs)
"""

import asyncio
import sys
from collections.abc import AsyncIterator

import cv2
import numpy as np

from runtime import Engine


async def frames(source: str) -> AsyncIterator[np.ndarray]:
    """Replace this with whatever pushes frames to your app, such as a WebRTC track or a message queue."""
    capture = await asyncio.to_thread(lambda: cv2.VideoCapture(int(source) if source.isdigit() else source))
    if not capture.isOpened():
        raise OSError("Cannot open that camera, file or URL.")
    while True:
        has_frame, frame = await asyncio.to_thread(capture.read)
        if not has_frame:
            return
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


async def watch(engine: Engine, number: int, source: str) -> None:
    live = engine.live()
    async for frame in frames(source):
        # A push may run the network, so it must not block the event loop.
        report(number, await asyncio.to_thread(live.push, frame))
    report(number, await asyncio.to_thread(live.flush))


def report(number: int, maps: list[np.ndarray]) -> None:
    for saliency in maps:
        print(number, *cv2.boundingRect((saliency > 0.5).astype(np.uint8)), flush=True)


async def main(path: str, *sources: str) -> None:
    with Engine(path) as engine:
        await asyncio.gather(*(watch(engine, number, source) for number, source in enumerate(sources)))


asyncio.run(main(*sys.argv[1:]))
