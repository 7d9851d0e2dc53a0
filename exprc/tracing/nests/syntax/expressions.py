"""Compiles the expressions of a nest, other than calls."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Iterator, Sequence

from exprc.ir.graph.dtypes import BOOL
from exprc.ir.serial.builder import literal
from exprc.ir.serial.kernel import Operand
from exprc.tracing.nests import operations, paths
from exprc.tracing.nests.arrays.memory import settled
from exprc.tracing.nests.lists import storage, tables
from exprc.tracing.nests.nest import Frame, Nest
from exprc.tracing.nests.reads import Step
from exprc.tracing.nests.scalars import operators
from exprc.tracing.nests.scalars.conversions import as_number
from exprc.tracing.nests.values import (
    NONE,
    UNBOUND,
    Adapter,
    Either,
    Known,
    LocalFunction,
    Method,
    Number,
    Slice,
    Tuple,
    Unsupported,
    Value,
    constant_of,
    from_constant,
    integer,
)
from exprc.tracing.python.operator_table import COMPARISONS
from exprc.tracing.syntax import scopes

# The lowest 64 bits of these operators' results depend only on those of their operands.
_MODULAR = (ast.Add, ast.Sub, ast.Mult, ast.BitAnd, ast.BitOr, ast.BitXor)
_WORDS = {
    **dict.fromkeys((ast.DictComp, ast.SetComp), "a comprehension that makes a dict or a set"),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "a yield"),
    **dict.fromkeys((ast.Global, ast.Nonlocal), "a variable of another scope to assign to"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "an import"),
    ast.GeneratorExp: "a generator",
    ast.JoinedStr: "an f-string",
    ast.Try: "a try statement",
    ast.With: "a with statement",
    ast.Match: "a match statement",
}


def refusal_of(node: ast.AST) -> Unsupported:
    return Unsupported(f"it has {_WORDS.get(type(node), 'syntax that a serial kernel does not take')}")


def refuse_assignment_in(node: ast.expr) -> None:
    """Refuse a `:=` that would be lost, since Python skips the node if it resumes, or the node gets its own frame."""
    if any(isinstance(part, ast.NamedExpr) for part in scopes.own_nodes([node])):
        raise Unsupported("it has `:=` inside a call or a comprehension")


class ExpressionCompiler:
    """Compiles expressions. A method such as `_BinOp` takes the nodes of that class."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest

    def value(self, node: ast.expr) -> Value:
        compile_node = getattr(self, f"_{type(node).__name__}", None)
        if compile_node is None:
            raise refusal_of(node)
        value: Value = compile_node(node)
        return value

    def values(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Compile the items of a display or the arguments of a call, some of which may have a star."""
        values: list[Value] = []
        for node in nodes:
            values += (
                operations.items_of(self.nest, self.value(node.value))
                if isinstance(node, ast.Starred)
                else [self.value(node)]
            )
        return values

    def operate(self, name: str, *operands: Value) -> Value:
        if name in COMPARISONS and isinstance(operands[0], Tuple) and isinstance(operands[1], Tuple):
            return operations.compare_tuples(self.nest, name, operands[0], operands[1])
        return paths.for_each_type(self.nest, functools.partial(operations.operate, self.nest, name), *operands)

    def truth(self, value: Value) -> Operand:
        return as_number(paths.for_each_type(self.nest, functools.partial(operations.truth, self.nest), value)).operand

    def condition(self, node: ast.expr) -> Operand:
        """Compile an expression of which only the truth is needed."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.nest.code("invert", self.condition(operand))
            case ast.BoolOp(operator, [first, *rest]) if rest:
                is_and = isinstance(operator, ast.And)
                decided = operations.boolean(literal(not is_and, BOOL))
                arms = [lambda: operations.boolean(self.condition(ast.BoolOp(operator, rest))), lambda: decided]
                return as_number(paths.choose(self.nest, self.condition(first), *arms[:: 1 if is_and else -1])).operand
            case ast.BoolOp(_, [only]):
                return self.condition(only)
        return self.truth(self.value(node))

    # Names

    def _Name(self, node: ast.Name) -> Value:
        nest, value = self.nest, self._look_up(self.nest.frame, node.id)
        if value == UNBOUND:
            nest.give_up()
        if isinstance(value, Either) and UNBOUND in value.members:
            nest.check(nest.code("not_equal", value.tag, nest.variables.tag_of(UNBOUND)))
            members = tuple([member for member in value.members if member != UNBOUND])
            return members[0] if len(members) == 1 else Either(value.tag, members)
        return value

    def _look_up(self, frame: Frame, name: str) -> Value:
        outside = self.nest.outside
        if name in frame.definition.locals:
            return frame.variables.get(name, UNBOUND)
        if isinstance(frame.function, LocalFunction):
            return self._look_up(frame.function.parent, name)
        if isinstance(frame.function, Known):
            return from_constant(frame.function.value.__globals__.get(name, getattr(builtins, name, None)))
        if name not in frame.definition.code.co_freevars:
            return outside.read(Step.GLOBAL, outside.find(Step.NAMESPACE, frame.function), name)
        return outside.read(Step.CONTENTS, outside.find(Step.CELL, frame.function, name), name)

    def assign_name(self, name: str, value: Value) -> Value:
        frame = self.nest.frame
        if name not in frame.definition.locals:
            raise Unsupported(f"it assigns to `{name}`, which is a variable of another scope")
        frame.variables[name] = kept = self.kept(value)
        return kept

    def kept(self, value: Value) -> Value:
        """Return the value as a variable can hold it."""
        if isinstance(value, Either) and any(isinstance(member, Tuple) for member in value.members):
            return paths.for_each_type(self.nest, self.kept, value) if _has_display(value) else value
        if isinstance(value, Tuple):
            items = [*map(self.kept, value.items)]
            return storage.of_items(self.nest, items) if value.kind is list else Tuple(tuple(items))
        if isinstance(value, Adapter | Method | Slice):
            raise Unsupported("it keeps an iterator, a method or a slice in a variable")
        return self.nest.numbered(settled(self.nest, value))

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        return self.assign_name(node.target.id, self.value(node.value))

    # Displays

    def _Constant(self, node: ast.Constant) -> Value:
        return from_constant(node.value)

    def _Tuple(self, node: ast.Tuple) -> Value:
        return Tuple(tuple(self.values(node.elts)))

    def _List(self, node: ast.List) -> Value:
        return Tuple(tuple(self.values(node.elts)), list)

    def _Dict(self, node: ast.Dict) -> Value:
        keys = [key for key in node.keys if key is not None]
        if len(keys) < len(node.keys):
            raise Unsupported("it unpacks a dict with **")
        pairs = [(self.value(key), self.kept(self.value(value))) for key, value in zip(keys, node.values, strict=True)]
        return tables.new(self.nest, dict, pairs)

    def _Set(self, node: ast.Set) -> Value:
        if len(node.elts) > 2:  # CPython may then make it from a constant, which gives its items another order.
            raise Unsupported("it writes out a set of over two items")
        return tables.new(self.nest, set, [(item, NONE) for item in self.values(node.elts)])

    def _Slice(self, node: ast.Slice) -> Value:
        return Slice(*[self.value(part) if part else NONE for part in (node.lower, node.upper, node.step)])

    def _Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Value:
        if node.args.defaults or any(node.args.kw_defaults) or getattr(node, "decorator_list", None):
            raise Unsupported("it defines a function with defaults or decorators")
        self.nest.frame.definition.inner(node)
        return LocalFunction(node, self.nest.frame)

    # Operators

    def _Attribute(self, node: ast.Attribute) -> Value:
        nest = self.nest
        return paths.for_each_type(nest, lambda x: operations.attribute(nest, x, node.attr), self.value(node.value))

    def _Subscript(self, node: ast.Subscript) -> Value:
        get, first_read = functools.partial(operations.get_item, self.nest), len(self.nest.origins_read)
        item = paths.for_each_type(self.nest, get, self.value(node.value), self.value(node.slice))
        return self.remembered(node, item, first_read) if self.is_careful() else item

    def is_careful(self) -> bool:
        return self.nest.frame.statement in self.nest.findings.careful_statements

    def remembered(self, node: ast.expr, value: Value, first_read: int) -> Value:
        """Have Python take this value for the node if it resumes, and so not repeat the reads from this one on."""
        refuse_assignment_in(node)
        self.nest.frame.variables[node] = kept = self.kept(value)
        del self.nest.origins_read[first_read:]
        return kept

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return operations.boolean(self.condition(node))
        return self.operate(type(node.op).__name__, self.value(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Value:
        if isinstance(node.op, ast.BitAnd | ast.Mod) and isinstance(node.left, ast.BinOp) and _has_no_effect(node):
            return self._masked(node)
        return self.operate(type(node.op).__name__, self.value(node.left), self.value(node.right))

    def _masked(self, node: ast.BinOp) -> Value:
        """Compile `formula & mask` or `formula % modulus`, whose integers may pass 64 bits on the way."""
        leaves = {leaf: self.value(leaf) for leaf in _modular_leaves(node.left)}
        mask = self.value(node.right)
        fixed = constant_of(mask)
        is_mask = isinstance(mask, Number) and type(fixed) is int and fixed > 0
        is_mask = is_mask and (isinstance(node.op, ast.BitAnd) or fixed.bit_count() == 1)
        may_wrap = is_mask and all(
            getattr(x, "kind", None) is int or type(constant_of(x)) is int for x in leaves.values()
        )

        def compute(part: ast.expr) -> Value:
            if part in leaves:
                leaf = leaves[part]
                return integer(literal(leaf.value)) if may_wrap and isinstance(leaf, Known) else leaf
            assert isinstance(part, ast.BinOp)
            name, operands = type(part.op).__name__, [compute(part.left), compute(part.right)]
            if may_wrap:
                return operators.operate(self.nest, name, [*map(as_number, operands)], may_wrap=True)
            return self.operate(name, *operands)

        are_integers = all(getattr(x, "kind", None) is int for x in (*leaves.values(), mask))
        match node:
            case ast.BinOp(ast.BinOp(left, ast.Mult(), right), ast.Mod()) if are_integers and not may_wrap:
                operands = [as_number(each).operand for each in (compute(left), compute(right), mask)]
                return integer(operators.product_modulo(self.nest, *operands))
        return self.operate(type(node.op).__name__, compute(node.left), mask)

    def _Compare(self, node: ast.Compare) -> Value:
        def from_link(left: Value, number: int) -> Value:
            is_last = number == len(node.ops) - 1
            comparator = node.comparators[number]
            is_choice = is_last and isinstance(node.ops[number], ast.In | ast.NotIn) and isinstance(left, Number)
            right = self._choices(comparator) if is_choice else self.value(comparator)
            result = self.operate(type(node.ops[number]).__name__, left, right)
            if is_last:
                return result
            return paths.choose(self.nest, self.truth(result), lambda: from_link(right, number + 1), lambda: result)

        return from_link(self.value(node.left), 0)

    def _choices(self, node: ast.expr) -> Value:
        """Compile what a number is looked for in. A set of constants is as good as a tuple there."""
        is_fixed_set = isinstance(node, ast.Set) and all(isinstance(item, ast.Constant) for item in node.elts)
        return Tuple(tuple(self.values(node.elts))) if is_fixed_set and isinstance(node, ast.Set) else self.value(node)

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        first = self.value(node.values[0])
        if len(node.values) == 1:
            return first
        arms = [lambda: self._BoolOp(ast.BoolOp(node.op, node.values[1:])), lambda: first]
        return paths.choose(self.nest, self.truth(first), *arms[:: 1 if isinstance(node.op, ast.And) else -1])

    def _IfExp(self, node: ast.IfExp) -> Value:
        condition = self.condition(node.test)
        return paths.choose(self.nest, condition, lambda: self.value(node.body), lambda: self.value(node.orelse))


def _has_display(value: Value) -> bool:
    """Return whether the value is, or holds, a list that has only been written out."""
    inner = value.items if isinstance(value, Tuple) else value.members if isinstance(value, Either) else ()
    return (isinstance(value, Tuple) and value.kind is list) or any(map(_has_display, inner))


def _modular_leaves(node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.BinOp(left, op, right) if isinstance(op, _MODULAR):
            yield from _modular_leaves(left)
            yield from _modular_leaves(right)
        case ast.BinOp(left, ast.LShift(), ast.Constant(int(count)) as right) if 0 <= count < 64:
            yield from _modular_leaves(left)
            yield right
        case _:
            yield node


def _has_no_effect(node: ast.expr) -> bool:
    """Return whether the expression calls nothing but conversions, so that its parts may be reordered."""
    calls = [part for part in ast.walk(node) if isinstance(part, ast.Call | ast.NamedExpr)]
    return all(isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("int", "ord", "len") for call in calls)
