"""This module finds a sum of shifted slices in a map, and states it as a reduction over the places of a window.

Such a sum is a chain of additions, whose terms load the same arrays at offsets that form a grid. The program fixes
their order and their rounding, so only a variant that keeps both may run the reduction.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from exprc.ir.kernel.kernel import PLAIN_ACCESS, Form, Instruction, Kernel
from exprc.ir.kernel.launch import Launch, Loop
from exprc.ir.kernel.loop_nests import specialised

FEWEST_TERMS = 9  # A map is as fast for fewer.


class ShiftedSum(NamedTuple):
    """This is a launch of the reduce form, whose swept loops are in the order of the terms."""

    launch: Launch
    start: int | None  # The first term is added to the value of this instruction, if there is one.


def as_reduction(launch: Launch) -> ShiftedSum | None:
    """Return the map's longest sum of shifted slices as a reduction, or None if it has none."""
    kernel = launch.kernel
    uses = Counter([*kernel.roots, *[operand for number in kernel.live for operand in kernel.body[number].operands]])
    chains = [_chain(kernel, number, uses) for number in kernel.live]
    additions, terms, start = max(chains, key=lambda chain: len(chain[1]))
    if len(terms) < FEWEST_TERMS:
        return None
    loads = [[kernel.body[number].detail for number in _loads(kernel, term, uses)] for term in terms]
    shapes = {tuple([(buffer, *[loop.strides[a] for loop in launch.nests[0]]) for buffer, a in each]) for each in loads}
    grid = (
        _grid([tuple([launch.offsets[address] for _, address in each]) for each in loads]) if len(shapes) == 1 else None
    )
    if grid is None:
        return None
    moving, addresses = [address for _, address in loads[0]], range(len(kernel.swept))
    places = [Loop(n, tuple([steps[moving.index(a)] if a in moving else 0 for a in addresses])) for n, steps in grid]
    # The last two additions give up their places in the body, and the rest of the chain is then no longer live.
    body, (before_last, last) = list(kernel.body), additions[-2:]
    body[before_last] = Instruction("reduce", body[last].dtype, (terms[0],), "add")
    body[last] = Instruction("after", body[last].dtype, (before_last, before_last if start is None else start))
    swept = tuple([address in moving for address in addresses])
    reduction = dataclasses.replace(kernel, form=Form.REDUCE, body=tuple(body), swept=swept)
    return ShiftedSum(specialised(launch._replace(kernel=reduction, nests=(launch.nests[0], tuple(places)))), start)


def _chain(kernel: Kernel, last: int, uses: Counter[int]) -> tuple[list[int], list[int], int | None]:
    """Return the additions that end in this one, their terms in order, and what the first term is added to."""
    additions: list[int] = []
    terms: list[int] = []
    number = last
    while (step := kernel.body[number]).op == "add" and step.detail is None and (number == last or uses[number] == 1):
        rest, term = step.operands if _loads(kernel, step.operands[1], uses) else step.operands[::-1]
        if not _loads(kernel, term, uses):
            break
        additions.insert(0, number)
        terms.insert(0, term)
        number = rest
    if terms and len(_loads(kernel, number, uses)) == len(_loads(kernel, terms[0], uses)):
        return additions, [number, *terms], None
    return additions, terms, number


def _loads(kernel: Kernel, term: int, uses: Counter[int]) -> tuple[int, ...]:
    """Return the loads of a term that is a plain load or a product of two, if nothing else uses them, or else none."""
    body = kernel.body
    loads = body[term].operands if body[term].op == "multiply" else (term,)
    are_plain = all(body[n].op == "load" and tuple([body[x] for x in body[n].operands]) == PLAIN_ACCESS for n in loads)
    return loads if are_plain and all(uses[number] == 1 for number in (term, *loads)) else ()


def _grid(points: Sequence[tuple[int, ...]]) -> list[tuple[int, tuple[int, ...]]] | None:
    """Return the length and the steps of each of the nested loops that visit these points in order, if any do."""
    if len(points) == 1:
        return []
    moves = [tuple([b - a for a, b in zip(*points[k : k + 2], strict=True)]) for k in range(len(points) - 1)]
    length = 1 + next((k for k, move in enumerate(moves) if move != moves[0]), len(moves))
    if len(points) % length or any(move != moves[0] for k, move in enumerate(moves, 1) if k % length):
        return None
    outer = _grid(points[::length])
    return None if outer is None else [*outer, (length, moves[0])]
