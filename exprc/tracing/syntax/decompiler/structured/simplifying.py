"""Rewrites a graph of instructions so that each piece of syntax is in it once, and in one form.

Afterwards there are four new instructions, besides those of `handlers`:

- BRANCH pops a test, and goes to `next` if that is true and else to `target`. Its value is "NONE" for `is None`.
- SHORT_CIRCUIT is an `and` or an `or` whose value is needed. It keeps the operand if it jumps to `target`, which it
  does if the operand's truth is the instruction's value.
- CHAIN is a comparison whose right operand is also the left one of the next.
- END returns None.
"""

from collections.abc import Hashable
from dataclasses import replace

from exprc.tracing.syntax.decompiler.bytecode import (
    ENDS_CLAUSE,
    VERSION,
    Instruction,
    Untranslatable,
    as_branch,
    sequence,
)
from exprc.tracing.syntax.decompiler.structured.handlers import SKIP, Graph, with_try_statements

_LONGEST_IDIOM = 7
_EXIT_ARGUMENTS = 3 if VERSION >= (3, 14) else 2  # Before 3.14, the first None stands in the place of `self`.
# The compiler gives the copies of these instructions different positions.
_WITHOUT_OWN_POSITION = {"BRANCH", "END"}


def simplified(graph: Graph) -> Graph:
    """Return the simplified graph, which again starts with the first instruction to run."""
    graph = with_try_statements(graph)
    graph = _bypassed({label: _without_bookkeeping(graph, x) for label, x in graph.items()})
    graph = _bypassed({label: _joined(graph, x) for label, x in graph.items()})
    return _without_copies(graph)


def _without_bookkeeping(graph: Graph, first: Instruction) -> Instruction:
    """Return a skip in place of instructions that the compiler adds of its own accord."""
    run = sequence(graph, first.label, _LONGEST_IDIOM)
    match [x.name for x in run]:
        case ["GET_ITER" | "MAKE_CELL", *_] | ["TO_BOOL", "POP_JUMP" | "UNARY_NOT", *_]:
            return replace(first, name=SKIP)
        case ["COPY", "LOAD_OBJECT", "COMPARE_OP", "POP_JUMP", *_]:  # Python 3.14 inlines `any`, `all` and `tuple`.
            return replace(first, name=SKIP, next=as_branch(run[3]).target)
        case ["LOAD_CONST", store, unbind, *_] if store.startswith("STORE") and unbind.startswith("DELETE"):
            if first.value is None and run[1].value == run[2].value:  # An `except` clause unbinds its name.
                return replace(first, name=SKIP, next=run[2].next)
        case ["BEFORE_WITH", *_] if run[1].handler:
            # Its value becomes the label that follows the statement, where a suppressed exception leads.
            test = next(x for x in sequence(graph, run[1].handler.label, 4) if x.name == "POP_JUMP")
            return replace(first, value=sequence(graph, test.target, 5 if VERSION >= (3, 14) else 4)[-1].next)
    swaps = next((index for index, x in enumerate(run) if x.name != "SWAP"), 0)
    match run[swaps:]:
        case [pop, *_] if pop.name == "POP_TOP" and pop.value == ENDS_CLAUSE:
            return replace(first, name=SKIP, next=pop.next)
        case [a, b, c, Instruction(name="CALL") as call, Instruction(name="POP_TOP") as pop, *_]:
            are_nones = all(x.name == "LOAD_CONST" and x.position == call.position for x in (a, b, c))
            if are_nones and call.arg == _EXIT_ARGUMENTS:  # This is the call of `__exit__`.
                return replace(first, name=SKIP, next=pop.next)
    return first


def _joined(graph: Graph, first: Instruction) -> Instruction:
    """Return one instruction in place of the idiom that starts here, if one does."""
    run = sequence(graph, first.label, _LONGEST_IDIOM)
    match [x.name for x in run]:
        case ["SWAP", "COPY", "COMPARE_OP", "COPY", "POP_JUMP", "POP_TOP", *_]:
            return replace(run[2], label=first.label, name="CHAIN", next=run[5].next)
        case ["SWAP", "COPY", "COMPARE_OP", "POP_JUMP", *_]:
            return replace(run[2], label=first.label, name="CHAIN", next=as_branch(run[3]).next)
        case ["COPY", "POP_JUMP", "POP_TOP", *_] if run[1].value in ("TRUE", "FALSE") and run[1].target is not None:
            jump, landing = replace(run[1], label=first.label, next=run[2].next), graph[run[1].target]
            is_inner_operand = landing.name == "POP_TOP" and _follows_a_jump(graph, landing)
            if is_inner_operand:  # Python 3.14 drops the `a` of `a and b or c` where it drops the `b`.
                return as_branch(replace(jump, target=landing.next))
            return replace(jump, name="SHORT_CIRCUIT", value=jump.value == "TRUE")
        case ["POP_JUMP", *_]:
            return as_branch(first)
        case ["SWAP", "POP_TOP", *_]:  # A `return` drops the iterator of a loop.
            return replace(first, name=SKIP, next=run[1].next)
        case ["COPY", following, *_] if first.arg > 1 or following == "LOAD_ATTR":
            return replace(first, name=SKIP)  # An augmented assignment keeps the parts of its target.
        case ["FOR_ITER", *_] if VERSION >= (3, 12):  # Two instructions pop the iterator and the place of its item.
            return replace(first, target=sequence(graph, first.target, 2)[1].next)
        case ["LOAD_CONST", "RETURN_VALUE"] if first.value is None and first.position == run[1].position:
            return replace(first, name="END", arg=0, next=None)
    return first


def _follows_a_jump(graph: Graph, instruction: Instruction) -> bool:
    return any(x.name == "POP_JUMP" and x.next == instruction.label for x in graph.values())


def _bypassed(graph: Graph) -> Graph:
    """Return the graph without its skips."""

    def destination(label: int) -> int:
        for _ in graph:
            if graph[label].name != SKIP:
                return label
            label = graph[label].next or 0
        raise Untranslatable("a loop of nothing but skips")

    return _relinked(graph, {label: destination(label) for label in graph})


def _without_copies(graph: Graph) -> Graph:
    """Merge the instructions that come from one place in the source and have the same future.

    The compiler copies the test of a `while` to the end of its body, and a short ending to each jump that leads to it.
    The classes of alike instructions are split until the members of each have their successors in the same classes.
    """

    def by_first_member(keys: dict[int, Hashable]) -> dict[int, int]:
        firsts: dict[Hashable, int] = {}
        return {label: firsts.setdefault(keys[label], label) for label in sorted(keys)}

    def appearance(x: Instruction) -> Hashable:
        position = () if x.name in _WITHOUT_OWN_POSITION else tuple(x.position.values())
        arg = 0 if x.name.endswith("_FAST") else x.arg  # A part of a combined instruction has lost its index.
        return x.name, arg, None if x.name == "FOR_ITER" else repr(x.value), position

    classes = by_first_member({label: appearance(x) for label, x in graph.items()})
    while True:
        links = {label: [classes[y] for y in (label, x.next, x.target) if y is not None] for label, x in graph.items()}
        finer = by_first_member({label: tuple(linked) for label, linked in links.items()})
        if finer == classes:
            return _relinked(graph, classes)
        classes = finer


def _relinked(graph: Graph, replacements: dict[int, int]) -> Graph:
    """Return the graph in which each label has given way to its replacement."""

    def new(label: int | None) -> int | None:
        return None if label is None else replacements[label]

    def relinked(x: Instruction) -> Instruction:
        value = new(x.value) if x.name == "BEFORE_WITH" else x.value
        return replace(x, next=new(x.next), target=new(x.target), value=value)

    return {label: relinked(graph[label]) for label in dict.fromkeys(replacements[label] for label in graph)}
