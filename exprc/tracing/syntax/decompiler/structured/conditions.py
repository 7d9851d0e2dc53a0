"""Combines the tests of consecutive jumps with `and`, `or` and `not`."""

import ast
from typing import NamedTuple

_OPPOSITES: dict[type, type[ast.cmpop]] = {ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In}


class Exit(NamedTuple):
    """An Exit is where a test leads."""

    label: int
    keeps_value: bool = False
    """Whether the tested value stays on the stack, as the result of an `and` or an `or`."""


class Condition(NamedTuple):
    """A Condition is a test, with where it leads and the labels of the jumps that it is made of."""

    test: ast.expr
    if_true: Exit
    if_false: Exit
    jumps: frozenset[int]

    @property
    def exits(self) -> tuple[Exit, Exit]:
        return self.if_true, self.if_false

    def leading_to(self, way: Exit) -> "Condition":
        """Return the same condition in the form that is true if it takes this exit."""
        return self if way == self.if_true else Condition(negated(self.test), self.if_false, self.if_true, self.jumps)


def combined(first: Condition, shared: Exit, second: Condition) -> Condition:
    """Return the condition for two tests, of which the first either takes the shared exit or goes on to the second."""
    decides = first.leading_to(shared).test
    if shared == second.if_true:
        test = boolean(ast.Or(), decides, second.test)
    else:
        test = boolean(ast.And(), negated(decides), second.test)
    return second._replace(test=test, jumps=first.jumps | second.jumps)


def boolean(operator: ast.boolop, left: ast.expr, right: ast.expr) -> ast.expr:
    """Return `left and right` or `left or right`, without needless brackets around the right operand."""
    rest = right.values if isinstance(right, ast.BoolOp) and type(right.op) is type(operator) else [right]
    return ast.copy_location(ast.BoolOp(operator, [left, *rest]), left)


def negated(test: ast.expr) -> ast.expr:
    """Return the opposite test, which compiles to the same test with the exits exchanged."""
    opposite: ast.expr
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPPOSITES:
            opposite = ast.Compare(left, [_OPPOSITES[type(comparison)]()], [right])
        case ast.BoolOp(operator, parts) if any(isinstance(getattr(part, "op", None), ast.Not) for part in parts):
            opposite = ast.BoolOp(ast.And() if isinstance(operator, ast.Or) else ast.Or(), [*map(negated, parts)])
        case _:
            opposite = ast.UnaryOp(ast.Not(), test)
    return ast.copy_location(opposite, test)
