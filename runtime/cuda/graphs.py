"""Capturing a CUDA graph, in a process whose other threads may be using the GPU."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from ..errors import BackendError, first_line
from .driver import call

Launch = Callable[[], None]  # It queues one run of the network on a CUDA stream.

# Take this lock to capture a graph, and for anything that would break another thread's capture, such as a wait for the
# whole device. All engines share it, because PyTorch allows only one capture at a time in a process.
CAPTURE_LOCK = threading.RLock()


def record_or_enqueue(stream: int, capture: Callable[[], Launch], enqueue: Launch) -> Launch:
    """Call `capture`, which captures a graph on the CUDA `stream`, and return the function that replays the graph.

    If the capture fails, warn and return `enqueue`, which queues the same work more slowly, kernel by kernel.
    """
    with CAPTURE_LOCK:
        try:
            return capture()
        except Exception as error:  # Each library reports a failed capture with a different exception.
            reason = first_line(error)
        with suppress(BackendError):  # End the failed capture, because the stream runs nothing until then.
            call("cuGraphDestroy", call("cuStreamEndCapture", stream))
        # CUDA's runtime remembers the capture's error, and the library's next run may report it. So the first run's
        # error is ignored, and only the second run shows whether the library works.
        with suppress(Exception):
            enqueue()
        enqueue()
    logging.getLogger(__name__).warning(
        "No CUDA graph could be recorded (%s). The engine gives the same maps, more slowly.", reason
    )
    return enqueue
