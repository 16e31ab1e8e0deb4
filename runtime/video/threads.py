"""Running the stages of a pipeline side by side."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

Item = TypeVar("Item")

_POLL = 0.05
_END = object()


def ahead(items: Iterable[Item], depth: int, stop: threading.Event | None = None) -> Generator[Item, None, None]:
    """Produce `items` in a thread, at most `depth` ahead. An error arrives in its place. `stop` ends it early."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    abandoned = threading.Event()

    def put(item: object, error: BaseException | None = None) -> bool:
        while not abandoned.is_set():
            with suppress(queue.Full):
                ready.put((item, error), timeout=_POLL)
                return True
        return False

    def produce() -> None:
        iterator = iter(items)
        try:
            try:
                all(put(item) for item in iterator)
            finally:
                if isinstance(iterator, Generator):
                    iterator.close()
            put(_END)
        except BaseException as error:
            put(None, error)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        while not (stop and stop.is_set()):
            try:
                item, error = ready.get(timeout=_POLL)
            except queue.Empty:
                continue
            if error:
                raise error
            if item is _END:
                return
            yield item
    finally:
        abandoned.set()
        # A reader may be stuck waiting for a camera or the network. It cleans up by itself once it returns.
        thread.join(1 if stop else None)


def interruptibly(work: Callable[[], Item], stop: threading.Event) -> Item:
    """Run `work` where Ctrl-C cannot break into it. Ctrl-C sets `stop` instead, and `work` ends in its own way."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while not future.done():
            try:
                wait([future], _POLL * 4)
            except KeyboardInterrupt:
                stop.set()
        return future.result()
