from .errors import InputError

MAX_SIZE = 1024


def check_size(size: int, smallest: int = 32) -> None:
    if size % 32 or not smallest <= size <= MAX_SIZE:
        raise InputError(f"--size is {size}. Give a multiple of 32 from {smallest} to {MAX_SIZE}.")
