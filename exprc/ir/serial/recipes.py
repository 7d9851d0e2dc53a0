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
    CONSTANT = 8  # It is the subject.
    ARGUMENT = 9  # It is the kernel's argument whose number is `place`. Any object fits this, and is not looked at.
    EITHER = 10  # It is the part whose number is in the word.
    ERROR = 11  # It is the exception that a host call or a signal's handler has raised, or None.
    # The subject is `list`, or is called with the list, as `deque` is. The word is the list's address. The one part
    # makes an item from its record, `rank` is the number of words in that, and `slot` is the `Holding`.
    LIST = 12
    OBJECT = 13  # The word is the address of an object, to which the kernel holds a reference.
    TEXT = 14  # The subject is `str`. Only an argument is one, and the word is the address of a list of code points.


class Holding(enum.IntEnum):
    """This says what the runtime must know about the items of a list."""

    DATA = 0
    LISTS = 1
    OBJECTS = 2


ARRAY_HEADER_WORDS = 3
LIST_FIELDS = ("length", "capacity", "data")  # A list starts with these words, which the kernel reads and writes.


class Recipe(NamedTuple):
    kind: Kind
    subject: Any = None
    place: int = 0
    parts: tuple["Recipe", ...] = ()
    rank: int = 0
    slot: int = 0  # An argument that is an array is held here.
    # An array that is taken apart must meet these.
    is_written: bool = False  # It is writable. For a list, this says that the kernel may change its copy.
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
