"""Recording a CUDA graph, in a process whose other threads may be using the GPU."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from ..errors import BackendError, first_line
from .driver import call

Launch = Callable[[], None]

# Take this lock to record a graph, and for anything that would break another thread's recording, such as a wait for
# the whole device. All engines share it, because PyTorch allows only one recording at a time in a process.
CAPTURE_LOCK = threading.RLock()


def record_or_enqueue(stream: int, record: Callable[[], Launch], enqueue: Launch) -> Launch:
    """Call `record`, and return its replay function. If that fails, return `enqueue`, the slower equivalent."""
    with CAPTURE_LOCK:
        try:
            return record()
        except Exception as error:  # Each library reports a broken recording in its own way.
            reason = first_line(error)
        with suppress(BackendError):  # The stream runs nothing until its recording has ended.
            call("cuGraphDestroy", call("cuStreamEndCapture", stream))
        with suppress(Exception):  # CUDA's runtime keeps the last error, which the library's next run may report.
            enqueue()
        enqueue()
    logging.getLogger(__name__).warning(
        "No CUDA graph could be recorded (%s). The engine gives the same maps, more slowly.", reason
    )
    return enqueue
