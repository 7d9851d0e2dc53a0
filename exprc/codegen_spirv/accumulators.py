"""Accumulation: by each invocation, with compensation for a float sum, and then across its team."""

from exprc.codegen_spirv.glsl.scope import Scope
from exprc.codegen_spirv.glsl.spelling import glsl_type, literal, spell, suffix, vector_type
from exprc.codegen_spirv.glsl.writer import LOCAL, ShaderWriter
from exprc.codegen_spirv.limits.profiles import GROUP_SIZE
from exprc.ir.graph.elementwise.op_table import identity

_SUBGROUP_OPS = {"add": "subgroupAdd", "multiply": "subgroupMul", "maximum": "subgroupMax", "minimum": "subgroupMin"}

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

# It assumes nothing of a subgroup's size, or of which invocations one holds.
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
    """A fold or product instruction."""

    def __init__(self, writer: ShaderWriter, number: int) -> None:
        op, dtype, self.operands, detail = writer.kernel.body[number]
        self._writer, self._number = writer, number
        self._op = "add" if op == "product" else detail
        self._identity = literal(identity(self._op, dtype), writer.held_as(dtype))
        self._dtype, self._type = dtype, glsl_type(dtype)
        self._compensated = self._op == "add" and dtype.kind == "f"

    def start(self) -> None:
        self._writer.line(f"{'precise ' * (self._dtype.kind == 'f')}{self._type} v{self._number} = {self._identity};")
        if self._compensated:
            pair = vector_type(self._type, 2)
            self._writer.line(f"{pair} total{self._number} = {pair}(v{self._number});")

    def add_point(self, scope: Scope) -> None:
        name, term = f"v{self._number}", [scope.get(operand) for operand in self.operands]
        value = f"({spell('multiply', self._dtype, *term)})" if len(term) == 2 else term[0]
        self._writer.line(f"{name} = {spell(self._op, self._dtype, value, name)};")

    def end_step(self) -> None:
        if self._compensated:
            number = self._number
            self._writer.line(f"total{number} = summed_{suffix(self._dtype)}(total{number}, v{number});")
            self._writer.line(f"v{number} = 0.0;")

    def finish(self, whole_group: bool) -> None:
        """Gives every member of the team the same result."""
        writer, type, name = self._writer, self._type, f"team_{self._op}_{self._dtype}"
        by_subgroups = whole_group and writer.profile.subgroups and self._dtype.size == 4
        in_subgroup = f"{_SUBGROUP_OPS[self._op]}(x)"
        if type == "float" and self._op in ("maximum", "minimum"):  # these drop a NaN
            in_subgroup += " + (subgroupMax(uint(isnan(x))) == 0u ? -0.0 : nan_f32())"
        writer.extensions += ["GL_KHR_shader_subgroup_arithmetic"] * by_subgroups
        function = (_BY_SUBGROUPS if by_subgroups else _BY_TREE).format(
            type=type,
            name=name,
            local=LOCAL,
            partials=f"partial_{type}",
            combined=spell(self._op, self._dtype, "other", "x"),
            in_subgroup=in_subgroup,
        )
        writer.declarations |= dict.fromkeys([f"shared {type} partial_{type}[{GROUP_SIZE}];", function])
        own = f"total{self._number}.x" if self._compensated else f"v{self._number}"
        writer.line(f"v{self._number} = {name}({own});")
