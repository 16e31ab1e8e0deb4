"""Running work side by side. Threads hand each other items through channels, and share nothing else."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Stopped = Callable[[], bool]

_POLL = 0.05
_END = object()


class _Abandoned(Exception):
    """The receiver has left, so the sender may stop."""


class Channel(Generic[Item]):
    """A queue of at most `depth` items, for one receiver."""

    def __init__(self, depth: int) -> None:
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        self._abandoned = threading.Event()

    def feed(self, items: Iterable[Item]) -> threading.Thread:
        """Send `items` from a new thread, and then their end or their error. That thread also closes a generator."""

        def send() -> None:
            with suppress(_Abandoned):
                try:
                    try:
                        for item in items:
                            self.put(item)
                    finally:
                        if isinstance(items, Generator):
                            items.close()
                except BaseException as error:
                    self._put(_END, None if isinstance(error, _Abandoned) else error)
                else:
                    self._put(_END, None)

        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        return thread

    def put(self, item: Item) -> None:
        """Wait for room. Only for use within the items of a `feed`, which ends if the receiver has left."""
        self._put(item, None)

    def _put(self, item: object, error: BaseException | None) -> None:
        while not self._abandoned.is_set():
            with suppress(queue.Full):
                return self._queue.put((item, error), timeout=_POLL)
        raise _Abandoned

    def receive(self, stopped: Stopped = lambda: False) -> Iterator[Item]:
        """The items until their end, or until `stopped` or `abandon`. The sender's error arrives in its place."""
        while not (stopped() or self._abandoned.is_set()):
            try:
                item, error = self._queue.get(timeout=_POLL)
            except queue.Empty:
                continue
            if error:
                raise error
            if item is _END:
                return
            yield item

    def abandon(self) -> None:
        self._abandoned.set()


def ahead(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """Produce `items` in a thread, at most `depth` ahead. An error arrives in its place."""
    channel = Channel[Item](depth)
    thread = channel.feed(items)
    try:
        yield from channel.receive()
    finally:
        channel.abandon()
        thread.join()


def unless_stopped(work: Callable[[], Item], stopped: Stopped) -> Item | None:
    """The result of `work`, which may hang on a camera or the network. Once `stopped`, None, and it is left to end."""
    channel = Channel[Item](2)
    channel.feed(call() for call in [work])
    try:
        return next(channel.receive(stopped), None)
    finally:
        channel.abandon()


def interruptibly(work: Callable[[Stopped], Item], stop: threading.Event | None) -> Item:
    """Run `work` where Ctrl-C cannot break into it. It is told of Ctrl-C or `stop`, and ends in its own way.

    `stop` is the caller's, and is only read.
    """
    interrupted = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(work, lambda: interrupted.is_set() or bool(stop and stop.is_set()))
            while not future.done():
                try:
                    wait([future], _POLL * 4)
                except KeyboardInterrupt:
                    interrupted.set()
            return future.result()
        finally:
            interrupted.set()  # A signal's handler may also raise something else, such as SystemExit.
