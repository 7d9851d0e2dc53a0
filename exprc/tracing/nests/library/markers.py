"""Defines the calls by which the library's functions talk to the compiler."""

from typing import Any


def leave_to_python(function: Any, argument: Any) -> Any:
    """A kernel takes an exit at a call of this."""
    return function(argument)


def on_host(function: Any, argument: Any) -> Any:
    """A kernel has the host make this call, although the library has a function that stands for it."""
    return function(argument)


def bucket_of(key: Any, count: int) -> int:
    """A kernel hashes the key, to a number below the largest power of two that is at most `count`."""
    return hash(key) % (1 << (count.bit_length() - 1))
