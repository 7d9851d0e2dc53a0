"""Tracks which of the user's lines each node comes from, through every pass, for `profile`.

Nodes have no field for that. While `tracked` is set, the functions that rebuild graphs hand each node's lines on to
what replaces it. So a pass that uses `rewrite` or `with_operands` needs to know nothing of this.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from exprc.ir.graph.nodes import Node
    from exprc.ir.graph.operations import Operation

    Replace: TypeAlias = Callable[[Node, tuple[Node, ...]], Node]

Lines: TypeAlias = frozenset[tuple[str, int]]  # Each is a file's name and a line's number.
NO_LINES: Lines = frozenset()


class Origins:
    """This holds the lines of the nodes that have been *labelled*. A leaf has none, and is never labelled."""

    def __init__(self) -> None:
        self._lines: dict[Node, Lines] = {}
        self.token = object()  # It stands for this object where that must not keep the nodes alive.

    def of(self, nodes: Iterable[Node]) -> Lines:
        return NO_LINES.union(*[self._lines.get(node, NO_LINES) for node in nodes])

    def of_operation(self, operation: Operation) -> Lines:
        return self.of([node for node in self._lines if node.operation == operation])

    def label(self, roots: Iterable[Node], lines: Lines) -> tuple[list[Node], set[Node]]:
        """Give the lines to the roots and the nodes below them, as far as those that are leaves or labelled already.

        Return the nodes that it has labelled, and those at which it has stopped.
        """
        labelled, border, stack = [], set(), list(roots)
        while stack:
            node = stack.pop()
            if node.value is not None or node in self._lines:
                border.add(node)
            else:
                self._lines[node] = lines
                labelled.append(node)
                stack += node.operands
        return labelled, border.difference(labelled)

    def hand_on(self, old: Node, new: Node, operands: Sequence[Node] = ()) -> None:
        """Note that `new` replaces `old`, whose operands have been replaced by these."""
        if (lines := self._lines.get(old)) is None or new is old:
            return
        labelled, border = self.label([new], lines)
        if not labelled and new in self._lines and new.operation == old.operation:  # Two equal nodes have been merged.
            self._lines[new] |= lines
        elif labelled and (absorbed := self.of(_between(border, operands))):  # Several nodes have matched a pattern.
            self._lines.update(dict.fromkeys(labelled, lines | absorbed))

    def following(self, replace: Replace) -> Replace:
        """Return the function for a `rewrite` that does what `replace` does, and hands the lines on."""

        def replace_and_hand_on(node: Node, operands: tuple[Node, ...]) -> Node:
            self.hand_on(node, new := replace(node, operands), operands)
            return new

        return replace_and_hand_on


tracked: ContextVar[Origins | None] = ContextVar("origins", default=None)

# No pattern has more nodes than this, so a walk that meets more has left the pattern.
_LARGEST_PATTERN = 32


def _between(border: set[Node], tops: Sequence[Node]) -> set[Node]:
    """Return the nodes from `tops` down to the border, which is left out, or none if they are too many."""
    found: set[Node] = set()
    stack = list(tops)
    while stack:
        if (node := stack.pop()) not in border and node not in found:
            found.add(node)
            stack += node.operands
        if len(found) > _LARGEST_PATTERN:
            return set()
    return found
