"""Turns the loops that a comprehension compiles to back into that comprehension."""

import ast

from exprc.tracing.syntax.decompiler.bytecode import Untranslatable

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def comprehension(display: ast.expr | None, loop: ast.stmt) -> Comprehension:
    """Return the comprehension that fills the empty display, or a generator expression if there is none.

    The innermost statement of the loop yields the element, which for a dict is a key and a value.
    """
    clauses: list[ast.comprehension] = []
    body = [loop]
    while True:
        match body:
            case [ast.For(target, iterable, body, [])]:
                clauses.append(ast.comprehension(target, iterable, [], 0))
            case [ast.Assign([target], value), *body]:  # This is what `for target in [value]` compiles to.
                clauses.append(ast.comprehension(target, ast.List([value], ast.Load()), [], 0))
            case [ast.If(test, body, [])]:
                clauses[-1].ifs.append(test)
            case [ast.Expr(ast.Yield(ast.expr() as element))]:
                break
            case _:
                raise Untranslatable("an unknown form of comprehension")
    match display, element:
        case ast.List(), _:
            return ast.ListComp(element, clauses)
        case ast.Set(), _:
            return ast.SetComp(element, clauses)
        case ast.Dict(), ast.Tuple([key, value]):
            return ast.DictComp(key, value, clauses)
    return ast.GeneratorExp(element, clauses)
