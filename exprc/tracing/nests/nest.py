"""Holds the state of one nest while it is compiled: its code, its frames and its memory. It also makes the exits."""

from __future__ import annotations

import ast
import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from exprc.ir.graph.dtypes import INT64
from exprc.ir.serial.builder import FALSE, ONE, TRUE, SerialBuilder, literal
from exprc.ir.serial.kernel import POINTER, Check, Checked, Exit, Literal, Operand, Origins, Set, Statement, Variable
from exprc.ir.serial.recipes import HostCall, Kind, Recipe
from exprc.tracing.nests import resuming
from exprc.tracing.nests.boxing import Boxes, call_of, constant, tuple_of
from exprc.tracing.nests.findings import Findings
from exprc.tracing.nests.outside import OutsideValues
from exprc.tracing.nests.reads import Step
from exprc.tracing.nests.syntax.definitions import Definition, Names
from exprc.tracing.nests.values import (
    UNBOUND,
    Adapter,
    Array,
    Either,
    Known,
    List,
    LocalFunction,
    Outside,
    Table,
    Tuple,
    Unreachable,
    Unsupported,
    Value,
    arrays_in,
)
from exprc.tracing.nests.variables import Variables

MISMATCH: Any = object()  # A kernel gives this for arguments that it was not compiled for, and has then done nothing.
HOST_EFFECT = -1  # A draw from a random generator, or any other effect of the host's, is a write to this origin.

# A frame's variables are by name. Under a node of the present statement is its value, if Python must not work that
# out again, as after a call with an effect.
Scope = dict[Hashable, Value]

# An integer is the number of the read that gives a function, and a Known is one of those in `library/`.
Function = int | LocalFunction | Known


class Site(NamedTuple):
    """A Site names a call or an allocation, in the same way on each pass over the code."""

    frame: Site | None  # This is the call that it is inside.
    statement: ast.stmt
    is_at_head: bool
    number: int


@dataclass(eq=False)
class Meeting:
    """A Meeting is a point that several paths jump to, such as the end of a loop. Each path stores these variables."""

    label: int
    names: tuple[Hashable, ...]
    arrivals: list[Scope] = field(default_factory=list)


@dataclass(eq=False)
class OpenLoop:
    """A loop whose body is being written. A `for` loop has its iterable, and the number of items that it has taken."""

    next_trip: Meeting
    end: Meeting
    on_leaving: Callable[[], None]  # This emits what must come before a jump out of the loop.
    iterable: Value | None = None
    taken: Operand | None = None
    at_head: Statement | None = None  # This comes first in each trip.


@dataclass(eq=False)
class Frame:
    """A Frame is one call of a function. Every call inside a nest is inlined."""

    definition: Definition
    key: Site | None
    function: Function
    variables: Scope = field(default_factory=dict)
    end: Meeting | None = None  # Its `return` statements meet here.
    loops: list[OpenLoop] = field(default_factory=list)
    # These say where the frame is: the lists of statements that lead there, each with a position in it.
    path: list[tuple[list[ast.stmt], int]] = field(default_factory=list)
    is_at_head: bool = False  # It is between two trips of the loop that the path leads to.
    calling: ast.Call | None = None
    # These are about the present statement.
    saved: Scope = field(default_factory=dict)  # These were the variables when it began.
    serial: int = 0  # This is new each time that one begins.
    first_read: int = 0  # This is its first position in `Nest.origins_read`.
    sites: int = 0
    temporaries: list[Value] = field(default_factory=list)  # These may be lists that no variable holds.

    @property
    def statement(self) -> ast.stmt:
        statements, position = self.path[-1]
        return statements[position]


@dataclass
class Tally:
    """A Tally has the estimates by which the tracer decides whether the kernel is the quickest way to run the nest."""

    operations: float = 0  # These are the operations on whole arrays inside loops, over all trips.
    element_accesses: float = 0  # These are counted likewise.
    trips: float = 0
    largest_formula: int = 0  # It is counted in elements. Filling or copying an array outside a loop does not count.
    largest_in_loop: int = 0
    formula_elements: float = 0  # These are the elements of all formulas, over all trips.
    has_formulas: bool = False
    has_open_ended_loop: bool = False
    has_varying_count: bool = False  # The trips of some `for` loop are not compiled in.
    reduces_in_loop: bool = False  # A loop makes one number of an array, or calls the host, which may.
    branches_in_loop: bool = False
    has_varying_slice: bool = False
    host_steps: tuple[tuple[Any, Any, int], ...] = ()  # Each has the function, and the code and line of its call.


class Options(NamedTuple):
    fixes_integers: bool  # An integer that is a global variable is compiled in.
    may_be_handled: bool  # The nest is inside a `try` or a `with`.
    arrays_overlap: bool  # Any array from outside may share memory with any other.
    is_general: bool  # The kernel takes any lengths and strides, so that a registry can hold it for them all.
    own_lists: Names  # These variables hold lists that no other code can reach, so the kernel may change its copies.


class Checkpoint(NamedTuple):
    exits: int
    host_calls: int
    tally: Tally


class Nest:
    """The state of one nest while it is compiled."""

    def __init__(self, starts: Mapping[str, Any], options: Options, findings: Findings) -> None:
        self.options, self.findings = options, findings
        self.code = SerialBuilder()
        self.variables = Variables(self.code)
        self.outside = OutsideValues(self.code, starts, self._memory_for_argument, options, frozenset(findings.texts))
        self.frames: list[Frame] = []
        self.exits: list[tuple[Recipe, tuple[Operand, ...]]] = [(constant(MISMATCH), ())]
        self.host_calls: list[HostCall] = []
        self.outputs: tuple[str, ...] | None = None  # These are the variables that a loop hands back to its function.
        self.origins = findings.origins
        self.slot_count = 0
        self.origins_read: list[int] = []  # These two list all accesses so far, in order.
        self.origins_written: list[int] = []
        self.drawn_from: set[int] = set()
        self.has_other_effects = False
        self.tally = Tally()
        self.trips: float = 1  # This is an estimate of how often the present statement runs.
        self.loop_depth = 0
        self.is_elementwise = False  # It is inside a loop over an array's elements.
        self.only_exit: int | None = None  # Where Python could not resume, every exit is this one of an earlier point.
        # This inlines a function of `library/` where no call stands, so that Python could not resume inside it. The
        # function must take all its exits before its first effect. The compiler of calls provides this.
        self.act_by: Callable[..., Value]
        self._slots: dict[int, list[int]] = {}  # These are by origin.
        self._exits_by_state: dict[Hashable, int] = {}
        self._latest_view: Variable | None = None

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    # Where the code is

    def begin_statement(self, live: Names, is_at_head: bool = False) -> None:
        """Make this the point from which Python resumes, and forget the variables that are not live."""
        frame = self.frame
        frame.variables = {name: value for name, value in frame.variables.items() if name in live}
        frame.saved, frame.is_at_head, frame.sites = dict(frame.variables), is_at_head, 0
        frame.first_read = len(self.origins_read)
        frame.serial, frame.temporaries = self.code.number(), []

    def site(self) -> Site:
        frame = self.frame
        frame.sites += 1
        return Site(frame.key, frame.statement, frame.is_at_head, frame.sites)

    @contextlib.contextmanager
    def setting(self, **changes: Any) -> Iterator[None]:
        """Give some of the nest's attributes other values during the `with` block."""
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextlib.contextmanager
    def without_effects(self) -> Iterator[None]:
        """Count no write of the `with` block as an effect, since it is to something that the statement has made."""
        first = len(self.origins_written)
        yield
        del self.origins_written[first:]

    def compute_by(self, function: Any, /, *arguments: Value, **keywords: Value) -> Value:
        """Do what `act_by` does, for a function that has no effect."""
        with self.without_effects():
            return self.act_by(function, *arguments, **keywords)

    def note_draw(self, generator: Value) -> None:
        self.origins_written.append(HOST_EFFECT)
        self.drawn_from.add(generator.read if isinstance(generator, Outside) else -1)

    def note_other_effect(self) -> None:
        self.origins_written.append(HOST_EFFECT)
        self.has_other_effects = True

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(len(self.exits), len(self.host_calls), copy.copy(self.tally))

    def go_back(self, checkpoint: Checkpoint) -> None:
        """Drop what belongs to code that has been written since the checkpoint, and is to be written again."""
        del self.exits[checkpoint.exits :], self.host_calls[checkpoint.host_calls :]
        self.tally = copy.copy(checkpoint.tally)
        self._exits_by_state.clear()

    # Memory

    def _memory_for_argument(self, read: Hashable) -> tuple[int, int]:
        self.slot_count += 1
        return self.origins.setdefault(
            Step if self.options.arrays_overlap else read, len(self.origins)
        ), self.slot_count - 1

    def new_memory(self) -> tuple[Origins, Operand]:
        """Return the origin of a new array, and a slot that no live array is in.

        Each site that allocates has slots of its own, and takes the first that is free. So a loop needs no more memory
        on its later trips than on its first few, and nothing counts references.
        """
        origin, code = self.origins.setdefault(self.site(), len(self.origins)), self.code
        arrays = [array for value in self._live_values() for array in arrays_in(value)]
        taken = list(dict.fromkeys(array.slot for array in arrays if origin in array.origins))
        slots = self._slots.setdefault(origin, [])
        while len(slots) <= len(taken):
            slots.append(self.slot_count)
            self.slot_count += 1
        choice: Operand = literal(slots[len(taken)])
        for slot in reversed(slots[: len(taken)]):
            choice = code("where", code.all(*[code("not_equal", each, slot) for each in taken]), slot, choice)
        return (origin,), choice

    def is_made_here(self, origin: int) -> bool:
        """Return whether only the present statement, or a function that it calls, makes the arrays of this origin."""
        site = next((key for key, number in self.origins.items() if number == origin), None)
        while isinstance(site, Site):
            if (site.frame, site.statement) == (self.frame.key, self.frame.statement):
                return True
            site = site.frame
        return False

    def _live_values(self) -> Iterator[Value]:
        for frame in self.frames:
            yield from (*frame.variables.values(), *frame.saved.values(), *frame.temporaries)
            yield from [loop.iterable for loop in frame.loops if loop.iterable]

    def numbered(self, value: Value) -> Value:
        """Return the value, and if it is a new view then with a number that no other has had in this run."""
        code = self.code
        if isinstance(value, Either):
            return Either(value.tag, tuple(map(self.numbered, value.members)))
        if not isinstance(value, Array) or (is_new := code("equal", value.is_view, 1)) == FALSE:
            return value
        if self._latest_view is None:
            with code.at_start():
                self._latest_view = code.variable(ONE)
        code.emit(Set(self._latest_view, number := code("add", code.get(self._latest_view), 1)))
        return replace(value, is_view=code("where", is_new, number, value.is_view))

    def live_lists(self) -> tuple[Operand, ...]:
        """Return the address of each list that the code may still reach, or null where a value is no list after all."""
        code = self.code

        def addresses(value: Value, holds: Operand) -> Iterator[Operand]:
            match value:
                case List(_, pointer):
                    yield code("where", holds, pointer, literal(0, POINTER))
                case Table(entries):
                    yield from addresses(entries, holds)
                case Tuple(inner) | Adapter(_, inner):
                    for each in inner:
                        yield from addresses(each, holds)
                case Either(tag, members):
                    for member in members:
                        if isinstance(member, List | Table | Tuple):
                            yield from addresses(
                                member, code.all(holds, code("equal", tag, self.variables.tag_of(member)))
                            )

        return tuple(dict.fromkeys(address for value in self._live_values() for address in addresses(value, TRUE)))

    # Exits

    def check(self, condition: Operand) -> None:
        """Have Python resume unless the condition holds."""
        if condition == FALSE:  # What follows would not be compiled, and so nobody would know what it writes.
            raise Unsupported("it has an operation that only Python can do for these constants")
        if condition != TRUE:
            self.code.once(("check", condition), INT64, lambda _: Check(condition, self.exit()))

    def checked(self, op: str, a: Operand, b: Operand) -> Operand:
        """Add, subtract or multiply two int64, and have Python resume if that overflows."""
        code = self.code
        is_trivial = literal(op == "multiply") in ((b,) if op == "subtract" else (a, b))
        if is_trivial or all(isinstance(x, Literal) and abs(x.value) < 2**31 for x in (a, b)):
            return code(op, a, b)
        target = code.once(("checked", op, a, b), INT64, lambda target: Checked(target, op, (a, b), self.exit()))
        code.estimate_from(target, op, (a, b))
        return target

    def give_up(self) -> NoReturn:
        """Have Python resume, where it is all but sure to raise."""
        self.code.emit(Exit(self.exit()))
        raise Unreachable

    def finish(self, result: Callable[[Boxes], Recipe]) -> NoReturn:
        """End the nest with this result."""
        self.code.emit(Exit(self._add_exit(result)))
        raise Unreachable

    def exit(self) -> int:
        """Return the exit at which Python resumes from the start of the present statement."""
        if self.only_exit is not None:
            return self.only_exit
        state = self.frame.serial, *[item for item in self.frame.variables.items() if isinstance(item[0], ast.expr)]
        if state not in self._exits_by_state:
            self._exits_by_state[state] = self._add_exit(self._resumption)
        return self._exits_by_state[state]

    def _add_exit(self, write: Callable[[Boxes], Recipe]) -> int:
        boxes = Boxes(self)
        recipe = write(boxes)
        self.exits.append((recipe, tuple(boxes.operands)))
        return len(self.exits) - 1

    def _resumption(self, boxes: Boxes) -> Recipe:
        points, states = zip(*[self._resume_point(frame, boxes) for frame in self.frames], strict=True)
        return call_of(
            resuming.Resumption(points, self.outputs, self.options.may_be_handled), Recipe(Kind.ERROR), *states
        )

    def _resume_point(self, frame: Frame, boxes: Boxes) -> tuple[resuming.Point, Recipe]:
        """Return where the frame is, and the recipe of its `resuming.State`."""

        def variable(value: Value) -> Recipe:
            if isinstance(value, LocalFunction):
                return constant(resuming.Closure(value.node, self.frames.index(value.parent)))
            return boxes.recipe(value)

        def iterable(value: Value) -> Recipe:
            if isinstance(value, Adapter):
                return call_of(resuming.Adapted, constant(value.function), tuple_of(*map(iterable, value.arguments)))
            return boxes.recipe(value)

        names = tuple([name for name, value in frame.saved.items() if isinstance(name, str) and value != UNBOUND])
        calls = tuple([node for node in frame.variables if isinstance(node, ast.expr)])
        loops = [
            tuple_of(iterable(loop.iterable), boxes.integer(loop.taken)) if loop.iterable and loop.taken else tuple_of()
            for loop in frame.loops
        ]
        parent, surroundings = None, []
        if isinstance(frame.function, LocalFunction):
            parent = self.frames.index(frame.function.parent)
        elif isinstance(frame.function, Known):
            surroundings = [constant(frame.function.value.__globals__)]
        else:
            free = [name for name in frame.definition.code.co_freevars if name in frame.definition.names]
            cells = [self.outside.find(Step.CELL, frame.function, name) for name in free]
            surroundings = [*map(boxes.argument, (self.outside.find(Step.NAMESPACE, frame.function), *cells))]
        point = resuming.Point(
            frame.definition, tuple(frame.path), frame.is_at_head, names, calls, frame.calling, parent
        )
        return point, tuple_of(
            tuple_of(*surroundings),
            tuple_of(*[variable(frame.saved[name]) for name in names]),
            tuple_of(*[boxes.recipe(frame.variables[node]) for node in calls]),
            tuple_of(*loops),
        )
