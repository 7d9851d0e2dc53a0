"""This module lays out the records that Python, a serial kernel and the serial runtime share."""

from exprc.codegen_cpu.runtime.structs import Record
from exprc.ir.serial.recipes import LIST_FIELDS

SERIAL_ENTRY = "serial_kernel"

# A loaded program is this header, followed by its recipes. A table's place is counted in words from the header's start.
# `host_calls` has two recipes for each call. `counters` is a NumPy array, and the latest run leaves its `work` here.
# A program `is_losing` once copying lists or strings has taken longer than Python would. It then takes no more calls.
PROGRAM = Record(
    "code argument_count arguments exits host_calls must_stop slot_count word_count counters work is_losing"
)
# This is a `Recipe`. `subject` is an object's address, `size` the bytes of a dtype, and `parts` the place of a table.
RECIPE = Record("kind subject place part_count parts rank slot size is_complex is_written is_apart most_elements")
# This is the state of one run.
STATE = Record(
    "reserve call_host poll new_list grow_list lock "  # The kernel calls these.
    "slots words program objects work "
    "error "  # This is an exception that waits.
    "thread was_needed last_check last_release "  # `thread` is Python's state while the run lacks the GIL, and else 0.
    "lists list_bytes kept_list_bytes copied_items has_ended "
    "epoch "  # This counts the host's calls. A list is one object within each.
    "views "  # While an exit is taken, this may be a dict of the views that have been made, by their numbers.
    "generator unlock bit_generator"  # The first is 1 more than the number of the generator that is locked, or 0.
)
# `block` is a list's allocation, and `data` its first item. `object` is what it has last been for Python, in the call
# of this `epoch`. If it has a `recipe`, it is a copy, which that recipe has made of this object.
LIST = Record(" ".join(LIST_FIELDS) + " block item_bytes holding next is_marked object epoch recipe")
# A slot holds a block of the memory pool, or an object, or both. A block that Python has seen belongs to the capsule
# `base`, and its `capacity` is then -1, so that it is never used again. Its memory lies in `range(low, high)`.
SLOT = Record("block capacity object base low high")
# Python fills these in when it loads the runtime: objects, functions of NumPy's C interface, and of the memory pool.
SERIAL_IMPORTS = Record(
    "array_type list_type tuple_type none false new_array set_base new_scalar acquire release release_capsule"
)

# A kernel polls after this much work, which takes about a tenth of a millisecond.
POLL_WORK = 1 << 19
