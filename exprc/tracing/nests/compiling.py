"""Compiles a nest, which is a whole function or one of its loops, for the values that it starts from."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exprc.ir.serial.builder import ZERO
from exprc.ir.serial.kernel import CallHost, NewList, SerialKernel, walk
from exprc.ir.serial.recipes import ARRAY_HEADER_WORDS, HostCall, Kind, Recipe, SerialProgram
from exprc.passes.range_checks import hoist_range_checks
from exprc.tracing.nests import reads
from exprc.tracing.nests.arrays.memory import estimated_size
from exprc.tracing.nests.boxing import Boxes, call_of, constant, tuple_of
from exprc.tracing.nests.findings import Findings
from exprc.tracing.nests.lists.copies import as_list
from exprc.tracing.nests.nest import Frame, Nest, Options, Tally
from exprc.tracing.nests.outside import MISMATCH_EXIT
from exprc.tracing.nests.reads import FUNCTION, Read, Step
from exprc.tracing.nests.resuming import FELL_THROUGH
from exprc.tracing.nests.syntax.definitions import Definition, Loop, Names, names_assigned, names_deleted, names_read
from exprc.tracing.nests.syntax.loops import LoopCompiler
from exprc.tracing.nests.values import NONE, Known, List, Unreachable, Unsupported, Value
from exprc.tracing.syntax import scopes
from exprc.tracing.values.proxies import to_real

# A kernel with formulas serves arrays of up to this many times the size that it was compiled for, or of this size.
# Beyond that, threaded kernels may be quicker.
MAX_GROWTH, ALWAYS_SERVED = 8, 1 << 16

MAX_ATTEMPTS = 12  # Each one starts from the findings of those before it.


@dataclass(frozen=True)
class Assumptions:
    """A nest was compiled, or refused, for any call on which its reads give what they gave then."""

    reads: tuple[Read, ...]
    signatures: tuple[object, ...]
    magnitudes: tuple[int, ...]
    fixed: Mapping[int, int]  # These are the integers that are compiled in, by read.
    any_strings: frozenset[int]  # These reads may give any string, whatever their signatures say.


@dataclass(frozen=True, eq=False)
class CompiledNest:
    program: SerialProgram
    arguments: tuple[int, ...]  # These are the reads whose values the program takes.
    written: tuple[int, ...]  # These are the reads that give an array which it may write to.
    drawn_from: frozenset[int]  # These give a generator that it draws from, and -1 stands for NumPy's global one.
    has_other_effects: bool  # It prints, or appends to a list from outside.
    outputs: tuple[str, ...] | None  # A loop's program gives how it has ended, and then these variables.
    may_return: bool
    tally: Tally


def compile_nest(
    definition: Definition,
    loop: Loop | None,
    starts: Mapping[str, Any],
    options: Options,
) -> tuple[Assumptions, CompiledNest | Unsupported, list[Any]]:
    """Compile the loop, or else the whole function. The values that its reads have given come last.

    `starts` has the variables, which for a function are the parameters that were given. Under `FUNCTION` it has the
    function, or one with the same globals and cells.
    """
    findings = Findings()
    for attempt in range(1, MAX_ATTEMPTS + 1):
        nest, findings.have_changed = Nest(starts, options, findings), False
        outcome = _attempt(nest, definition, loop, [name for name in starts if name != FUNCTION])
        if not findings.have_changed:
            break
        outcome = Unsupported("the types of its lists keep changing")
        if attempt < MAX_ATTEMPTS:
            nest.outside.give_up_examples()
    outside = nest.outside
    assumptions = Assumptions(
        tuple(outside.reads),
        tuple(map(reads.signature_of, outside.examples)),
        tuple(map(reads.magnitude_of, outside.examples)),
        {read: to_real(outside.examples[read]) for read in outside.fixed},
        frozenset(outside.any_strings),
    )
    return assumptions, outcome, outside.give_up_examples()


def _attempt(nest: Nest, definition: Definition, loop: Loop | None, given: Sequence[str]) -> CompiledNest | Unsupported:
    try:
        with contextlib.suppress(Unreachable):
            if loop is None:
                _write_function(nest, definition, given)
            else:
                _write_loop(nest, definition, loop)
        return _finish(nest, loop)
    except RecursionError:
        return Unsupported("it is nested too deeply, or has a list that holds itself")
    except Unsupported as refusal:
        copy = Unsupported(*refusal.args)  # It holds no traceback, and so none of the call's values.
        copy.where = refusal.where
        return copy


def _at_start(nest: Nest, name: str) -> Value:
    value = nest.outside.read(Step.START, 0, name)
    return as_list(nest, value) if name in nest.options.own_lists else value


def _write_function(nest: Nest, definition: Definition, given: Sequence[str]) -> None:
    compiler, function = LoopCompiler(nest), nest.outside.find(Step.START, 0, FUNCTION)
    frame = Frame(definition, None, function)
    nest.frames.append(frame)
    frame.variables = compiler.parameters(definition, function, {name: _at_start(nest, name) for name in given})
    compiler.block(definition.tree.body)
    compiler.finish(NONE)


def _write_loop(nest: Nest, definition: Definition, loop: Loop) -> None:
    assigned = names_assigned([loop])
    _check_stands_alone(definition, loop, assigned)
    compiler = LoopCompiler(nest)
    frame = Frame(definition, None, nest.outside.find(Step.START, 0, FUNCTION))
    nest.frames.append(frame)
    nest.outputs = tuple(sorted(assigned & definition.live_after[loop]))
    for name in sorted(names_read([loop]) & definition.live_before[loop] & definition.locals):
        frame.variables[name] = _at_start(nest, name)
    compiler.block([loop])
    compiler.finish(Known(FELL_THROUGH))


def _check_stands_alone(definition: Definition, loop: Loop, assigned: Names) -> None:
    """Refuse a loop that cannot run apart from its function. Python may resume in a part that is never compiled."""
    if not assigned <= definition.locals:
        raise Unsupported("it assigns to a variable of another scope")
    inside = set(scopes.own_nodes([loop]))
    if scopes.has_yield([loop]) or _jumps_out(loop.orelse):
        raise Unsupported("it yields, or its `else` leaves an outer loop")
    if not names_deleted([loop]).isdisjoint(definition.live_after[loop]):
        raise Unsupported("it deletes a variable that is read after it")
    for node in scopes.own_nodes(definition.tree.body):
        if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef) and node not in inside:
            own = set() if isinstance(node, ast.ClassDef) else {each.arg for each in node.args.args}
            if shared := (names_read([node]) - own).intersection(assigned, definition.code.co_cellvars):
                raise Unsupported(f"it assigns to `{min(shared)}`, which an inner function reads")


def _jumps_out(nodes: Iterable[ast.AST]) -> bool:
    """Return whether this code has a `break` or a `continue` of a loop around it."""
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or _jumps_out(node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node))
        for node in nodes
    )


def _finish(nest: Nest, loop: Loop | None) -> CompiledNest:
    outside, origins = nest.outside, set(nest.origins_written)
    _keep_appended_lists_apart(nest)
    written = tuple([read for read, array in outside.arrays.items() if not origins.isdisjoint(array.origins)])
    arguments = dict(outside.arguments)
    for read, array in outside.arrays.items():
        is_written = read in written
        arguments[read] = arguments[read]._replace(
            is_written=is_written, is_apart=is_written and not nest.options.arrays_overlap
        )
        if nest.tally.has_formulas:
            most = max(MAX_GROWTH * estimated_size(nest, array.shape), ALWAYS_SERVED)
            arguments[read] = arguments[read]._replace(most_elements=most)
    exits, handed_over = zip(*nest.exits, strict=True)
    kernel = hoist_range_checks(
        SerialKernel((*nest.code.prologue, *nest.code.statements), handed_over, len(nest.origins))
    )
    watch = call_of(_Watch(nest), *[Recipe(Kind.ARGUMENT, place=place) for place in range(len(arguments))])
    needs = [*map(_words_in, (*exits, *[recipe for call in nest.host_calls for recipe in call]))]
    needs += [len(statement.roots) for statement in walk(kernel.body) if isinstance(statement, NewList)]
    program = SerialProgram(
        kernel,
        tuple(arguments.values()),
        exits,
        tuple(nest.host_calls),
        watch,
        max(nest.slot_count, 1),
        max(outside.word_count, *needs),
    )
    may_return = loop is None or any(isinstance(node, ast.Return) for node in scopes.own_nodes([loop]))
    return CompiledNest(
        program,
        tuple(arguments),
        written,
        frozenset(nest.drawn_from),
        nest.has_other_effects,
        nest.outputs,
        may_return,
        nest.tally,
    )


def _keep_appended_lists_apart(nest: Nest) -> None:
    """Make sure that no list which the host appends to is one that the kernel has read before it started."""
    outside = nest.outside
    seen = {
        x.parent
        for x in outside.reads
        if x.step in (Step.ITEM, Step.LENGTH) and type(outside.examples[x.parent]) is list
    }
    if not (seen and outside.appended):
        return
    is_nested = any(isinstance(each.type.shared.item, List) for each in outside.lists.values())
    if is_nested or any(outside.examples[a] is outside.examples[b] for a in seen for b in outside.appended):
        raise Unsupported("it appends to a list that it has not made, and reads such a list too")
    boxes = Boxes(nest)
    given = [tuple_of(*map(boxes.argument, sorted(group))) for group in (seen, outside.appended)]
    nest.host_calls.append(HostCall(call_of(_are_apart, *given), constant(True)))
    nest.code.prologue.append(CallHost(len(nest.host_calls) - 1, (), ZERO, MISMATCH_EXIT))


def _are_apart(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return set(map(id, first)).isdisjoint(map(id, second))


def _words_in(recipe: Recipe) -> int:
    """Return a number of words that is enough for the recipe."""
    return max([recipe.place + ARRAY_HEADER_WORDS + 2 * recipe.rank, *map(_words_in, recipe.parts)])


class _Watch:
    """Tells whether something that the nest has read from outside has changed since, as a flag to stop it may."""

    def __init__(self, nest: Nest) -> None:
        outside = nest.outside
        self._arguments = tuple(outside.arguments)
        examples = dict(enumerate(map(to_real, outside.examples)))
        self._constants = {read: x for read, x in examples.items() if reads.is_known(x) or read in outside.fixed}
        known = {*self._arguments, *self._constants}
        self._watched = [
            (number, read)
            for read, number in outside.reads.items()
            if read.step in reads.CHANGEABLE and {number, read.parent} <= known and not callable(examples[number])
        ]

    def __call__(self, *arguments: Any) -> bool:
        found = self._constants | dict(zip(self._arguments, arguments, strict=True))
        return not all(_is_same(reads.follow(read, found, {}), found[number]) for number, read in self._watched)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and type(old) in (int, float, str) and new == old)
