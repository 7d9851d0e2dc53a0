"""This module puts the places along an operand's axis in memory's order, and cuts them into blocks that look alike.

Two blocks look alike if each load reads at the same distances from its first element in both, and each known value that
serves as data is the same in both. Then one piece of code serves them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from exprc.codegen_cpu.matmul.unrolled.indices import COLUMNS, DEPTH, Access, Indices, Irregular, Numbers

MAX_RUNS = 3  # Each run gets code of its own. Three serve a join of two pieces, and a shorter block at the end.
MAX_SHARING = 16  # An element holds at most this many values, as 32 bits do of 2 bits each.


class Run(NamedTuple):
    """A Run is some consecutive blocks that look alike."""

    first: int  # This is the number of its first block.
    places: Numbers  # It has a row for each block.


class Tiling(NamedTuple):
    """A Tiling lists the places along one axis in the order in which they are visited, as blocks of `size` places."""

    size: int
    runs: list[Run]
    order: Numbers  # Places that only fill up the last vectors are -1 here. In a run they repeat another place.
    is_natural: bool  # The places are visited in their own order, and only the very last vector is filled up.


class Memory(NamedTuple):
    """This says how an axis moves through the array of which the operand reads most."""

    order: Numbers  # These are the places, from the lowest element to the highest.
    sharing: int  # So many places read each element.
    step: int  # The first two elements lie so far apart, or 0 if there is only one.
    neighbours: int  # So many elements at the start follow each other without a gap.


def main_buffer(indices: Indices) -> int:
    """Return the buffer of which the operand reads most elements."""

    def elements(access: Access) -> int:
        return len(np.unique(access.elements.by_column)) * len(np.unique(access.elements.by_step))

    if not indices.accesses:
        raise Irregular
    return max(indices.accesses.values(), key=elements).buffer


def memory_along(indices: Indices, buffer: int, axis: int) -> Memory:
    """Return how an axis moves through a buffer, at the first place of the other axis."""
    places = np.arange(indices.operand.lengths[axis])
    point = (places, np.zeros_like(places)) if axis == COLUMNS else (np.zeros_like(places), places)
    elements = np.full(len(places), np.iinfo(np.int64).max // 2)
    for access in reversed(indices.accesses.values()):
        if access.buffer == buffer:
            elements = np.where(access.is_made.at(*point), access.elements.at(*point), elements)
    distinct, counts = np.unique(elements, return_counts=True)
    if len(distinct) == 1 or counts[0] > MAX_SHARING:
        return Memory(places, 1, 0, 1)
    gaps = np.append(np.diff(distinct), 0)
    return Memory(np.argsort(elements, kind="stable"), int(counts[0]), int(gaps[0]), int((gaps != 1).argmax()) + 1)


def tile(indices: Indices, axis: int, memory: Memory, lanes: int, sizes: Iterable[int]) -> Tiling:
    """Return the tiling by the first of these sizes that leaves few runs. Each is a multiple of `lanes * sharing`.

    Every `lanes` places in it make a vector, which reads one value from each of so many neighbouring elements.
    """
    length, unit = len(memory.order), lanes * memory.sharing if lanes > 1 else 1

    def in_vectors(filler: int) -> Numbers:
        padded = np.concatenate([memory.order, np.full(-length % unit, filler)])
        return padded.reshape(-1, lanes, unit // lanes).transpose(0, 2, 1).reshape(-1)

    places, order, best = in_vectors(memory.order[-1]), in_vectors(-1), None
    is_natural = len(order) - length < lanes and bool((order[:length] == np.arange(length)).all())
    for size in sizes:
        whole = length // size
        blocks = places[: whole * size].reshape(whole, size)
        starts = [0, *(1 + np.flatnonzero(_differ(indices, axis, blocks))).tolist()] if whole else []
        if len(starts) + (whole * size < length) > MAX_RUNS:
            continue
        runs = [Run(start, blocks[start:stop]) for start, stop in zip(starts, [*starts[1:], whole], strict=False)]
        if whole * size < length:
            runs.append(Run(whole, places[None, whole * size :]))
        if best is None or len(runs) < len(best.runs):
            best = Tiling(size, runs, order, is_natural)
        if len(starts) == 1:
            break
    if best is None:
        raise Irregular
    return best


def starts_of(access: Access, axis: int, blocks: Numbers) -> Numbers:
    """Return this axis's part of the first element that a load reads in each block."""
    first_made = _is_made(access, axis, blocks).argmax(1)
    return access.elements.part(axis, blocks[np.arange(len(blocks)), first_made])


def _is_made(access: Access, axis: int, blocks: Numbers) -> Numbers:
    """Return where a load is made, as far as this axis decides that."""
    if access.is_made.moves_along(axis):
        return access.is_made.part(axis, blocks) | access.is_made[COLUMNS + DEPTH - axis]
    return np.ones(blocks.shape, bool)


def _differ(indices: Indices, axis: int, blocks: Numbers) -> Numbers:
    """Return, for each block after the first, whether it looks different from the one before it."""
    looks = [indices.known[number].part(axis, blocks) for number in indices.data]
    for access in indices.accesses.values():
        is_made = _is_made(access, axis, blocks)
        distances = access.elements.part(axis, blocks) - starts_of(access, axis, blocks)[:, None]
        looks += [is_made, distances * is_made]
    return np.asarray(np.any([(look[1:] != look[:-1]).any(1) for look in looks], axis=0))
