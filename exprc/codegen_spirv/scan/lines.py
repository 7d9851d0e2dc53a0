"""This module writes the scan form. An invocation takes one line through all of its steps, and holds its sums."""

from dataclasses import dataclass

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal, spell, suffix, vector_type
from exprc.codegen_spirv.glsl.writer import GROUP, LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.codegen_spirv.variant import Traversal
from exprc.ir.kernel.scan import scan_parts


@dataclass(frozen=True)
class ScanTraversal(Traversal):
    depth: int  # This is the number of loops over the lines.
    # A line has at most this many sums. The loop over them has this bound, so that a driver can keep them in registers.
    max_state: int

    def write(self, writer: ShaderWriter) -> None:
        kernel, parts, line = writer.kernel, scan_parts(writer.kernel), writer.line
        dtype, operands = kernel.body[parts.number].dtype, parts.operands
        scalar, zero, result = glsl_type(dtype), literal(0, writer.held_as(dtype)), f"v{parts.number}"
        # A compensated sum is a pair of the sum and its rounding error.
        is_compensated = dtype.kind == "f" and "weights" not in operands
        sum_type = vector_type(scalar, 2) if is_compensated else scalar
        each_sum = f"for (uint j = 0u; j < {self.max_state}u && j < {writer.argument('inner_count')}; j++)"

        def as_sum(value: str) -> str:
            return f"{sum_type}({value}, {zero})" if is_compensated else value

        def scope_of_sum(outer: Scope) -> Scope:
            return outer.at(writer.locate("inner", 1, "j", outer.addresses, kernel.addresses))

        line(f"uint point = ({GROUP}) * {GROUP_SIZE}u + {LOCAL};")
        line(f"if (point >= {writer.argument('point_count')}) return;")
        first = Scope(writer, writer.locate("point", self.depth, "point", writer.offsets(), kernel.addresses))
        line(f"{sum_type} sums[{self.max_state}];")
        with writer.block(each_sum):
            start = scope_of_sum(first).get(operands["start"].value)
            line(f"sums[j] = {as_sum(start)};")
        with writer.block(f"for (uint turn = 0u; turn < {writer.argument('step_count')}; turn++)"):
            index = "step_count - 1u - turn" if parts.reverse else "turn"
            step = first.at(writer.locate("step", 1, index, first.addresses, kernel.addresses))
            line(f"{scalar} {result} = {zero};")
            with writer.block(each_sum):
                scope = scope_of_sum(step)
                values = {role: scope.get(part.value) for role, part in operands.items() if role != "start"}
                if "resets" in values:
                    line(f"if ({values['resets']}) sums[j] = {as_sum(zero)};")
                term = values["terms"]
                if "factors" in values:
                    term = f"({spell('multiply', dtype, term, values['factors'])})"
                if is_compensated:
                    line(f"sums[j] = summed_{suffix(dtype)}(sums[j], {term});")
                else:
                    line(f"sums[j] = {spell('add', dtype, 'sums[j]', term)};")
                total = "sums[j].x" if is_compensated else "sums[j]"
                if "weights" in values:
                    total = spell("add", dtype, result, f"({spell('multiply', dtype, total, values['weights'])})")
                line(f"{result} = {total};")
            step.known.add(parts.number)
            step.store(kernel.stores)
