"""What a forked process inherits from an open library, whose threads and GPU state did not come with it."""

import ctypes
import os
from collections.abc import Callable


def after_fork(function: Callable[[], None]) -> Callable[[], None]:
    """A decorator: call `function` in each child that this process forks."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork.
        os.register_at_fork(after_in_child=function)
    return function


def never_free(inherited: object) -> None:
    """Not even at exit, where a library would wait for ever for its threads to end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
