"""The fold form. A workgroup takes a tile of queries and of the result's columns, and walks the keys in blocks.

For each block that any of its queries sees, it multiplies the scores in registers, turns them into weights in shared
memory, and multiplies the values by those. Four invocations share each query's running maximum and sum.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from exprc.codegen_spirv import panels
from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal, spell, vector_type
from exprc.codegen_spirv.glsl.writer import LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.panels import ACROSS, BLOCK, DOWN
from exprc.codegen_spirv.schedule import (
    ENOUGH_TILES,
    GENERAL_DEPTH,
    LANES,
    Schedule,
    loop_arguments,
    padded,
    point_steps,
    scattered,
)
from exprc.codegen_spirv.tiles import locate_tile, moved
from exprc.ir.kernel.attention import attention_loops, attention_parts
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Launch, Loop, points
from exprc.ir.kernel.loop_nests import merged
from exprc.ir.kernel.matmul import Part
from exprc.support.sizes import ceil_div

HEIGHT, WIDTH = LANES * DOWN, LANES * ACROSS  # of a tile, whose width is that of a block of keys too
PITCH = WIDTH + 1
TEAM = GROUP_SIZE // HEIGHT
DEPTHS = ("depth", "other_depth")
CHUNK_KEYS = 512  # the fewest that repay a merge


@dataclass(frozen=True)
class AttentionTraversal:
    batch_depth: int

    def write(self, writer: ShaderWriter) -> None:
        _Fold(writer, self.batch_depth).write()


class _Fold:
    def __init__(self, writer: ShaderWriter, batch_depth: int) -> None:
        self.writer, self.parts = writer, attention_parts(writer.kernel)
        self.dtype = writer.held_as(writer.kernel.body[self.parts.mass].dtype)
        self.lowest, self.scalar = literal(-math.inf, self.dtype), glsl_type(self.dtype)
        self.vector = vector_type(self.scalar, LANES)
        self.matrix = locate_tile(writer, batch_depth, HEIGHT, WIDTH)

    def write(self) -> None:
        writer, scalar, line = self.writer, self.scalar, self.writer.line
        shared = f"weights[{HEIGHT * PITCH}], partials[{GROUP_SIZE}], of_row[{HEIGHT}]"
        writer.declarations |= dict.fromkeys([f"shared {scalar} {shared};", "shared uint is_visible;"])
        line(f"uint own_row = {LOCAL} / {ACROSS}u, own_column = {LOCAL} % {ACROSS}u, team_row = {LOCAL} / {TEAM}u;")
        line(f"{scalar} peak = {self.lowest}, mass = 0.0;")
        line(f"{self.vector} totals[] = {self.vector}[]({', '.join([f'{self.vector}(0)'] * LANES)});")
        with writer.block(
            f"for (uint first_key = 0u; first_key < {writer.argument('key_count')}; first_key += {WIDTH}u)"
        ):
            if self.parts.hidden:
                self._skip_if_hidden(self.parts.hidden)
            self._score()
            self._weigh()
            if self.parts.factor:
                self._apply_factors(self.parts.factor)
            if self.parts.values:
                self._add_values(self.parts.values)
        self._finish()

    @contextmanager
    def _each_cell(self, name: str) -> Iterator[None]:
        """An invocation's 4×4 cells of the tile: `row`, and `key` or `column`, at `slot` of the weights."""
        with self.writer.block(f"for (uint cell = 0u; cell < {LANES**2}u; cell++)"):
            self.writer.line(f"uint down = own_row + cell / {LANES}u * {DOWN}u;")
            self.writer.line(
                f"uint across = own_column + cell % {LANES}u * {ACROSS}u, slot = down * {PITCH}u + across;"
            )
            self.writer.line(f"uint row = first_row + down, {name} = first_{name} + across;")
            yield

    @contextmanager
    def _inside(self, name: str, addresses: list[int]) -> Iterator[Addresses]:
        argument = self.writer.argument
        with self.writer.block(f"if (row < {argument('row_count')} && {name} < {argument(f'{name}_count')})"):
            yield moved(self.writer, self.matrix, addresses, row="row", **{name: name})

    def _skip_if_hidden(self, hidden: Part) -> None:
        line = self.writer.line
        line("barrier();")
        line(f"if ({LOCAL} == 0u) is_visible = 0u;")
        line("barrier();")
        with self._each_cell("key"), self._inside("key", hidden.addresses) as addresses:
            line(f"if (!{Scope(self.writer, addresses).get(hidden.value)}) {{ atomicOr(is_visible, 1u); break; }}")
        line("barrier();")
        line("if (is_visible == 0u) continue;")

    def _score(self) -> None:
        writer, parts, line = self.writer, self.parts, self.writer.line
        for n, product in enumerate(parts.products):
            depth = DEPTHS[n]
            line(f"{self.vector} products{n}[{LANES}];")
            with writer.block(""):
                panels.declare_sums(writer, self.vector, LANES)
                with writer.block(
                    f"for (uint start = 0u; start < {writer.argument(depth + '_count')}; start += {BLOCK}u)"
                ):
                    panels.fill(writer, "row", LANES, self.matrix, product.of_rows, depth=depth)
                    panels.fill(writer, "column", LANES, self.matrix, product.of_keys, "key", depth)
                    panels.multiply(writer, self.vector, LANES)
                for row in range(LANES):
                    line(f"products{n}[{row}] = sum{row}_0;")
        with self._each_cell("key"):
            line(f"weights[slot] = {self.lowest};")
            with self._inside("key", parts.score.addresses) as addresses:
                line(f"weights[slot] = {self._with_products(addresses).get(parts.score.value)};")
        line("barrier();")

    def _with_products(self, addresses: Addresses) -> Scope:
        for n, product in enumerate(self.parts.products):
            self.writer.line(f"{self.scalar} v{product.number} = products{n}[cell / {LANES}u][cell % {LANES}u];")
        return Scope(self.writer, addresses, [product.number for product in self.parts.products])

    def _apply_factors(self, factor: Part) -> None:
        """Weights may now be negative, so a masked key's becomes 0."""
        line = self.writer.line
        with self._each_cell("key"):
            line(f"{self.scalar} weight = weights[slot];")
            line("weights[slot] = 0.0;")
            with self._inside("key", factor.addresses) as addresses, self.writer.block("if (!(weight < 0.0))"):
                line(f"weights[slot] = weight * {self._with_products(addresses).get(factor.value)};")
        line("barrier();")

    def _across_team(self, op: str, name: str) -> None:
        line = self.writer.line
        line(f"partials[{LOCAL}] = {name};")
        line("barrier();")
        line(f"{name} = partials[team_row * {TEAM}u];")
        for member in range(1, TEAM):
            line(f"{name} = {spell(op, self.dtype, f'partials[team_row * {TEAM}u + {member}u]', name)};")

    def _weigh(self) -> None:
        """A masked key's weight becomes -1, to tell it from one that has underflowed."""
        writer, scalar, line = self.writer, self.scalar, self.writer.line
        first = f"team_row * {PITCH}u + {LOCAL} % {TEAM}u"
        own = f"for (uint slot = {first}, n = 0u; n < {WIDTH // TEAM}u; n++, slot += {TEAM}u)"
        line(f"{scalar} raised = peak, added = 0.0;")
        line(f"{own} raised = {spell('maximum', self.dtype, 'weights[slot]', 'raised')};")
        self._across_team("maximum", "raised")
        line(f"{scalar} shift = isinf(raised) && raised < 0.0 ? 0.0 : raised;")
        line(f"{scalar} factor = {spell('exp', self.dtype, '(peak - shift)')};")
        with writer.block(own):
            line(f"{scalar} score = weights[slot], weight = {spell('exp', self.dtype, '(score - shift)')};")
            line("weights[slot] = isinf(score) && score < 0.0 ? -1.0 : weight;")
            line("added += weight;")
        line("mass = mass * factor + added;")
        line("peak = raised;")
        line(f"if ({LOCAL} % {TEAM}u == 0u) of_row[team_row] = factor;")
        line("barrier();")

    def _add_values(self, values: Part) -> None:
        writer, line, masked = self.writer, self.writer.line, "== 0.0" if self.parts.factor else "< 0.0"
        line(f"{self.vector} {', '.join(f'block{row} = {self.vector}(0)' for row in range(LANES))};")
        with writer.block(
            f"for (uint start = first_key; start < min(first_key + {WIDTH}u, key_count); start += {BLOCK}u)"
        ):
            panels.fill(writer, "column", LANES, self.matrix, values, depth="key")
            line("barrier();")
            with writer.block(f"for (uint k = 0u; k < {BLOCK}u; k++)"):
                line(f"{self.vector} values = {panels.quad(self.vector, 'column', LANES, 0)};")
                for row in range(LANES):
                    slot = f"(own_row + {row * DOWN}u) * {PITCH}u + start - first_key + k"
                    line(f"{self.scalar} weight{row} = weights[{slot}];")
                    line(f"if (!(weight{row} {masked})) block{row} += weight{row} * values;")
            line("barrier();")
        for row in range(LANES):
            line(f"totals[{row}] = totals[{row}] * of_row[own_row + {row * DOWN}u] + block{row};")

    def _finish(self) -> None:
        writer, parts, line = self.writer, self.parts, self.writer.line
        line("barrier();")
        self._across_team("add", "mass")
        line(f"if ({LOCAL} % {TEAM}u == 0u) {{ weights[team_row] = peak; of_row[team_row] = mass; }}")
        line("barrier();")
        totals = {parts.peak: "weights[down]", parts.mass: "of_row[down]"}
        if parts.weighted is not None:
            totals[parts.weighted] = f"totals[cell / {LANES}u][cell % {LANES}u]"
        with self._each_cell("column"), self._inside("column", parts.epilogue) as addresses:
            for number, total in totals.items():
                line(f"{self.scalar} v{number} = {total};")
            Scope(writer, addresses, totals).store(writer.kernel.stores)


def _block_steps(kernel: Kernel, depths: list[Loop]) -> int:
    """The most loop iterations that an invocation spends on a block of keys."""
    parts = attention_parts(kernel)

    def point(part: Part | None) -> int:
        return 1 + point_steps(kernel, tuple(kernel.reached([part.value] if part else [], kernel.is_accumulated)))

    def panels_of(length: int, *operands: Part | None) -> int:
        return (ceil_div(length, BLOCK) + 1) * (3 * LANES * max(map(point, operands)) + BLOCK + 4)

    scores = sum(panels_of(depth.length, x.of_rows, x.of_keys) for depth, x in zip(depths, parts.products, strict=True))
    cells = LANES**2 * sum(map(point, (parts.hidden, parts.score, parts.factor)))
    return scores + cells + panels_of(WIDTH, parts.values) + WIDTH


def schedule_attention(launch: Launch, general: bool) -> Schedule:
    kernel, parts = launch.kernel, attention_parts(launch.kernel)
    rows, columns, depths, keys = attention_loops(launch)
    batch = padded(kernel, merged(launch.nests[0])[::-1], GENERAL_DEPTH if general else 2)
    down, across = ceil_div(rows.length, HEIGHT), ceil_div(columns.length, WIDTH)
    count = points(batch) * down * across
    arguments = loop_arguments("batch", batch) | {"tile_count": count, "tiles_down": down, "tiles_across": across}
    for name, loop in (("row", rows), ("column", columns), ("key", keys)):
        arguments |= loop_arguments(name, [loop])
    for depth, product, along in zip(DEPTHS, parts.products, depths, strict=False):
        arguments |= loop_arguments(depth, [along])
        for name, (_, addresses), loop in (("rows", product.of_rows, rows), ("keys", product.of_keys, keys)):
            arguments[f"{name}_run_along_{depth}"] = scattered(kernel, along, addresses) < scattered(
                kernel, loop, addresses
            )
    if values := parts.values:
        arguments["columns_run_along_key"] = scattered(kernel, keys, values.addresses) < scattered(
            kernel, columns, values.addresses
        )
    steps = ceil_div(keys.length, WIDTH) * _block_steps(kernel, depths) + LANES**2 * (point_steps(kernel) + 2)
    chunks = 1 if general else max(min(keys.length // CHUNK_KEYS, ENOUGH_TILES // count), 1)
    return Schedule(AttentionTraversal(len(batch)), arguments, count, steps, chunks=chunks)
