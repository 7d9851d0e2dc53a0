"""This module writes the reduce form. A *team* of invocations shares each row, and a workgroup holds one team or more.

A row is one point of the kept loops. The members of a team lie `spread` invocations apart. That is 1 where memory runs
along a row. Where it runs across rows, neighbouring invocations take neighbouring rows, so loads coalesce either way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from exprc.codegen_spirv.accumulators import Accumulator
from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, Addresses, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.variant import Traversal
from exprc.ir.kernel.kernel import Store, operands_of


@dataclass(frozen=True)
class ReduceTraversal(Traversal):
    row_depth: int  # This is the number of kept loops.
    swept_depth: int  # This is the number of swept loops.
    whole_group: bool  # Each team is a whole workgroup.

    @property
    def can_use_subgroups(self) -> bool:
        return self.whole_group

    def write(self, writer: ShaderWriter) -> None:
        kernel, team, spread = writer.kernel, writer.argument("team"), writer.argument("spread")
        writer.line(f"uint member = {LOCAL} / {spread} % {team};")
        writer.line(
            f"uint row = ({GROUP}) * ({GROUP_SIZE}u / team) + {LOCAL} / (spread * team) * spread + {LOCAL} % spread;"
        )
        # Invocations past the last row still have to reach every barrier.
        writer.line(f"bool has_row = row < {writer.argument('row_count')};")
        row = Scope(writer, writer.locate("row", self.row_depth, "row", writer.offsets(), kernel.addresses))
        for accumulations in kernel.sweeps:
            accumulators = [Accumulator(writer, number) for number in accumulations]
            for accumulator in accumulators:
                accumulator.start()
            with writer.block("if (has_row)"):
                self._sweep(row.at(row.addresses), accumulators, [])
            for accumulator in accumulators:
                accumulator.finish(self.whole_group)
            row.known.update(accumulations)
        if kernel.swept_stores:
            with writer.block("if (has_row)"):
                self._sweep(row.at(row.addresses), [], kernel.swept_stores)
        if kernel.kept_stores:
            with writer.block("if (has_row && member == 0u)"):
                row.store(kernel.kept_stores)

    def _sweep(self, row: Scope, accumulators: Sequence[Accumulator], stores: Sequence[Store]) -> None:
        """Write the loop in which a member feeds its share of the row to the accumulators, and makes the stores."""
        writer, kernel = row.writer, row.kernel
        roots = [operand for accumulator in accumulators for operand in accumulator.operands] + operands_of(stores)
        row.hoist(roots, kernel.swept_values)
        with writer.block(f"for (uint place = member; place < {writer.argument('swept_count')}; place += team)"):
            with row.at(self._locate_place(row, roots, stores)).each_lane(roots, stores) as point:
                for accumulator in accumulators:
                    accumulator.add_point(point)
                point.store(stores)
            for accumulator in accumulators:
                accumulator.end_iteration()

    def _locate_place(self, row: Scope, roots: list[int], stores: Sequence[Store]) -> Addresses:
        """Return the addresses at the swept point `place`. Only those that this sweep uses are moved there."""
        kernel = row.kernel
        used = kernel.addresses_of(kernel.reached(roots, row.known.__contains__), stores)
        moving = [address for address in used if kernel.swept[address]]
        return row.writer.locate("swept", self.swept_depth, "place", row.addresses, moving)
