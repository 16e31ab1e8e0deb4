"""How a command reacts to Ctrl-C, SIGTERM and SIGHUP: the first signal cleans up, and the second ends it at once."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# One request to stop often arrives twice. For example, `timeout` signals both its child and its process group. A
# signal that comes within this many seconds of the first therefore does not count as a second one.
_DUPLICATE_SECONDS = 0.25
_FORCING_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # SIGHUP is not one, because a closing terminal may send several.
_STOP_SIGNALS = _FORCING_SIGNALS if sys.platform == "win32" else (*_FORCING_SIGNALS, signal.SIGHUP)

if sys.platform != "win32":  # A signal that a forked worker receives must not be counted for its parent.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextmanager
def handle_stop_signals(exit_code: int) -> Iterator[None]:
    """Raise KeyboardInterrupt in the block for the first signal, and exit with `exit_code` for the second."""
    is_stopping = False

    def interrupt(*_: object) -> None:
        nonlocal is_stopping
        if not is_stopping:  # Another KeyboardInterrupt would abort the cleanup that the first one started.
            is_stopping = True
            raise KeyboardInterrupt

    # Python runs a handler only on the main thread, which may spend minutes inside a library. It writes the signal's
    # number to the wakeup socket immediately, so another thread counts the signals there.
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_exit_on_second_signal, args=(receiver, exit_code), daemon=True).start()
    with sender, ExitStack() as restore:
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, SIGHUP must stay ignored.
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _exit_on_second_signal(receiver: socket.socket, exit_code: int) -> None:
    first_time = None
    with receiver:
        while received := receiver.recv(1):
            number = received[0]
            if first_time is None:
                first_time = time.monotonic() if number in _STOP_SIGNALS else None
            elif number in _FORCING_SIGNALS and time.monotonic() - first_time > _DUPLICATE_SECONDS:
                os._exit(exit_code)
