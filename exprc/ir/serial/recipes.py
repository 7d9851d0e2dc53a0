"""Says how the words that a serial kernel exchanges with the host stand for Python's objects.

A *recipe* makes an object from words. The same record says how to take an argument, or a host call's result, apart.
"""

import enum
from typing import Any, NamedTuple

from exprc.ir.serial.kernel import SerialKernel


class Kind(enum.IntEnum):
    """A Kind says what a recipe makes, from the words at its `place` and from its `subject` and `parts`."""

    INTEGER = 0  # The subject is `int`.
    BOOLEAN = 1  # The subject is `bool`.
    FLOAT = 2  # The subject is `float`.
    COMPLEX = 3  # The subject is `complex`, and there are two words.
    SCALAR = 4  # The subject is the dtype of a NumPy scalar. A complex one has two words.
    # The subject is the dtype. The words are the slot, whether it is a view, the address, the lengths and the strides.
    ARRAY = 5
    TUPLE = 6  # The parts are its items.
    CALL = 7  # The first part is called with the others.
    CONSTANT = 8  # It is the subject. As an argument or a result, this stands for any object, which is not looked at.
    ARGUMENT = 9  # It is the kernel's argument whose number is `place`.
    EITHER = 10  # It is the part whose number is in the word.
    ERROR = 11  # It is the exception that a host call or a signal's handler has raised, or None.


ARRAY_HEADER_WORDS = 3


class Recipe(NamedTuple):
    kind: Kind
    subject: Any = None
    place: int = 0
    parts: tuple["Recipe", ...] = ()
    rank: int = 0
    slot: int = 0  # An argument that is an array is held here.
    # An array that is taken apart must meet these.
    is_written: bool = False  # It is writable.
    is_apart: bool = False  # It overlaps the memory of no other slot.
    most_elements: int = 2**62


class HostCall(NamedTuple):
    call: Recipe
    result: Recipe


class SerialProgram(NamedTuple):
    """A serial kernel with all that it takes to call it as a function."""

    kernel: SerialKernel
    arguments: tuple[Recipe, ...]
    # The function returns what the recipe of the exit makes. It takes the first one if an argument does not fit.
    exits: tuple[Recipe, ...]
    host_calls: tuple[HostCall, ...]
    # This is made several times a second. If it gives anything but False, the next `Poll` takes its exit.
    must_stop: Recipe
    slot_count: int
    word_count: int
