"""This module encodes the parts of a plan as the words that the native launcher reads, and lays out a call's arena.

`codegen_cpu/runtime/structs.py` defines the records.
"""

import struct
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from exprc.codegen_cpu.runtime import structs
from exprc.codegen_cpu.runtime.structs import ARENA_WORD, FIRST_ARGUMENT_WORD, ArgumentKind
from exprc.codegen_cpu.schedule import Name, Schedule
from exprc.engines.host_arrays import start_of
from exprc.ir.graph.dtypes import DType
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Call, Layout, Plan
from exprc.support.sizes import round_up, size_class
from exprc.support.symbolic import computed


class PlanTables:
    """PlanTables collects the words that follow a plan's header."""

    def __init__(self) -> None:
        self.words: list[int] = []

    def add(self, words: Iterable[int]) -> int:
        """Append words, and return their place, which is counted from the start of the header."""
        start = structs.PLAN.words + len(self.words)
        self.words += words
        return start

    def table(self, name: str, rows: list[list[int]]) -> dict[str, int]:
        """Append a table of records, and return the two fields of the header that give its length and its place."""
        return {f"{name}_count": len(rows), f"{name}s": self.add([word for row in rows for word in row])}


class FrameWords(NamedTuple):
    """These are the words of the frame that hold a plan's arguments and then its constants, and its results."""

    arguments: Sequence[int]
    results: Sequence[int]

    @classmethod
    def of_whole(cls, plan: Plan) -> "FrameWords":
        """Return the words of a plan that has the frame to itself."""
        first_result = FIRST_ARGUMENT_WORD + len(plan.call.arguments) + len(plan.constants)
        return cls(range(FIRST_ARGUMENT_WORD, first_result), range(first_result, first_result + len(plan.results)))


class ArenaLayout:
    """An ArenaLayout places things in the one block of memory that a call works in.

    The frame's words come first, with a program's own arrays. Then come a plan's temporaries, then the memory that its
    tasks share, and last each thread's scratch.
    """

    def __init__(self, plan: Plan, words: FrameWords, frame_bytes: int) -> None:
        self.plan = plan
        self.words = words
        self.temporaries_start = round_up(frame_bytes, 64)
        self.shared_start = self.temporaries_start + plan.arena_bytes

    def launch_arguments(self, launch: Launch, scheduled: Schedule) -> dict[Name, int]:
        """Add the launch's buffers, scalars, offsets and sizes to its schedule's arguments, and return those.

        A kernel finds a buffer by taking the address in the frame's "word", and adding "start" bytes to it.
        """
        named = scheduled.arguments.named
        named["word", "shared"], named["start", "shared"] = ARENA_WORD, self.shared_start
        for number, (space, place) in enumerate(launch.buffers):
            if space == "argument":
                word, start = self.words.arguments[place], 0
            elif space == "result":
                word, start = self.words.results[place], 0
            elif space == "temporary":
                word, start = ARENA_WORD, self.temporaries_start + self.plan.temporaries[place]
            else:  # The array has no elements, so any valid address serves.
                word, start = ARENA_WORD, 0
            named["word", number], named["start", number] = word, start
        for number, argument in enumerate(launch.scalars):
            named["scalar", number] = self.words.arguments[argument]
        for name, numbers in (("offset", launch.offsets), ("size", launch.sizes)):
            for number, value in enumerate(numbers):
                named[name, number] = value
        return named


def argument_record(tables: PlanTables, argument: Layout | DType, written: bool) -> list[int]:
    """Return the `ARGUMENT` record for an array of this layout, or for a scalar of this dtype."""
    if isinstance(argument, DType):
        kind = ArgumentKind.FLOAT if argument.kind == "f" else ArgumentKind.INTEGER
        return structs.ARGUMENT.pack(kind=kind, descriptor=0, rank=0, dimensions=0, written=0)
    dtype, shape, strides = argument
    dimensions = tables.add([*shape, *(stride * dtype.size for stride in strides)])
    return structs.ARGUMENT.pack(
        kind=ArgumentKind.ARRAY, descriptor=id(dtype.numpy), rank=len(shape), dimensions=dimensions, written=written
    )


def result_record(tables: PlanTables, layout: Layout) -> list[int]:
    """Return the `RESULT` record from which the launcher allocates an array of this layout."""
    size = layout.nbytes
    number, capacity = size_class(size)
    return structs.RESULT.pack(
        descriptor=id(layout.dtype.numpy),
        rank=len(layout.shape),
        dimensions=tables.add(layout.shape),
        size_class=number,
        capacity=capacity,
        bytes=size,
    )


def overlap_fields(
    tables: PlanTables, call: Call, arguments: Sequence[Any] | None, written: set[int]
) -> dict[str, int]:
    """Append the tables that say how the written arrays lie to all others, and return the header's fields for them.

    The plan is right only for the way that its arguments overlap. So arrays that lie apart from a written one must
    stay apart in later calls, and the others must keep their distance from it. Without arguments, all lie apart.
    An array that meets another has an `OVERLAP` record for each pair that it is in. Any other needs only a `SPAN`.
    """
    spans = {n: byte_span(x) for n, x in enumerate(call.arguments) if written and isinstance(x, Layout) and x.size}
    starts = {number: start_of(arguments[number]) for number in spans} if arguments else {}
    pairs = [(first, second) for first in written.intersection(starts) for second in starts if second != first]

    def meeting_distances(first: int, second: int) -> tuple[int, int]:
        return spans[first][0] - spans[second][1], spans[first][1] - spans[second][0]

    def meet(first: int, second: int) -> bool:
        least, greatest = meeting_distances(first, second)
        return least <= starts[second] - starts[first] <= greatest

    meeting, records = {number for pair in pairs if meet(*pair) for number in pair}, []
    for first, second in (pair for pair in pairs if not meeting.isdisjoint(pair)):
        within = meet(first, second)
        least, greatest = (starts[second] - starts[first],) * 2 if within else meeting_distances(first, second)
        records.append(structs.OVERLAP.pack(first=first, second=second, least=least, greatest=greatest, within=within))
    apart = sorted(spans.keys() - meeting, key=lambda number: number not in written)
    span_records = [structs.SPAN.pack(argument=number, low=spans[number][0], high=spans[number][1]) for number in apart]
    fields = tables.table("overlap", records) | tables.table("span", span_records)
    return fields | {"written_spans": len(written.intersection(apart))}


def byte_span(layout: Layout) -> tuple[int, int]:
    """Return the offsets of an array's lowest and highest bytes from the start of its first element."""
    reaches = [
        stride * (length - 1) * layout.dtype.size for length, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + layout.dtype.size - 1


def constant_record(number: float) -> list[int]:
    """Return the one word of a constant, which is the bits of a float64 or the lowest 64 bits of an integer."""
    return [computed(_word_of, number)]


def _word_of(number: float) -> int:
    packed = struct.pack("d", number) if isinstance(number, float) else struct.pack("Q", number % 2**64)
    return int.from_bytes(packed, sys.byteorder, signed=True)
