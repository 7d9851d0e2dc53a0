"""This module finds the pixels along each axis of a block that lie in no padding, where a load needs no test."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from exprc.codegen_cpu.windows.slides import Slide
from exprc.codegen_cpu.windows.terms import Condition, Terms
from exprc.ir.kernel.kernel import Instruction, Kernel
from exprc.ir.kernel.launch import Launch
from exprc.support.sizes import ceil_div


class Inside(NamedTuple):
    """All these conditions hold from the pixel `start` up to `stop` along one axis."""

    start: int
    stop: int
    conditions: tuple[Condition, ...]


def inside_of(launch: Launch, slide: Slide) -> Inside:
    """Return where the guards of the launch's loads hold, of those that only compare the slide's pixel with a size."""
    body, pixels = launch.kernel.body, slide.pixels
    loads = [body[number] for number in launch.kernel.live if body[number].op == "load"]
    loops = [loop for nest in launch.nests for loop in nest if loop.length > 1]
    start, stop, conditions = 0, pixels.length, []
    for guard in sorted({guard for load in loads for guard in body[load.operands[1]].operands}):
        test, holds = (body[guard].operands[0], False) if body[guard].op == "invert" else (guard, True)
        if body[test].op != "less" or [body[number].op for number in body[test].operands] != ["position", "size"]:
            continue
        address, size = (body[number].detail for number in body[test].operands)
        stride, room = pixels.strides[address], launch.sizes[size] - launch.offsets[address]
        own_loops = sum(loop.length > 1 for loop in (slide.positions, slide.places))
        if stride <= 0 or sum(loop.strides[address] != 0 for loop in loops) != own_loops:
            continue
        if holds:
            stop = min(stop, ceil_div(room, stride))
        else:
            start = max(start, ceil_div(room, stride))
        conditions += [Condition(test, holds), Condition(guard, True)]
    return Inside(start, max(start, stop), tuple(conditions))


def leaves_outside(kernel: Kernel, terms: Terms, part: int, condition: Condition) -> list[int]:
    """Return the loads and positions that a part of the image depends on where the condition fails."""
    if condition in terms.zeroed.get(part, ()):
        return []
    found, stack = set(), [part, *terms.tests(part)]
    while stack:
        if (number := stack.pop()) not in found:
            found.add(number)
            op, _, operands, _ = kernel.body[number]
            is_decided = op == "where" and operands[0] == condition.number
            stack += [operands[2 if condition.value else 1]] if is_decided else operands
    return [number for number in found if kernel.body[number].address is not None]


def without_idle_guards(kernel: Kernel, slides: Sequence[Slide], insides: Sequence[Inside]) -> Kernel:
    """Return the kernel with no test of a pixel before the load of a weight, so that the load is a weight's alone.

    A weight gets such a test if it is broadcast along a padded axis. The test may go if some window passes it at each
    place, since the address is the same for all windows.
    """
    idle: list[tuple[Slide, set[int]]] = [
        (slide, set(dict(inside.conditions)))
        for slide, inside in zip(slides, insides, strict=True)
        if slide.is_paired and all(_is_ever_inside(slide, inside, place) for place in range(slide.places.length))
    ]
    body: list[Instruction] = []
    numbers: list[int] = []  # This has the new number of each instruction.
    for op, dtype, operands, detail in kernel.body:
        renumbered = [numbers[operand] for operand in operands]
        if op == "load" and not kernel.body[operands[0]].operands:
            guard = kernel.body[operands[1]]
            dropped = {test for slide, tests in idle if not slide.positions.strides[detail[1]] for test in tests}
            if not dropped.isdisjoint(guard.operands):
                renumbered[1] = len(body)
                body.append(guard._replace(operands=tuple([numbers[x] for x in guard.operands if x not in dropped])))
        numbers.append(len(body))
        body.append(Instruction(op, dtype, tuple(renumbered), detail))
    if len(body) == len(kernel.body):
        return kernel
    stores = tuple([store.renumbered(numbers.__getitem__) for store in kernel.stores])
    return dataclasses.replace(kernel, body=tuple(body), stores=stores)


def _is_ever_inside(slide: Slide, inside: Inside, place: int) -> bool:
    position = max(ceil_div(inside.start - place * slide.dilation, slide.step), 0)
    return position < slide.positions.length and position * slide.step + place * slide.dilation < inside.stop
