"""This module declares the pages of a bound array, and the functions `load<n>` and `store<n>` that reach its elements.

Elements narrower than 32 bits are packed in words, unless the profile has 16-bit storage for them.
"""

from typing import NamedTuple

from exprc.codegen_spirv.glsl.spelling import memory_type, vector_type
from exprc.codegen_spirv.variant import LANES, Binding
from exprc.ir.graph.dtypes import DType


class _Encoding(NamedTuple):
    """An encoding says how elements lie in the *items* of a GLSL buffer. In its templates, `{0}` is one item."""

    value_type: str  # A load returns this type, and a store takes it as `x`.
    item_type: str
    elements_per_item: int
    load: str  # This is an expression.
    store: str  # These are statements.
    stores_atomically: bool = False


def _encoding(dtype: DType, is_vector: bool, storage16: bool) -> _Encoding:
    element = memory_type(dtype)
    if is_vector:
        vector = vector_type(element, LANES)
        if dtype.size == 1:
            load, store = "uvec4({0}) >> uvec4(0, 8, 16, 24) & 0xffu", "{0} = x.x | x.y << 8 | x.z << 16 | x.w << 24;"
            return _Encoding(vector, "uint", LANES, load, store)
        if dtype.size == 2:
            load, store = "{0}.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu", "{0} = x.xz | x.yw << 16;"
            return _Encoding(vector, "uvec2", LANES, load, store)
        return _Encoding(vector, vector, LANES, "{0}", "{0} = x;")
    if dtype.size >= 4:
        return _Encoding(element, element, 1, "{0}", "{0} = x;")
    if dtype.size == 2 and storage16:
        return _Encoding(element, "uint16_t", 1, "uint({0})", "{0} = uint16_t(x);")
    # A store must be atomic here, because other invocations write the rest of the word.
    count, bits = 4 // dtype.size, 8 * dtype.size
    shift, mask = f"(at % {count}u * {bits}u)", f"{2**bits - 1:#x}u"
    load = f"{{0}} >> {shift} & {mask}"
    store = f"atomicAnd({{0}}, ~({mask} << {shift})); atomicOr({{0}}, x << {shift});"
    return _Encoding(element, "uint", count, load, store, stores_atomically=True)


def declare_array(
    number: int, array: Binding, dtype: DType, first_binding: int, page_bits: str, storage16: bool, aliased: bool
) -> list[str]:
    """Return the GLSL that declares the array's pages, and those of its two functions that the kernel needs.

    The pages take the bindings from `first_binding` on, and each has 2 ** `page_bits` bytes. `aliased` says that the
    same memory may be bound as another array too.
    """
    is_read = any(not access.writes for access in array.accesses)
    is_written = any(access.writes for access in array.accesses)
    encoding = _encoding(dtype, array.vector, storage16)
    if aliased or (is_written and encoding.stores_atomically):
        qualifier = "coherent "
    else:
        qualifier = "" if is_written else "readonly "
    pages = [f"array{number}"] if array.pages == 1 else [f"array{number}_page{page}" for page in range(array.pages)]
    item = "at" if encoding.elements_per_item == 1 else f"at / {encoding.elements_per_item}u"

    def on_its_page(template: str) -> str:
        """Return the lines that run a statement on the item of the element `at`, whichever page holds it."""
        if array.pages == 1:
            return "    " + template.format(f"{pages[0]}[{item}]")
        item_bits = (encoding.elements_per_item * dtype.size).bit_length() - 1
        *branches, last_branch = ["{ " + template.format(f"{page}[item]") + " }" for page in pages]
        lines = [
            f"uint page_shift = {page_bits} - {item_bits}u;",
            f"uint page = {item} >> page_shift, item = {item} - (page << page_shift);",
            *(f"if (page == {page}u) {branch} else" for page, branch in enumerate(branches)),
            last_branch,
        ]
        return "\n".join(f"    {line}" for line in lines)

    value_type, item_type = encoding.value_type, encoding.item_type
    layouts = [
        f"layout(std430, binding = {binding}) {qualifier}buffer {page.capitalize()} {{ {item_type} {page}[]; }};"
        for binding, page in enumerate(pages, first_binding)
    ]
    declarations = ["\n".join(layouts)]
    if is_read:
        body = on_its_page(f"x = {encoding.load};")
        declarations.append(f"{value_type} load{number}(uint at) {{\n    {value_type} x;\n{body}\n    return x;\n}}")
    if is_written:
        declarations.append(f"void store{number}(uint at, {value_type} x) {{\n{on_its_page(encoding.store)}\n}}")
    return declarations
