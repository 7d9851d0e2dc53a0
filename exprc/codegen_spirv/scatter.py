"""This module schedules the scatter form and writes its GLSL. One invocation makes all stores to an element, in order.

With many independent points, an invocation takes one of them through all the *turns*, which are the points of the
ordered loops. With few, a whole workgroup takes each, and shares its table out by destination. A scatter whose turns
may come in any order first gets partial tables, which add independent points. No float is ever updated atomically.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.glsl import spelling
from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.limits.splitting import halves
from exprc.codegen_spirv.limits.windows import Window
from exprc.codegen_spirv.map import schedule_map
from exprc.codegen_spirv.schedule import (
    GENERAL_SERIAL_DEPTH,
    Schedule,
    ScheduleOptions,
    coalescing_order,
    loop_arguments,
    padded,
    point_loop_steps,
)
from exprc.codegen_spirv.variant import Traversal
from exprc.ir.kernel.launch import Launch, NewBuffer, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.scatter import (
    Update,
    longest_turn_loop,
    may_have_partial_tables,
    partial_table_bytes,
    update_of,
    with_partial_tables,
)
from exprc.support.sizes import ceil_div

MOST_WORKGROUPS = 1024  # Up to this many independent points get a workgroup each. It is also the most partial tables.
FEWEST_SHARED_TURNS = 4 * GROUP_SIZE  # Fewer turns than this do not earn back a workgroup's barriers.
SHORTEST_CHUNK = 16 * GROUP_SIZE  # in turns
# Partial tables have at most this many elements for each update. Filling and merging them is parallel, and so cheap.
ELEMENTS_PER_UPDATE = 2
_WORDS = GROUP_SIZE // 32  # So many words have a bit for each invocation.


@dataclass(frozen=True)
class DestinationTraversal(Traversal):
    """A workgroup takes one independent point, and evaluates a *tile* of turns at a time, one in each invocation.

    Each element of the table has an *owner* among the invocations. A turn leaves its place and its term in shared
    memory, and sets its own bit in the owner's *inbox*. Each owner then goes through its bits from the lowest up.
    """

    depth: int  # This is the number of independent loops.
    ordered_depth: int  # This is the number of loops of turns.

    def write(self, writer: ShaderWriter) -> None:
        kernel, update = writer.kernel, update_of(writer.kernel)
        assert update is not None
        dtype = writer.held_as(kernel.body[update.term].dtype)
        writer.declare(
            f"shared uint places[{GROUP_SIZE}], inboxes[{_WORDS * GROUP_SIZE}];",
            f"shared {spelling.glsl_type(dtype)} terms[{GROUP_SIZE}];",
        )
        writer.line(f"uint point = {GROUP};")
        writer.line(f"if (point >= {writer.argument('point_count')}) return;")
        addresses = writer.locate("point", self.depth, "point", writer.offsets(), kernel.addresses)
        for word in range(_WORDS):
            writer.line(f"inboxes[{word * GROUP_SIZE}u + {LOCAL}] = 0u;")
        # An owner holds its latest element in a variable until it needs another, so a repeated index costs no access.
        writer.line("bool is_holding = false;")
        writer.line("uint held_place = 0u;")
        writer.line(f"{spelling.variable_type(dtype)} held = {spelling.glsl_type(dtype)}(0);")
        with writer.block(f"for (uint tile = 0u; tile < {writer.argument('turn_count')}; tile += {GROUP_SIZE}u)"):
            writer.line("barrier();")
            with writer.block(f"if (tile + {LOCAL} < turn_count)"):
                turn = writer.locate("turn", self.ordered_depth, f"tile + {LOCAL}", addresses, kernel.addresses)
                _post_turn(writer, update, turn)
            writer.line("barrier();")
            _empty_inbox(writer, update)
        _store_held(writer, update)


def _post_turn(writer: ShaderWriter, update: Update, addresses: Addresses) -> None:
    """Write the code that evaluates one turn and tells its element's owner."""
    scope, store = Scope(writer, addresses), update.store
    scope.hoist([update.term, store.displacement, store.guard], ())
    with writer.block(f"if (v{store.guard})" if writer.kernel.body[store.guard].operands else ""):
        writer.line(f"uint place = {scope.element(store.address, store.displacement)};")
        writer.line(f"places[{LOCAL}] = place;")
        writer.line(f"terms[{LOCAL}] = {scope.get(update.term)};")
        # Multiples of the golden ratio spread any regular pattern of places evenly.
        writer.line(f"uint owner = place * 0x9e3779b1u >> {33 - GROUP_SIZE.bit_length()};")
        writer.line(f"atomicOr(inboxes[{LOCAL} / 32u * {GROUP_SIZE}u + owner], 1u << {LOCAL} % 32u);")


def _empty_inbox(writer: ShaderWriter, update: Update) -> None:
    """Write the loop in which an owner makes the updates that have been posted to it."""
    kernel = writer.kernel
    stored = writer.held_as(kernel.buffers[update.store.buffer])
    with writer.block(f"for (uint word = 0u; word < {_WORDS}u; word++)"):
        writer.line(f"uint bits = inboxes[word * {GROUP_SIZE}u + {LOCAL}];")
        writer.line(f"inboxes[word * {GROUP_SIZE}u + {LOCAL}] = 0u;")
        with writer.block("for (; bits != 0u; bits &= bits - 1u)"):
            writer.line("uint sender = word * 32u + uint(findLSB(bits));")
            writer.line("uint place = places[sender];")
            with writer.block("if (!is_holding || place != held_place)"):
                _store_held(writer, update)
                writer.line("is_holding = true;")
                writer.line("held_place = place;")
                if update.op:
                    load = f"load{writer.binding_of[kernel.body[update.load].detail[1]]}(place)"
                    writer.line(f"held = {spelling.from_memory(load, stored)};")
            dtype = writer.held_as(kernel.body[update.term].dtype)
            writer.line(f"{spelling.variable_type(dtype)} term = terms[sender];")
            writer.line(f"held = {spelling.spell(update.op, dtype, 'held', 'term') if update.op else 'term'};")


def _store_held(writer: ShaderWriter, update: Update) -> None:
    value = spelling.to_memory("held", writer.kernel.buffers[update.store.buffer])
    writer.line(f"if (is_holding) store{writer.binding_of[update.store.address]}(held_place, {value});")


def schedule_scatter(launch: Launch, windows: Sequence[Window], options: ScheduleOptions) -> Schedule:
    kernel = launch.kernel
    ordered = merged(launch.nests[0], reorder=False)[::-1]
    has_few_points = points(launch.nests[1]) <= MOST_WORKGROUPS and points(ordered) >= FEWEST_SHARED_TURNS
    if options.general:
        schedule = schedule_map(launch, windows, options, padded(kernel, ordered, GENERAL_SERIAL_DEPTH))
    elif has_few_points and options.limits.has_cheap_barriers and update_of(kernel):
        loops = coalescing_order(kernel, merged(launch.nests[1]), kernel.addresses)
        arguments = loop_arguments("point", loops) | loop_arguments("turn", ordered)
        # All the turns of a tile may go to one owner.
        steps_per_tile = point_loop_steps(kernel) + GROUP_SIZE + 2 * _WORDS + 2
        loop_steps = ceil_div(points(ordered), GROUP_SIZE) * steps_per_tile
        schedule = Schedule(DestinationTraversal(len(loops), len(ordered)), arguments, points(loops), loop_steps)
    else:
        schedule = schedule_map(launch, windows, options, ordered)
    schedule.chunks = _partial_table_count(launch, options.limits.page_bytes)
    return schedule


def _partial_table_count(launch: Launch, page_bytes: int) -> int:
    if not may_have_partial_tables(launch):
        return 1
    turns, independent = map(points, launch.nests)
    limits = (
        min(turns // SHORTEST_CHUNK, longest_turn_loop(launch)),
        MOST_WORKGROUPS // max(independent, 1),
        ELEMENTS_PER_UPDATE * turns * independent // launch.table.size,
        page_bytes // partial_table_bytes(launch),
    )
    return max(min(limits), 1)


def split_scatter(launch: Launch, chunks: int, new_buffer: NewBuffer, page_bytes: int) -> Iterable[Launch] | None:
    """Use partial tables, or else cut the turns in two. The dispatcher cuts a piece again if it is still too long."""
    if (count := _partial_table_count(launch, page_bytes)) > 1:
        return with_partial_tables(launch, count, new_buffer)
    turns = launch.nests[0]
    if points(turns) <= 1:
        return None
    outermost = next(level for level, loop in enumerate(turns) if loop.length > 1)
    return halves(launch, 0, outermost)
