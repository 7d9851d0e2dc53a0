"""Puts each `try` statement into a graph of instructions, where only the exception table shows it.

A new instruction stands before the statement's body. It is TRY_EXCEPT or TRY_FINALLY, its `target` is the first
clause, and its value is the last line of the clauses. The copies of a `finally` clause on the ways out of the body are
passed over.
"""

from dataclasses import replace

from exprc.tracing.syntax.decompiler.bytecode import Instruction, Untranslatable, sequence

Graph = dict[int, Instruction]

SKIP = "SKIP"
"""This names an instruction that does nothing but lead to its `next`."""


def with_try_statements(graph: Graph) -> Graph:
    """Return the graph with an instruction for each `try`. It again starts with the first instruction to run."""
    handlers = [x for x in graph.values() if x.name == "PUSH_EXC_INFO" and _after(graph, x).name != "WITH_EXCEPT_START"]
    clauses = [_after(graph, handler) for handler in handlers]
    for clause in clauses:
        if not _is_except_clause(graph, clause):
            copies = [x for x in graph.values() if _is_copy(x, clause) and x not in clauses]
            graph = graph | {x.label: replace(x, name=SKIP, next=_end_of_copy(graph, x, clause)) for x in copies}
    for handler in sorted(handlers, key=lambda x: -len(_handlers_around(graph, x))):  # Inner statements come first.
        graph = _with_try(graph, handler)
    return graph


def _after(graph: Graph, instruction: Instruction) -> Instruction:
    return sequence(graph, instruction.label, 2)[1]


def _handlers_around(graph: Graph, instruction: Instruction) -> list[int]:
    """Return the labels of the handlers that an exception passes through, from the innermost on."""
    labels = []
    while instruction.handler is not None:
        labels.append(instruction.handler.label)
        instruction = graph[instruction.handler.label]
    return labels


def _is_except_clause(graph: Graph, clause: Instruction) -> bool:
    """Return whether the clause starts by dropping or matching the exception, which a `finally` clause never does."""
    names = (x.name for x in sequence(graph, clause.label, len(graph)))
    return clause.name == "POP_TOP" or "CHECK_EXC_MATCH" in names


def _is_copy(one: Instruction, other: Instruction) -> bool:
    return (one.name, one.value, one.position) == (other.name, other.value, other.position)


def _end_of_copy(graph: Graph, copy: Instruction, clause: Instruction) -> int:
    """Return the label at which the copy of a `finally` clause goes on, where the clause itself raises again."""
    pending, seen = [(clause, copy)], set()
    while pending:
        original, copied = pending.pop()
        if original.name == "RERAISE":
            return copied.label
        if original.label not in seen:
            seen.add(original.label)
            links = ((original.next, copied.next), (original.target, copied.target))
            pending += [(graph[left], graph[right]) for left, right in links if left is not None and right is not None]
    raise Untranslatable("a finally clause that never ends")


def _with_try(graph: Graph, handler: Instruction) -> Graph:
    """Return the graph in which the ways into the handler's body lead through a new instruction."""
    body = {label for label, x in graph.items() if handler.label in _handlers_around(graph, x)}
    if not body:  # The body cannot raise.
        return graph
    first, clause = min(body), _after(graph, handler)
    label = next(label for label in range(first, first - len(graph) - 1, -1) if label not in graph)
    name = "TRY_EXCEPT" if _is_except_clause(graph, clause) else "TRY_FINALLY"
    cleanup = _handlers_around(graph, handler)[0]
    inside_clauses = [x for x in graph.values() if cleanup in _handlers_around(graph, x)]
    last_line = max(x.position["lineno"] for x in inside_clauses)
    opening = Instruction(label, name, 0, last_line, graph[first].position, handler.handler, clause.label, first)

    def entering(link: int | None) -> int | None:
        return label if link == first else link

    outside = [x for x in graph.values() if x.label not in body]
    relinked = {x.label: replace(x, next=entering(x.next), target=entering(x.target)) for x in outside}
    start = {label: opening} if first == next(iter(graph)) else {}
    return start | graph | relinked | {label: opening}
