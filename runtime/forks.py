"""Handling a fork. The child inherits a library's objects, but not the threads and GPU state that they depend on."""

import ctypes
import os
from collections.abc import Callable


def after_fork(function: Callable[[], None]) -> Callable[[], None]:
    """A decorator that has `function` called in each child that this process forks."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork.
        os.register_at_fork(after_in_child=function)
    return function


def never_free(inherited: object) -> None:
    """Leak an object on purpose. Its destructor would wait for ever, even at exit, for threads that the child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
