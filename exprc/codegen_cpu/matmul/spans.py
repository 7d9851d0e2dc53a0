"""This module walks a task's share of a product's rows, columns and depth, each of which may be several loops."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import I64, Value, smaller
from exprc.codegen_cpu.loops import Lines
from exprc.codegen_cpu.scope import Scope


class Span(NamedTuple):
    """A Span is a stretch of a loop, or of the flat index of a nest."""

    start: Value
    length: Value

    @property
    def stop(self) -> Value:
        return self.start + self.length


@contextmanager
def runs(lines: Lines, scope: Scope, span: Span) -> Iterator[tuple[Scope, Span, Value]]:
    """Emit a loop over the stretches of a span in which only the innermost loop moves.

    For each, yield the scope at which that loop starts, the stretch of the loop, and how much of the span came before.
    """
    done = Variable(span.start.like(0))
    with lines.writer.function.repeat(done) as proceed_if:
        proceed_if(done.value < span.length)
        offsets, place = lines.locate(scope.offsets, span.start + done.value)
        count = smaller(span.length - done.value, lines.length - place)
        yield scope.at(lines.moved(offsets, lines.addresses, -place)), Span(place, count), done.value
        done.value += count


@contextmanager
def column_runs(
    name: str, scope: Scope, addresses: list[int], tiles: Span, width: int
) -> Iterator[tuple[Scope, Span, Value]]:
    """Do what `runs` does for a span of the columns that is counted in tiles of this width, but yield columns.

    The nest `name`_tiles walks the tiles, and `name` is its innermost loop in columns. No tile crosses that loop's end.
    """
    writer = scope.writer
    with runs(Lines(writer, f"{name}_tiles", addresses), scope, tiles) as (run, inside, done):
        first = inside.start * width
        yield run, Span(first, smaller(inside.length * width, writer.argument(name, "length") - first)), done * width


class RowTable:
    """A RowTable holds, in scratch, the offsets of some addresses at each row of a task. So no tile has to divide."""

    def __init__(self, matrix: Scope, addresses: list[int], top: Value, bottom: Value) -> None:
        writer, self.function = matrix.writer, matrix.writer.function
        self.start, self.addresses, self.top = writer.scratch.offset(writer.argument("scratch", "rows")), addresses, top
        row = Variable(top)
        with Lines(writer, "rows", addresses).each(matrix.offsets, top, bottom, [row]) as offsets:
            for address in addresses:
                self.function.store(offsets[address], self._entry(row.value, address))
            row.value += 1

    def _entry(self, row: Value, address: int) -> Value:
        return self.start.offset((row - self.top) * len(self.addresses) + self.addresses.index(address), I64)

    def offset(self, row: Value, address: int) -> Value:
        return self.function.load(I64, self._entry(row, address))
