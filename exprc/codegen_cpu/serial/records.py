"""This module lays out the records that Python, a serial kernel and the serial runtime share."""

from exprc.codegen_cpu.runtime.structs import Record

SERIAL_ENTRY = "serial_kernel"

# A loaded program is this header, followed by its recipes. A table's place is counted in words from the header's start.
# `host_calls` has two recipes for each call. `counters` is a NumPy array, and the latest run leaves its `work` here.
PROGRAM = Record("code argument_count arguments exits host_calls must_stop slot_count word_count counters work")
# This is a `Recipe`. `subject` is an object's address, `size` the bytes of a dtype, and `parts` the place of a table.
RECIPE = Record("kind subject place part_count parts rank slot size is_complex is_written is_apart most_elements")
# This is the state of one run. The kernel calls its first three fields. `thread` is Python's state while the run is
# without the GIL, and else 0. `error` is an exception that waits, and the last three fields are read from the clock.
STATE = Record(
    "reserve call_host poll slots words program objects thread error work last_check last_release was_needed"
)
# A slot holds a block of the memory pool, or an object, or both. A block that Python has seen belongs to the capsule
# `base`, and its `capacity` is then -1, so that it is never used again. Its memory lies in `range(low, high)`.
SLOT = Record("block capacity object base low high")
# Python fills these in when it loads the runtime: objects, functions of NumPy's C interface, and of the memory pool.
SERIAL_IMPORTS = Record("array_type none false new_array set_base new_scalar acquire release release_capsule")

# A kernel polls after this much work, which takes about a tenth of a millisecond.
POLL_WORK = 1 << 19
