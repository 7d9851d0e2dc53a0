"""This module writes the attention form as a tiled online softmax.

A workgroup takes a tile of queries (rows) and of the result's columns, and walks the keys in blocks. For each block
that any of its queries sees, it multiplies the scores in registers, turns them into weights in shared memory, and
multiplies the values by those. A *team* of four invocations shares each query's running maximum and sum.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal, spell, vector_type
from exprc.codegen_spirv.glsl.writer import LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.matmul import panels
from exprc.codegen_spirv.matmul.panels import ACROSS, BLOCK, DOWN
from exprc.codegen_spirv.matmul.tiling import locate_in_matrix, locate_tile
from exprc.codegen_spirv.variant import LANES, Traversal
from exprc.ir.kernel.attention import attention_parts
from exprc.ir.kernel.matmul import Part

HEIGHT, WIDTH = LANES * DOWN, LANES * ACROSS  # This is the size of a tile. A block has `WIDTH` keys too.
PITCH = WIDTH + 1  # The rows of the weights lie this far apart in shared memory.
TEAM = GROUP_SIZE // HEIGHT
DEPTH_NAMES = ("depth", "other_depth")  # The arguments for the depth of each product have these names.


@dataclass(frozen=True)
class AttentionTraversal(Traversal):
    batch_depth: int  # This is the number of batch loops.

    def write(self, writer: ShaderWriter) -> None:
        _AttentionWriter(writer, self.batch_depth).write()


class _AttentionWriter:
    """This writes one shader, in which the invocations exchange values through three shared arrays.

    `weights` holds a block's scores and then its weights. `partials` has a value from each invocation for its team to
    combine. `of_row` has, for each query, the factor by which a block rescales the sums before it.
    """

    def __init__(self, writer: ShaderWriter, batch_depth: int) -> None:
        self.writer, self.parts = writer, attention_parts(writer.kernel)
        self.dtype = writer.held_as(writer.kernel.body[self.parts.mass].dtype)
        self.lowest, self.scalar = literal(-math.inf, self.dtype), glsl_type(self.dtype)
        self.vector = vector_type(self.scalar, LANES)
        self.matrix = locate_tile(writer, batch_depth, HEIGHT, WIDTH)

    def write(self) -> None:
        writer, scalar, line = self.writer, self.scalar, self.writer.line
        shared = f"weights[{HEIGHT * PITCH}], partials[{GROUP_SIZE}], of_row[{HEIGHT}]"
        writer.declare(f"shared {scalar} {shared};", "shared uint is_visible;")
        line(f"uint own_row = {LOCAL} / {ACROSS}u, own_column = {LOCAL} % {ACROSS}u, team_row = {LOCAL} / {TEAM}u;")
        line(f"{scalar} peak = {self.lowest}, mass = 0.0;")
        zeros = ", ".join([f"{self.vector}(0)"] * LANES)
        line(f"{self.vector} totals[] = {self.vector}[]({zeros});")
        key_count = writer.argument("key_count")
        with writer.block(f"for (uint first_key = 0u; first_key < {key_count}; first_key += {WIDTH}u)"):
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
        """Loop over an invocation's 4×4 cells of the tile. `name` is "key" or "column", whichever runs across it.

        The body sees `row`, a variable called `name`, and the cell's `slot` in the weights.
        """
        with self.writer.block(f"for (uint cell = 0u; cell < {LANES**2}u; cell++)"):
            self.writer.line(f"uint down = own_row + cell / {LANES}u * {DOWN}u;")
            self.writer.line(
                f"uint across = own_column + cell % {LANES}u * {ACROSS}u, slot = down * {PITCH}u + across;"
            )
            self.writer.line(f"uint row = first_row + down, {name} = first_{name} + across;")
            yield

    @contextmanager
    def _inside(self, name: str, addresses: list[int]) -> Iterator[Addresses]:
        """Run the body only if the cell is inside the matrix, and yield these addresses at that cell."""
        argument = self.writer.argument
        with self.writer.block(f"if (row < {argument('row_count')} && {name} < {argument(f'{name}_count')})"):
            yield locate_in_matrix(self.writer, self.matrix, addresses, {"row": "row", name: name})

    def _skip_if_hidden(self, hidden: Part) -> None:
        """Go on to the next block if the mask hides every key of this one from every query of the tile."""
        line = self.writer.line
        line("barrier();")
        line(f"if ({LOCAL} == 0u) is_visible = 0u;")
        line("barrier();")
        with self._each_cell("key"), self._inside("key", hidden.addresses) as addresses:
            line(f"if (!{Scope(self.writer, addresses).get(hidden.value)}) {{ atomicOr(is_visible, 1u); break; }}")
        line("barrier();")
        line("if (is_visible == 0u) continue;")

    def _score(self) -> None:
        """Multiply the block's products, and put its scores in `weights`. A cell past an edge gets -inf."""
        writer, parts, line = self.writer, self.parts, self.writer.line
        for n, product in enumerate(parts.products):
            depth = DEPTH_NAMES[n]
            line(f"{self.vector} products{n}[{LANES}];")
            with writer.block(""):
                panels.declare_sums(writer, self.vector, LANES)
                depth_count = writer.argument(f"{depth}_count")
                with writer.block(f"for (uint start = 0u; start < {depth_count}; start += {BLOCK}u)"):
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
        """Return a scope at the current cell, in which the products have their values."""
        for n, product in enumerate(self.parts.products):
            self.writer.line(f"{self.scalar} v{product.number} = products{n}[cell / {LANES}u][cell % {LANES}u];")
        return Scope(self.writer, addresses, [product.number for product in self.parts.products])

    def _apply_factors(self, factor: Part) -> None:
        """Multiply each weight by its factor. A weight may then be negative, so a masked key is marked by 0 instead."""
        line = self.writer.line
        with self._each_cell("key"):
            line(f"{self.scalar} weight = weights[slot];")
            line("weights[slot] = 0.0;")
            with self._inside("key", factor.addresses) as addresses, self.writer.block("if (!(weight < 0.0))"):
                line(f"weights[slot] = weight * {self._with_products(addresses).get(factor.value)};")
        line("barrier();")

    def _across_team(self, op: str, name: str) -> None:
        """Combine the variable `name` of all the members of a team with `op`, and give each member the result."""
        line = self.writer.line
        line(f"partials[{LOCAL}] = {name};")
        line("barrier();")
        line(f"{name} = partials[team_row * {TEAM}u];")
        for member in range(1, TEAM):
            line(f"{name} = {spell(op, self.dtype, f'partials[team_row * {TEAM}u + {member}u]', name)};")

    def _weigh(self) -> None:
        """Raise each query's peak, turn its scores into weights, and add those to each member's share of its mass.

        A masked key's weight becomes -1, to tell it from one that has underflowed.
        """
        writer, scalar, line = self.writer, self.scalar, self.writer.line
        first = f"team_row * {PITCH}u + {LOCAL} % {TEAM}u"
        each_own_slot = f"for (uint slot = {first}, n = 0u; n < {WIDTH // TEAM}u; n++, slot += {TEAM}u)"
        line(f"{scalar} raised = peak, added = 0.0;")
        line(f"{each_own_slot} raised = {spell('maximum', self.dtype, 'weights[slot]', 'raised')};")
        self._across_team("maximum", "raised")
        line(f"{scalar} shift = isinf(raised) && raised < 0.0 ? 0.0 : raised;")
        line(f"{scalar} factor = {spell('exp', self.dtype, '(peak - shift)')};")
        with writer.block(each_own_slot):
            line(f"{scalar} score = weights[slot], weight = {spell('exp', self.dtype, '(score - shift)')};")
            line("weights[slot] = isinf(score) && score < 0.0 ? -1.0 : weight;")
            line("added += weight;")
        line("mass = mass * factor + added;")
        line("peak = raised;")
        line(f"if ({LOCAL} % {TEAM}u == 0u) of_row[team_row] = factor;")
        line("barrier();")

    def _add_values(self, values: Part) -> None:
        """Rescale the totals and add the block's weighted values. A masked key is skipped, as its value may be NaN."""
        writer, line = self.writer, self.writer.line
        masked = "== 0.0" if self.parts.factor else "< 0.0"
        sums = ", ".join(f"block{row} = {self.vector}(0)" for row in range(LANES))
        line(f"{self.vector} {sums};")
        end = f"min(first_key + {WIDTH}u, key_count)"
        with writer.block(f"for (uint start = first_key; start < {end}; start += {BLOCK}u)"):
            panels.fill(writer, "column", LANES, self.matrix, values, depth="key")
            line("barrier();")
            with writer.block(f"for (uint k = 0u; k < {BLOCK}u; k++)"):
                line(f"{self.vector} values = {panels.read_vector(self.vector, 'column', LANES, 0)};")
                for row in range(LANES):
                    slot = f"(own_row + {row * DOWN}u) * {PITCH}u + start - first_key + k"
                    line(f"{self.scalar} weight{row} = weights[{slot}];")
                    line(f"if (!(weight{row} {masked})) block{row} += weight{row} * values;")
            line("barrier();")
        for row in range(LANES):
            line(f"totals[{row}] = totals[{row}] * of_row[own_row + {row * DOWN}u] + block{row};")

    def _finish(self) -> None:
        """Pass each query's peak and mass from its team to its cells, through shared memory, and run the epilogue."""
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
