"""Running work on several threads, which pass items to each other through channels, and stopping that work."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, nullcontext, suppress
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
StopCheck = Callable[[], bool]  # It returns True once the work should stop.

_POLL_SECONDS = 0.05  # A blocked thread checks this often whether it should stop.
_END = object()  # This marker follows the last item in a channel.


class StopRequest:
    """Remembers that work should stop, after a call of `set` or once the application has set its `event`."""

    def __init__(self, event: threading.Event | None = None) -> None:
        self._event = event  # The application may use this event for other work too, so it is only read.
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set or bool(self._event and self._event.is_set())


class _Abandoned(Exception):
    """Raised on a sending thread when its channel has been abandoned, to end that thread."""


class Channel(Generic[Item]):
    """A queue from any number of sending threads to one receiver. A sender waits while it holds `capacity` items."""

    def __init__(self, capacity: int) -> None:
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(capacity)
        self._abandoned = threading.Event()
        self._threads: list[threading.Thread] = []

    def feed(self, items: Iterable[Item]) -> None:
        """Start a thread that sends each of `items`, followed by an end marker.

        If iterating raises an exception, the marker carries it to the receiver. If `items` is a generator, the thread
        closes it.
        """
        thread = threading.Thread(target=self._send, args=(items,), daemon=True)
        self._threads.append(thread)  # Ctrl-C can interrupt `start`, and `join` must still know of the thread.
        thread.start()

    def _send(self, items: Iterable[Item]) -> None:
        if self._abandoned.is_set():
            return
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
        """Send one item, and wait while the channel is full.

        Call this only on a thread that some channel's `feed` started. After `abandon`, it raises an exception that
        only those threads catch.
        """
        self._put(item, None)

    def _put(self, item: object, error: BaseException | None) -> None:
        while not self._abandoned.is_set():
            with suppress(queue.Full):
                return self._queue.put((item, error), timeout=_POLL_SECONDS)
        raise _Abandoned

    def receive(self, stopped: StopCheck = lambda: False) -> Iterator[Item]:
        """Yield items until the end marker arrives, `stopped` returns True, or the channel is abandoned.

        If the sender raised an exception, it is raised here after the items that were sent before it.
        """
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
        """Make `receive` return, and make each sending thread end when it next sends an item."""
        self._abandoned.set()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the threads of `feed` to end. If Python exits while one is in native code, the process aborts."""
        for thread in self._threads:
            if thread.is_alive():
                thread.join(timeout)


def prefetch(items: Iterable[Item], capacity: int) -> Generator[Item, None, None]:
    """Yield `items`, which another thread computes up to `capacity` ahead. That thread's exception is raised here."""
    channel = Channel[Item](capacity)
    try:
        channel.feed(items)
        yield from channel.receive()
    finally:
        channel.abandon()
        channel.join()


def run_or_abandon(work: Callable[[], Item], stopped: StopCheck) -> Item | None:
    """Return the result of `work`, which runs on another thread because it may hang on a camera or a server.

    Once `stopped` returns True, this returns None without waiting for that thread.
    """
    channel = Channel[Item](2)  # There is room for the result and the end marker, so the thread never waits.
    channel.feed(call() for call in [work])  # A generator defers the call to the channel's thread.
    try:
        return next(channel.receive(stopped), None)
    finally:
        channel.abandon()


def run_with_graceful_stop(work: Callable[[], Item], stop: StopRequest) -> Item:
    """Return the result of `work`, which runs on another thread so that Ctrl-C raises no exception inside it.

    Ctrl-C sets `stop` instead. `work` must check that regularly, and then finish what it is writing.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(work)
            while not future.done():
                try:
                    wait([future], 4 * _POLL_SECONDS)
                except KeyboardInterrupt:
                    stop.set()
        except BaseException:  # An application's signal handler may raise something else, such as SystemExit.
            stop.set()
            raise
        return future.result()
