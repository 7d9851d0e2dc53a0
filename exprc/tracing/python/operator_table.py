"""Lists Python's operators under the names of the syntax tree's classes. "Add=" stands for `+=`, and so on."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Operator(NamedTuple):
    """A binary operator, and the special methods that Python tries for it."""

    function: Callable[[Any, Any], Any]
    method: str = ""  # the left operand's
    reflected: str = ""  # the right operand's
    without_store: str = ""  # for an augmented assignment, the name of the operator that it falls back on


_ARITHMETIC = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "MatMult": "matmul",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
}
COMPARISONS = {
    "Lt": Operator(operator.lt, "__lt__", "__gt__"),
    "LtE": Operator(operator.le, "__le__", "__ge__"),
    "Gt": Operator(operator.gt, "__gt__", "__lt__"),
    "GtE": Operator(operator.ge, "__ge__", "__le__"),
    "Eq": Operator(operator.eq, "__eq__", "__eq__"),
    "NotEq": Operator(operator.ne, "__ne__", "__ne__"),
}
BINARY: dict[str, Operator] = {
    **COMPARISONS,
    "Is": Operator(operator.is_),
    "IsNot": Operator(operator.is_not),
    "In": Operator(lambda item, container: item in container),
    "NotIn": Operator(lambda item, container: item not in container),
    "divmod": Operator(divmod, "__divmod__", "__rdivmod__"),
}
for _name, _stem in _ARITHMETIC.items():
    BINARY[_name] = Operator(getattr(operator, f"__{_stem}__"), f"__{_stem}__", f"__r{_stem}__")
    BINARY[f"{_name}="] = Operator(getattr(operator, f"__i{_stem}__"), f"__i{_stem}__", without_store=_name)

UNARY: dict[str, Callable[[Any], Any]] = {
    "USub": operator.neg,
    "UAdd": operator.pos,
    "Invert": operator.invert,
    "abs": operator.abs,
}
