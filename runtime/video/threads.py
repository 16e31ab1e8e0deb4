"""Running work on several threads, which pass items to each other through channels."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, nullcontext, suppress
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
StopCheck = Callable[[], bool]

_POLL_SECONDS = 0.05  # A blocked thread checks this often whether it should stop.
_END = object()


class _Abandoned(Exception):
    """The receiver has left, so the sender may stop."""


class Channel(Generic[Item]):
    """A queue of at most `depth` items, for one receiver."""

    def __init__(self, depth: int) -> None:
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        self._abandoned = threading.Event()

    def feed(self, items: Iterable[Item]) -> threading.Thread:
        """Start a thread that sends `items`, and then their end or their error. It also closes them if it can."""
        thread = threading.Thread(target=self._send, args=(items,), daemon=True)
        thread.start()
        return thread

    def _send(self, items: Iterable[Item]) -> None:
        with suppress(_Abandoned):
            try:
                with closing(items) if isinstance(items, Generator) else nullcontext():
                    for item in items:
                        self.put(item)
            except BaseException as error:
                self._put(_END, None if isinstance(error, _Abandoned) else error)
            else:
                self._put(_END, None)

    def put(self, item: Item) -> None:
        """Wait for room, and send an item. Call this only on a `feed` thread, which ends if the receiver has left."""
        self._put(item, None)

    def _put(self, item: object, error: BaseException | None) -> None:
        while not self._abandoned.is_set():
            with suppress(queue.Full):
                return self._queue.put((item, error), timeout=_POLL_SECONDS)
        raise _Abandoned

    def receive(self, stopped: StopCheck = lambda: False) -> Iterator[Item]:
        """Give the items until their end, `stopped` or `abandon`. The sender's error is raised after its last item."""
        while not (stopped() or self._abandoned.is_set()):
            try:
                item, error = self._queue.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if error:
                raise error
            if item is _END:
                return
            yield item

    def abandon(self) -> None:
        """Stop both the receiver and the senders."""
        self._abandoned.set()


def prefetch(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """Prefetch up to `depth` of `items` on another thread. An error there is raised here, after the earlier items."""
    channel = Channel[Item](depth)
    thread = channel.feed(items)
    try:
        yield from channel.receive()
    finally:
        channel.abandon()
        thread.join()


def run_or_abandon(work: Callable[[], Item], stopped: StopCheck) -> Item | None:
    """Run `work`, which may hang on a camera or a server. Once `stopped`, return None and leave its thread behind."""
    channel = Channel[Item](2)  # There is room for the result and the end marker, so the thread never waits.
    channel.feed(call() for call in [work])  # A generator defers the call to the channel's thread.
    try:
        return next(channel.receive(stopped), None)
    finally:
        channel.abandon()


def run_with_graceful_stop(work: Callable[[StopCheck], Item], stop: threading.Event | None) -> Item:
    """Run `work` on another thread, where Ctrl-C raises no exception, so that it can end in an orderly way.

    `work` is given a function that returns True after Ctrl-C, or once the caller has set `stop`.
    """
    interrupted = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(work, lambda: interrupted.is_set() or bool(stop and stop.is_set()))
            while not future.done():
                try:
                    wait([future], 4 * _POLL_SECONDS)
                except KeyboardInterrupt:
                    interrupted.set()
            return future.result()
        finally:
            interrupted.set()  # A signal's handler may also raise something else, such as SystemExit.
