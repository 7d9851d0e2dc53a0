"""This module schedules a reduction over sliding windows: it chooses a block's axes and sizes, and cuts the tasks.

As for any reduction, sizes alone decide the order in which a sum is added.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from exprc.codegen_cpu.loops import MAX_LANES
from exprc.codegen_cpu.schedule import (
    Arguments,
    Schedule,
    Stride,
    memory_addresses,
    point_cost,
    scattered,
    should_stream,
    stride_kinds,
    task_points,
)
from exprc.codegen_cpu.scope import CACHE_LINE
from exprc.codegen_cpu.targets import Target
from exprc.codegen_cpu.windows.margins import Inside, inside_of, without_idle_guards
from exprc.codegen_cpu.windows.over_places import OverPlacesVariant
from exprc.codegen_cpu.windows.over_positions import OverPositionsVariant
from exprc.codegen_cpu.windows.slides import Pairing, Role, Slide, address_roles, pair_up
from exprc.codegen_cpu.windows.staging import Blocking
from exprc.codegen_cpu.windows.terms import Terms, terms_of
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points, unit_loop
from exprc.ir.kernel.loop_nests import merged, without
from exprc.ir.kernel.shifted_sums import ShiftedSum, as_reduction
from exprc.support.sizes import ceil_div, round_up

# A window's rows, and the terms of each, are added without compensation. So there may be only so many places along an
# axis, and in all.
MAX_WIDTH, MAX_PLACES = 64, 1024
MAX_AXES = 4
MAX_PHASES = 4  # With a longer step, the lanes cannot run along a slide.
MAX_UNROLLED = 400  # A tile's code has at most about this many operations.
CHUNK = 256  # A block has up to this many windows along a slide that has the lanes, or four times that without a tile.
# A block of 3×3 windows stays in the first-level cache. Larger windows get larger blocks, since those share margins.
BLOCK_BYTES, LARGEST_BLOCK_BYTES = 32 << 10, 128 << 10
MAX_SCRATCH_PIXELS = 1 << 18
MAX_PREFETCHED = 4
FEW_TASKS = 16
MAX_SHARES = 16


class _Block(NamedTuple):
    """A Block has the axes that are staged together, with their terms and the number of windows along each."""

    launch: Launch
    slides: list[Slide]
    terms: Terms
    blocking: Blocking
    counts: list[int]
    insides: list[Inside]
    order: list[int]  # The places of these axes are summed in this order, of which the last changes fastest.


def schedule_windows(launch: Launch, kept: Sequence[Loop], swept: Sequence[Loop], target: Target) -> Schedule | None:
    """Return a schedule for a reduction with these merged loops, or None if it has no windows that suit one."""
    kernel = launch.kernel
    loads = {kernel.body[number].detail[1] for number in kernel.live if kernel.body[number].op == "load"}
    loads = {address for address in loads if kernel.swept[address]}
    if points(swept) <= MAX_PLACES and all(loop.length <= MAX_WIDTH for loop in swept):
        pairing = pair_up(kept, swept, loads, launch.offsets)
        has_more_windows = points(slide.positions for slide in pairing.slides) * 4 > points(swept)
        if has_more_windows and (schedule := _over_places(launch, pairing, target)):
            return schedule
    places = [loop for loop in kept if loop.length <= MAX_WIDTH and not all(loop.strides[load] for load in loads)]
    pairing = pair_up(swept, places, loads, launch.offsets)
    others = [*pairing.places, *[loop for loop in kept if loop not in places]]
    return _over_positions(launch, pairing._replace(places=others), target)


def schedule_shifted_sum(launch: Launch, target: Target) -> Schedule | None:
    """Return a schedule for a map that sums shifted slices, which gives the map's own bits, or None for any other."""
    if (shifted := as_reduction(launch)) is None:
        return None
    kept, places = shifted.launch.nests
    pairing = pair_up(merged(kept), places, memory_addresses(shifted.launch.kernel), shifted.launch.offsets)
    runs_forwards = all(slide.places in places for slide in pairing.slides) and len(set(places)) == len(places)
    return _over_places(shifted.launch, pairing, target, shifted) if runs_forwards else None


def _over_places(
    launch: Launch, pairing: Pairing, target: Target, shifted: ShiftedSum | None = None
) -> Schedule | None:
    launch = launch._replace(offsets=pairing.offsets)
    slides = [*map(Slide.of_places, pairing.places), *pairing.slides]
    block = _block(launch, slides, pairing.positions, [], target)
    if block is None:
        return None
    streams = _can_stream(block) and should_stream(block.launch.kernel, launch.buffers, points(launch.nests[0]))
    variant = OverPlacesVariant(block.blocking, streams, points(launch.nests[-1]) > MAX_WIDTH)
    if shifted:
        places = [slide.places for slide in block.slides]
        block = block._replace(order=[*map(places.index, launch.nests[-1])])
        if block.order[-1] != len(places) - 2:  # The places of the unrolled axis do not come one after another.
            block = block._replace(blocking=block.blocking.with_fields(width=1))
        variant = OverPlacesVariant(block.blocking, streams, False, True, shifted.start)
    lines = _loops_outside(block, pairing.positions)
    run = block.blocking.tile * block.blocking.chunk + MAX_LANES if streams else 0
    arguments, scratch_bytes = _arguments(block, lines, dict.fromkeys(map(str, block.terms.operands), run))
    *outer, along = block.slides
    cost = points(slide.places for slide in block.slides) * block.terms.mixed_cost // 2 + point_cost(launch.kernel)
    total = points(lines, [slide.positions for slide in block.slides])
    # A task takes several chunks along the lanes before it takes several lines.
    per_task, per_lane = task_points(total, cost), math.prod(block.counts[:-1])
    other_tasks = points(lines) * math.prod(map(ceil_div, [slide.positions.length for slide in outer], block.counts))
    width = max(per_task // per_lane, ceil_div(along.positions.length, ceil_div(FEW_TASKS, other_tasks)))
    across = _set_blocks(arguments, block, round_up(width, max(block.blocking.chunk, 16)))
    height = max(per_task // (per_lane * along.positions.length), 1) if math.prod(across) == 1 else 1
    arguments.set(height=height, streaming=streams)
    tasks = math.prod(across) * ceil_div(points(lines), height)
    return Schedule(variant, arguments, [tasks], total * cost, scratch_bytes, launch=block.launch)


def _can_stream(block: _Block) -> bool:
    """Tell whether results can be stored as whole cache lines: by a tile's rows as one run, or by single vectors."""
    (*_, rows, along), kernel, blocking = block.slides, block.launch.kernel, block.blocking
    if any(blocking.strides[store.address] is not Stride.UNIT for store in kernel.stores):
        return False
    if blocking.chunk == blocking.lanes:
        return all(kernel.buffers[store.buffer].size * blocking.lanes == CACHE_LINE for store in kernel.stores)
    width, (down, across) = along.positions.length, (rows.positions.strides, along.positions.strides)
    in_epilogue = kernel.addresses_of(kernel.epilogue, kernel.stores)
    return width <= blocking.chunk and all(down[address] == width * across[address] for address in in_epilogue)


def _over_positions(launch: Launch, pairing: Pairing, target: Target) -> Schedule | None:
    kernel, launch = launch.kernel, launch._replace(offsets=pairing.offsets)
    if len(kernel.sweeps) != 1 or len(kernel.sweeps[0]) != 1 or kernel.body[kernel.product].dtype.kind != "f":
        return None
    block = _block(launch, pairing.slides, pairing.positions, pairing.places, target)
    if block is None or not _is_image_times_centre(block.terms):
        return None
    lines, images, along = (
        _loops_outside(block, pairing.places),
        _loops_outside(block, pairing.positions),
        block.slides[-1],
    )
    keeps_lanes, lanes = len(lines) < len(pairing.places), block.blocking.lanes
    shares = min(ceil_div(FEW_TASKS, points(lines)), points(images), MAX_SHARES)
    height = ceil_div(points(images), shares)
    shares, width = ceil_div(points(images), height), along.positions.length
    if keeps_lanes:
        width = round_up(min(ceil_div(width, ceil_div(FEW_TASKS, shares * points(lines))), CHUNK), max(lanes, 16))
    places = points(slide.places for slide in block.slides)
    arguments, scratch_bytes = _arguments(block, lines, {"totals": 2 * places * (width if keeps_lanes else lanes)})
    tasks = _set_blocks(arguments, block, width)[-1] * points(lines)
    shared_pitch = round_up(along.positions.length, lanes) if keeps_lanes else 1
    swept = merged(launch.nests[-1])
    arguments.set_lines("images", images, len(kernel.swept))
    arguments.set_lines("swept", swept, len(kernel.swept))
    arguments.set(height=height, image_count=points(images), shares=shares)
    arguments.set(swept_count=points(swept), shared_pitch=shared_pitch)
    return Schedule(
        OverPositionsVariant(block.blocking, keeps_lanes),
        arguments,
        [tasks * shares, tasks],
        points(*launch.nests),
        scratch_bytes,
        shared_bytes=8 * shares * points(lines) * places * shared_pitch,
        launch=block.launch,
    )


def _is_image_times_centre(terms: Terms) -> bool:
    (factors,) = terms.operands.values()
    parts = [terms.parts[Role.IMAGE], terms.parts[Role.CENTRE]]
    return (
        not terms.conditions
        and parts in ([[factors[0]], [*factors[1:]]], [[*factors[1:]], [factors[0]]])
        and all(parts)
    )


def _loops_outside(block: _Block, loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if not any(slide.positions is loop for slide in block.slides)]


# The block


def _block(
    launch: Launch, slides: Sequence[Slide], spare: Sequence[Loop], for_lanes: Sequence[Loop], target: Target
) -> _Block | None:
    """Choose a block with these slides. `spare` loops may join it as any axis, and `for_lanes` only as the last."""
    kernel, paired = launch.kernel, [slide for slide in slides if slide.is_paired]
    if len(paired) < 2 and not any(slide.step < slide.span for slide in paired):
        return None
    axes = _axes(kernel, slides, spare, for_lanes, target)
    roles = address_roles(axes)
    kernel = without_idle_guards(kernel, axes, [inside_of(launch, slide) for slide in axes])
    launch = launch._replace(kernel=kernel)
    terms = terms_of(kernel, roles)
    if terms is None or not terms.parts[Role.IMAGE] or len(axes) > MAX_AXES:
        return None
    # Staging evaluates the pixels between windows too, so there may be few of those, and they may not raise a fault.
    pixels, has_gaps = points(slide.pixels for slide in axes), any(slide.step * slide.dilation > 1 for slide in axes)
    checks = any(kernel.body[number].op == "require" for number in kernel.reached(terms.needs(Role.IMAGE)))
    if (has_gaps and checks) or pixels > 4 * points(*[(slide.positions, slide.places) for slide in axes]):
        return None
    if axes[-2].places.length * terms.mixed_cost > MAX_UNROLLED:
        return None
    insides = [inside_of(launch, slide) for slide in axes]
    blocking = _blocking(kernel, axes, roles, terms, insides, target)
    counts = _counts(axes, blocking, len(terms.parts[Role.IMAGE]) * target.vector_bytes // blocking.staged_lanes)
    fits = blocking.pitch * math.prod(map(Slide.extent, axes[:-1], counts)) <= MAX_SCRATCH_PIXELS
    order = [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2]
    return _Block(launch, axes, terms, blocking, counts, insides, order) if fits else None


def _axes(
    kernel: Kernel, slides: Sequence[Slide], spare: Sequence[Loop], for_lanes: Sequence[Loop], target: Target
) -> list[Slide]:
    """Return a block's axes, with the cheapest one for the lanes last, and the others in the order of memory."""
    moving = [address for address in kernel.addresses if any(slide.places.strides[address] for slide in slides)]
    images = [address for address in moving if all(slide.fits(address) for slide in slides)]
    weights = [address for address in moving if address not in images]
    changing = [address for address in kernel.addresses if any(slide.positions.strides[address] for slide in slides)]
    centres = [address for address in changing if address not in moving]
    lanes, places = target.vector_bytes // 4, points(slide.places for slide in slides)
    pixels_per_window = math.prod(slide.step for slide in slides)

    def cost(slide: Slide) -> float:
        staging = pixels_per_window * (2 + lanes * scattered(kernel, slide.pixels, images))
        per_vector = places / 2 + staging + 2 + lanes * scattered(kernel, slide.positions, centres)
        return per_vector * ceil_div(slide.positions.length, lanes) / slide.positions.length

    def reach(slide: Slide) -> int:
        return sum(abs(slide.pixels.strides[address]) for address in images)

    candidates = [slide for slide in slides if slide.is_paired and slide.step <= MAX_PHASES]
    candidates += map(Slide.of_positions, (*spare, *for_lanes))
    unit = Slide.of_positions(unit_loop(len(kernel.swept)))
    along = min(candidates, key=cost, default=unit)
    others = sorted([slide for slide in slides if slide.is_paired and slide is not along], key=reach)
    # Packed weights serve a whole block, so it takes more axes if it would otherwise be small.
    free = [loop for loop in without(spare, along.positions) if not any(loop.strides[weight] for weight in weights)]
    wanted = 2 if not along.is_paired else int(along.positions.length < CHUNK)
    others += sorted(map(Slide.of_positions, free), key=reach)[: max(wanted - len(others), 0)]
    return [*[slide for slide in slides if not slide.is_paired], *reversed(others or [unit]), along]


def _blocking(
    kernel: Kernel,
    axes: Sequence[Slide],
    roles: tuple[Role, ...],
    terms: Terms,
    insides: Sequence[Inside],
    target: Target,
) -> Blocking:
    *_, unrolled, along = axes
    values = [*terms.operands, *terms.parts[Role.IMAGE]]
    staged_lanes = target.vector_bytes // max(4, *[kernel.body[number].dtype.size for number in values])
    # A tile's totals and a row of weights stay in registers.
    most = min(
        max(target.registers - min(unrolled.places.length, 7) - 1, 1) // max(map(len, kernel.sweeps)),
        MAX_UNROLLED // (unrolled.places.length * terms.mixed_cost),
    )
    length = unrolled.positions.length
    tiles = [tile for tile in (14, 8, 7, 4, 2) if tile <= most and length > 1]
    tile = min(tiles, key=lambda tile: ceil_div(length, tile) * (max(tile, 6) + 2), default=1)
    is_long = along.is_paired and length == 1 and along.positions.length >= MAX_LANES
    lanes = 4 * staged_lanes if is_long else staged_lanes
    chunk = phase_pitch = lanes
    if along.is_paired:  # An odd number of cache lines between rows spreads them over the cache's sets.
        chunk = 4 * CHUNK if is_long else CHUNK
        phase_pitch = round_up(chunk + ceil_div(along.span, along.step), 32) + 16
    images = [address for address in kernel.addresses if Role.IMAGE in roles[address]]
    moving = [slide.positions if slide.positions.length > 1 else slide.places for slide in axes]
    return Blocking(
        roles,
        tuple([tuple([address for address in kernel.addresses if loop.strides[address]]) for loop in moving]),
        stride_kinds(kernel, along.positions, kernel.addresses),
        stride_kinds(kernel, along.pixels, images),
        tuple([inside.conditions for inside in insides]),
        min(math.prod(slide.step for slide in axes), MAX_PREFETCHED),
        *map(int, (staged_lanes, lanes, chunk, along.step, phase_pitch)),
        *map(int, (tile, unrolled.places.length, unrolled.step, unrolled.dilation)),
    )


def _counts(axes: Sequence[Slide], blocking: Blocking, pixel_bytes: int) -> list[int]:
    """Return the windows along each axis of a block, which is cut where that adds the least margin, until it fits."""
    *outer, along = axes
    counts = [slide.positions.length for slide in outer]
    grains = [*[1] * (len(outer) - 1), blocking.tile]
    width = min(along.positions.length, blocking.chunk)
    row_bytes = pixel_bytes * round_up(along.extent(width), blocking.staged_lanes)
    budget = min(BLOCK_BYTES * max(points(slide.places for slide in axes) // 9, 1), LARGEST_BLOCK_BYTES)
    most_rows = min(budget // row_bytes, MAX_SCRATCH_PIXELS // blocking.pitch)
    while math.prod(map(Slide.extent, outer, counts)) > most_rows:
        divisible = [number for number, count in enumerate(counts) if count > grains[number]]
        if not divisible:
            break
        number = max(divisible, key=lambda n: counts[n] * outer[n].step / max(outer[n].span - outer[n].step, 0.1))
        counts[number] = round_up(ceil_div(counts[number], 2), grains[number])
    return [*counts[:-1], round_up(counts[-1], blocking.tile), width]


# The arguments


def _arguments(block: _Block, lines: Sequence[Loop], more_scratch: dict[str, int]) -> tuple[Arguments, int]:
    """Return the arguments that describe a block and the loops outside it, and the bytes of scratch."""
    (_, slides, terms, blocking, counts, insides, order), arguments = block, Arguments()
    along = slides[-1]
    addresses, pitch, pitches = len(blocking.roles), blocking.pitch, list[int]()
    for number in reversed(range(len(slides) - 1)):
        arguments.named["pitch", number] = pitch
        pitches.insert(0, pitch)
        pitch *= slides[number].extent(counts[number])
    for number, slide in enumerate(slides):
        arguments.set_axis(f"positions{number}", slide.positions)
        arguments.set_axis(f"pixels{number}", slide.pixels)
        arguments.named["step", number], arguments.named["span", number] = slide.step, slide.span
        arguments.named["inside_start", number], arguments.named["inside_stop", number], _ = insides[number]
    # The pixels that no earlier window has read are in the last step of a window along each axis.
    steps = [range(slide.span - slide.step, slide.span) for slide in slides[:-1]]
    steps.append(range(along.span - 1, along.span - 1 + along.step * blocking.lanes, blocking.lanes))
    for number, pixels in zip(range(blocking.lines_per_window), itertools.product(*steps), strict=False):
        for address in range(addresses):
            moves = [pixel * slide.pixels.strides[address] for pixel, slide in zip(pixels, slides, strict=True)]
            arguments.named["fresh", address, number] = sum(moves)
    places = [slides[number].places for number in order]
    arguments.set_lines("lines", lines, addresses)
    is_weight = [Role.WEIGHT in role for role in blocking.roles]
    of_weights = [Loop(length, tuple(map(operator.mul, strides, is_weight))) for length, strides in places]
    arguments.set_lines("weights", merged(of_weights, reorder=False), addresses)
    arguments.set_lines("places", merged(places, reorder=False), addresses)
    offsets = [
        range(0, slide.span * apart, slide.dilation * apart) for slide, apart in zip(slides, pitches, strict=False)
    ]
    dealt = [
        pixel % along.step * blocking.phase_pitch + pixel // along.step
        for pixel in range(0, along.span, along.dilation)
    ]
    arguments.named["place_offsets", "table"] = len(arguments.tables)
    rolled = order[:-1] if blocking.width > 1 else order
    arguments.tables += map(sum, itertools.product(*[[*offsets, dealt][number] for number in rolled]))
    arguments.set(line_count=points(lines), place_count=points(places), rolled_places=points(places) // blocking.width)
    elements = {str(number): pitch + MAX_LANES for role in (Role.IMAGE, Role.CENTRE) for number in terms.parts[role]}
    elements |= {str(number): points(places) * blocking.lanes for number in terms.parts[Role.WEIGHT]}
    return arguments, arguments.lay_out_scratch(elements | more_scratch, 8)


def _set_blocks(arguments: Arguments, block: _Block, width: int) -> list[int]:
    """Set the length of the blocks along each axis, with `width` along the lanes, and return how many there are."""
    numbers = []
    for number, (slide, count) in enumerate(zip(block.slides, [*block.counts[:-1], width], strict=True)):
        numbers.append(ceil_div(slide.positions.length, count))
        arguments.set(**{f"block{number}": count, f"blocks{number}": numbers[-1]})
    return numbers
