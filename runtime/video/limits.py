"""The largest frame that is read."""

from ..errors import InputError

MAX_SIDE = 8192


def check_size(name: str, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is {width}x{height}, past the limit of {MAX_SIDE} pixels a side. Scale it down.")
