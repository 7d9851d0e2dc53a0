"""Finds the loops of a simplified graph, and the places where its branches meet again."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from exprc.tracing.syntax.decompiler.structured.handlers import Graph


@dataclass(frozen=True)
class Place:
    """A Place says what surrounds a run of statements."""

    stop: int | None = None
    """The label to which the last statement falls through."""
    head: int | None = None
    """The label to which a `continue` leads."""
    after_loop: int | None = None
    """The label at which the innermost loop ends."""
    outside: frozenset[int] = frozenset()
    """The labels that belong to the statements around the innermost loop."""
    breaks: set[int] | None = field(default=None, compare=False)
    """If the innermost loop is a `for`, this collects the labels to which its `break` statements lead."""


class Flow:
    """A Flow answers questions about the paths through a graph, other than those that exceptions take."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.entry = next(iter(graph))
        self.predecessors: dict[int, set[int]] = defaultdict(set)
        self.back_edges: dict[int, set[int]] = defaultdict(set)
        """For the head of each loop, the instructions that lead back to it."""
        self._search()

    def _successors(self, label: int) -> list[int]:
        instruction = self.graph[label]
        return [x for x in (instruction.next, instruction.target) if x is not None]

    def _search(self) -> None:
        """Walk the graph depth first. An edge to an instruction on the current path closes a loop."""
        path, seen = {self.entry: self._successors(self.entry)}, {self.entry}
        while path:
            label = next(reversed(path))
            if not path[label]:
                del path[label]
                continue
            successor = path[label].pop()
            self.predecessors[successor].add(label)
            if successor in path:
                self.back_edges[successor].add(label)
            elif successor not in seen:
                seen.add(successor)
                path[successor] = self._successors(successor)

    def reachable(self, start: int, place: Place, ends: Collection[int] = ()) -> set[int]:
        """Return what can run from the start without leaving the place. The paths go up to its stop and to `ends`."""
        found, pending = set(), [start]
        while pending:
            label = pending.pop()
            is_beyond = label in place.outside or label == place.head or self.graph[label].name == "END"
            if label not in found and (label == place.stop or not is_beyond):
                found.add(label)
                if label != place.stop and label not in ends:
                    pending += self._successors(label)
        return found

    def meeting_point(self, starts: Iterable[int], place: Place) -> int | None:
        """Return the first label that most of the starts lead to, or None if no two of them meet."""
        starts = list(starts)
        counts = Counter(label for start in starts for label in self.reachable(start, place))
        most = counts.get(place.stop, 0) if place.stop is not None else 0
        can_fall_through = most > 0
        most = most or max(counts.values(), default=0)
        if most < 2:
            return None
        common = {label for label, count in counts.items() if count >= most}
        firsts = {label for start in starts for label in self.reachable(start, place, common) & common}
        futures = {label: self.reachable(label, place) for label in sorted(firsts)}
        candidates = [label for label, future in futures.items() if place.stop in future or not can_fall_through]
        return max(candidates, key=lambda label: len(futures[label]), default=None)

    def after_line(self, start: int, line: int, place: Place) -> int | None:
        """Return the label at which the paths from the start go on beyond the line, or None if none does."""
        later = {label for label, x in self.graph.items() if x.position["lineno"] > line}
        return max(self.reachable(start, place, later) & later, key=self._rank_in_source, default=None)

    def after_while(self, head: int, place: Place) -> int | None:
        """Return the label that follows the `while` loop with this head, or None if nothing does."""
        members, pending = {head}, list(self.back_edges[head])
        while pending:
            if (label := pending.pop()) not in members:
                members.add(label)
                pending += self.predecessors[label]
        exits = [x for label in sorted(members) for x in self._successors(label) if x not in members]
        if (meeting := self.meeting_point(exits, place)) is not None:
            return meeting
        falling_through = [label for label in exits if place.stop in self.reachable(label, place)]
        # A `return` inside the loop comes earlier in the source than what follows the loop.
        return max(falling_through or exits, key=self._rank_in_source, default=None)

    def _rank_in_source(self, label: int) -> tuple[bool, int]:
        return self.graph[label].name == "END", self.graph[label].position["lineno"]

    def inside_loop(self, head: int, after_loop: int | None, place: Place, breaks: set[int] | None = None) -> Place:
        """Return the place of a loop's body."""
        around = {label for label in (place.stop, place.head, after_loop) if label is not None}
        later = set() if after_loop is None else self.reachable(after_loop, place, ends=[head])
        return Place(head, head, after_loop, (place.outside | around | later) - {head}, breaks)
