"""This module decides where barriers go, which is only before work that conflicts with some since the last one."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Footprint(NamedTuple):
    """A Footprint is the memory that some work touches, with no barrier in between."""

    touched: set[Hashable]
    written: set[Hashable]  # This is a subset of `touched`.

    def conflicts_with(self, later: "Footprint") -> bool:
        """Return whether either writes what the other touches."""
        return not (self.written.isdisjoint(later.touched) and self.touched.isdisjoint(later.written))

    def add(self, other: "Footprint") -> None:
        self.touched.update(other.touched)
        self.written.update(other.written)


def empty_footprint() -> Footprint:
    return Footprint(set(), set())


def place_barriers(footprints: Iterable[Footprint]) -> tuple[list[bool], list[Footprint]]:
    """Return whether a barrier goes before each piece of work, and the footprint of each stretch between barriers."""
    barriers = []
    stretches = [empty_footprint()]
    for footprint in footprints:
        barriers.append(stretches[-1].conflicts_with(footprint))
        if barriers[-1]:
            stretches.append(empty_footprint())
        stretches[-1].add(footprint)
    return barriers, stretches
