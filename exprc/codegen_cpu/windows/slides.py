"""This module finds sliding windows in a launch: pairs of loops that move an address along the same axis."""

import enum
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from exprc.ir.kernel.launch import Loop, unit_loop

MAX_STEP = 8  # Windows that are further apart are rows of their own.
MAX_DILATION = 48


class Role(enum.IntFlag):
    """A Role says what a value depends on within a block. A value may have several roles, or none."""

    IMAGE = enum.auto()  # It depends on the pixel alone, whichever window reads that at whichever place.
    WEIGHT = enum.auto()  # It is the same in every window.
    CENTRE = enum.auto()  # It is the same at every place of a window.


class Slide(NamedTuple):
    """A Slide is an axis on which the window at position i has the *pixel* i·step + j·dilation at its place j.

    Either loop may have length 1, so any loop by itself is a slide too.
    """

    positions: Loop
    places: Loop
    step: int = 1
    dilation: int = 1

    @classmethod
    def of_positions(cls, loop: Loop) -> "Slide":
        return cls(loop, unit_loop(len(loop.strides)))

    @classmethod
    def of_places(cls, loop: Loop) -> "Slide":
        return cls(unit_loop(len(loop.strides)), loop)

    @property
    def is_paired(self) -> bool:
        return self.positions.length > 1 and self.places.length > 1

    @property
    def span(self) -> int:
        return (self.places.length - 1) * self.dilation + 1

    @property
    def pixels(self) -> Loop:
        """Return the loop over the pixels. Its strides mean something only for the addresses that the slide `fits`."""
        if self.positions.length == 1:
            return self.places
        strides = tuple([stride // self.step for stride in self.positions.strides])
        return Loop(self.extent(self.positions.length), strides)

    def extent(self, count: int) -> int:
        """Return the number of pixels under so many windows."""
        return (count - 1) * self.step + self.span

    def fits(self, address: int) -> bool:
        """Tell whether the address depends on the pixel alone."""
        along_positions, along_places = self.positions.strides[address], self.places.strides[address]
        return not self.is_paired or along_positions * self.dilation == along_places * self.step


class Pairing(NamedTuple):
    """This has the slides that some loops make, and the loops that are left over."""

    slides: list[Slide]
    positions: list[Loop]
    places: list[Loop]
    offsets: tuple[int, ...]  # These are the launch's, after the reversal of places that ran against their positions.


def pair_up(
    positions: Sequence[Loop], places: Sequence[Loop], loads: Collection[int], offsets: Sequence[int]
) -> Pairing:
    """Give each loop of places the loop of positions with which it makes the densest windows of some load."""
    slides, free, unpaired, moved = [], list(positions), [], list(offsets)
    for loop in places:
        ratios = [(ratio, partner) for partner in free if (ratio := _ratio(partner, loop, loads))]
        if not ratios:
            unpaired.append(loop)
            continue
        (step, dilation), partner = min(ratios, key=lambda pair: (max(map(abs, pair[0])), -pair[1].length))
        free.remove(partner)
        if dilation < 0:
            moved = [offset + stride * (loop.length - 1) for offset, stride in zip(moved, loop.strides, strict=True)]
            loop = Loop(loop.length, tuple([-stride for stride in loop.strides]))
        slides.append(Slide(partner, loop, step, abs(dilation)))
    return Pairing(slides, free, unpaired, tuple(moved))


def _ratio(positions: Loop, places: Loop, loads: Collection[int]) -> tuple[int, int] | None:
    """Return the step and the signed dilation, if they are the same for every address that both loops move."""
    strides = enumerate(zip(positions.strides, places.strides, strict=True))
    shared = {address: pair for address, pair in strides if pair[0] and pair[1]}
    if shared.keys().isdisjoint(loads):
        return None
    along_positions, along_places = next(iter(shared.values()))
    if abs(along_positions) > MAX_STEP * abs(along_places) or abs(along_places) > MAX_DILATION * abs(along_positions):
        return None
    unit = math.gcd(along_positions, along_places) * (1 if along_positions > 0 else -1)
    step, dilation = int(along_positions) // unit, int(along_places) // unit
    agree = all(one * dilation == other * step for one, other in shared.values())
    return (step, dilation) if agree and step <= MAX_STEP and abs(dilation) <= MAX_DILATION else None


def address_roles(slides: Sequence[Slide]) -> tuple[Role, ...]:
    """Return the role of each address in a block with these axes, of which the last has the lanes.

    Weights are packed for each vector, so they may differ along the lanes unless windows slide there.
    """
    across = slides if slides[-1].is_paired else slides[:-1]
    roles = []
    for address in range(len(slides[0].places.strides)):
        is_image = all(slide.fits(address) for slide in slides)
        is_weight = not any(slide.positions.strides[address] for slide in across)
        is_centre = not any(slide.places.strides[address] for slide in slides)
        roles.append(Role(Role.IMAGE * is_image | Role.WEIGHT * is_weight | Role.CENTRE * is_centre))
    return tuple(roles)
