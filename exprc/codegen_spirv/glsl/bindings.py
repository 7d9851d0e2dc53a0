"""Declares an array's pages, and the functions `load<n>` and `store<n>` that reach its elements.

Elements narrower than 32 bits are packed in words, unless the profile has 16-bit storage for them.
"""

from exprc.codegen_spirv.glsl.spelling import memory_type, vector_type
from exprc.codegen_spirv.schedule import LANES, Binding
from exprc.ir.graph.dtypes import DType

FIRST_ARRAY_BINDING = 2

# By an element's bytes: what holds four of them, how that unpacks, and how they pack.
_FOUR_NARROW = {
    1: ("uint", "uvec4({0}) >> uvec4(0, 8, 16, 24) & 0xffu", "x.x | x.y << 8 | x.z << 16 | x.w << 24"),
    2: ("uvec2", "{0}.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu", "x.xz | x.yw << 16"),
}


def declare_array(
    number: int, array: Binding, dtype: DType, first: int, page_bits: str, storage16: bool, aliased: bool
) -> list[str]:
    """Its pages take the bindings from `first` on. A page has 2 ** `page_bits` bytes."""
    modes = {access.writes for access in array.accesses}
    element, bits = memory_type(dtype), 8 * dtype.size
    if array.vector:
        given, count = vector_type(element, LANES), LANES
        stored, load, packed = _FOUR_NARROW.get(dtype.size, (given, "{0}", "x"))
        store = f"{{0}} = {packed};"
    elif dtype.size >= 4:
        given, count, stored, load, store = element, 1, element, "{0}", "{0} = x;"
    elif dtype.size == 2 and storage16:
        given, count, stored, load, store = element, 1, "uint16_t", "uint({0})", "{0} = uint16_t(x);"
    else:
        # Other invocations write the rest of the word.
        given, count, stored = element, 4 // dtype.size, "uint"
        shift, mask = f"(at % {count}u * {bits}u)", f"{2**bits - 1:#x}u"
        load, store = (
            f"{{0}} >> {shift} & {mask}",
            f"atomicAnd({{0}}, ~({mask} << {shift})); atomicOr({{0}}, x << {shift});",
        )
    is_atomic = True in modes and "atomic" in store
    qualifier = "coherent " if is_atomic or aliased else "" if True in modes else "readonly "
    names = [f"array{number}" + f"_page{page}" * (array.pages > 1) for page in range(array.pages)]
    item = "at" if count == 1 else f"at / {count}u"

    def on_its_page(statement: str) -> str:
        if array.pages == 1:
            return f"    {statement.format(f'{names[0]}[{item}]')}"
        lines = [
            f"uint page_shift = {page_bits} - {(count * dtype.size).bit_length() - 1}u;",
            f"uint page = {item} >> page_shift, item = {item} - (page << page_shift);",
            *(
                f"{f'if (page == {page}u) ' * (page < array.pages - 1)}{{ {statement.format(f'{name}[item]')} }}"
                + " else" * (page < array.pages - 1)
                for page, name in enumerate(names)
            ),
        ]
        return "\n".join(f"    {line}" for line in lines)

    declarations = "\n".join(
        f"layout(std430, binding = {binding}) {qualifier}buffer {name.capitalize()} {{ {stored} {name}[]; }};"
        for binding, name in enumerate(names, first)
    )
    loading = f"{given} load{number}(uint at) {{\n    {given} x;\n{on_its_page(f'x = {load};')}\n    return x;\n}}"
    storing = f"void store{number}(uint at, {given} x) {{\n{on_its_page(store)}\n}}"
    return [declarations, *[loading] * (False in modes), *[storing] * (True in modes)]
