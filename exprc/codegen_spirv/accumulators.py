"""This module writes one accumulation of a reduction: first within each invocation, and then across its team.

`reduce/teams.py` says what a team is, and asks for the arguments `team` and `spread` that the code here reads.
"""

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal, spell, suffix, variable_type, vector_type
from exprc.codegen_spirv.glsl.writer import LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.ir.graph.elementwise.op_table import identity

_SUBGROUP_OPS = {"add": "subgroupAdd", "multiply": "subgroupMul", "maximum": "subgroupMax", "minimum": "subgroupMin"}

# Each template is a function that combines the `x` of all the members of a team, and returns the result to each.
_BY_TREE = """\
{type} {name}({type} x) {{
    if (team == 1u) return x;
    uint slot = {local}, member = slot / spread % team;
    {partials}[slot] = x;
    for (uint width = team / 2u; width > 0u; width /= 2u) {{
        barrier();
        if (member < width) {{
            {type} other = {partials}[slot + width * spread];
            x = {combined};
            {partials}[slot] = x;
        }}
    }}
    barrier();
    x = {partials}[slot - member * spread];
    barrier();
    return x;
}}"""

# The team must be a whole workgroup here. Nothing is assumed of a subgroup's size, or of which invocations one holds.
_BY_SUBGROUPS = """\
{type} {name}({type} x) {{
    x = {in_subgroup};
    if (subgroupElect()) {partials}[gl_SubgroupID] = x;
    barrier();
    x = {partials}[0];
    for (uint k = 1u; k < gl_NumSubgroups; k++) {{
        {type} other = {partials}[k];
        x = {combined};
    }}
    barrier();
    return x;
}}"""


class Accumulator:
    """An accumulator writes the code of one reduce or product instruction. Its methods are called in their order here.

    A sum of floats adds the points of one iteration plainly, and adds that to a total with compensation.
    """

    def __init__(self, writer: ShaderWriter, number: int) -> None:
        op, dtype, self.operands, detail = writer.kernel.body[number]
        self._writer, self._number = writer, number
        self._op = "add" if op == "product" else detail
        self._identity = literal(identity(self._op, dtype), writer.held_as(dtype))
        self._dtype, self._type = dtype, glsl_type(dtype)
        self._compensated = self._op == "add" and dtype.kind == "f"

    def start(self) -> None:
        self._writer.line(f"{variable_type(self._dtype)} v{self._number} = {self._identity};")
        if self._compensated:
            pair = vector_type(self._type, 2)
            self._writer.line(f"{pair} total{self._number} = {pair}(v{self._number});")

    def add_point(self, scope: Scope) -> None:
        name, factors = f"v{self._number}", [scope.get(operand) for operand in self.operands]
        value = f"({spell('multiply', self._dtype, *factors)})" if len(factors) == 2 else factors[0]
        self._writer.line(f"{name} = {spell(self._op, self._dtype, value, name)};")

    def end_iteration(self) -> None:
        if self._compensated:
            number = self._number
            self._writer.line(f"total{number} = summed_{suffix(self._dtype)}(total{number}, v{number});")
            self._writer.line(f"v{number} = 0.0;")

    def finish(self, whole_group: bool) -> None:
        """Combine the results of the team's members, and leave the same value in each member's variable."""
        writer, type, name = self._writer, self._type, f"team_{self._op}_{self._dtype}"
        by_subgroups = whole_group and writer.profile.subgroups and self._dtype.size == 4
        in_subgroup = f"{_SUBGROUP_OPS[self._op]}(x)"
        if type == "float" and self._op in ("maximum", "minimum"):  # The subgroup forms of these drop a NaN.
            in_subgroup += " + (subgroupMax(uint(isnan(x))) == 0u ? -0.0 : nan_f32())"
        if by_subgroups:
            writer.extensions.append("GL_KHR_shader_subgroup_arithmetic")
        function = (_BY_SUBGROUPS if by_subgroups else _BY_TREE).format(
            type=type,
            name=name,
            local=LOCAL,
            partials=f"partial_{type}",
            combined=spell(self._op, self._dtype, "other", "x"),
            in_subgroup=in_subgroup,
        )
        writer.declare(f"shared {type} partial_{type}[{GROUP_SIZE}];", function)
        own = f"total{self._number}.x" if self._compensated else f"v{self._number}"
        writer.line(f"v{self._number} = {name}({own});")
