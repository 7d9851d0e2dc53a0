"""Finds where a fold's score is -inf whatever its product is, so that whole blocks need not be multiplied."""

import math

from exprc.ir.graph.dtypes import BOOL
from exprc.passes.lowering.body import Body, Term

# The ops that can pass -inf on.
_PASSING = (
    "where",
    "add",
    "subtract",
    "multiply",
    "divide",
    "minimum",
    "convert",
    "after",
)


def hidden_where(body: Body, score: Term) -> Term | None:
    """None if nowhere. -inf is a run-time value like any other, so the condition has to compare with it."""
    instructions = list(body.instructions)
    on_product: set[int] = set()
    hidden: dict[int, Term | None] = {}

    def term(number: int) -> Term:
        return Term(number, instructions[number].dtype)

    def of(number: int) -> Term | None:
        op, _, operands, _ = instructions[number]
        if op in ("load", "scalar", "log") and number not in on_product:
            return body("equal", term(number), -math.inf) if term(number).dtype.kind == "f" else None
        if op == "convert" and instructions[operands[0]].op == "scalar" and term(number).dtype.kind == "f":
            return body("equal", term(number), -math.inf)
        if op == "where" and operands[0] not in on_product and any(hidden[x] for x in operands[1:]):
            never = body.emit("literal", BOOL, (), "False")
            return body("where", term(operands[0]), *(hidden[x] or never for x in operands[1:]))
        if op in ("multiply", "divide") and number in on_product:
            score, scale = operands[:: 1 if op == "divide" or operands[0] in on_product else -1]
            if (found := hidden[score]) and scale not in on_product:
                is_usual = body("bitwise_and", body("greater", term(scale), 0), body("less", term(scale), math.inf))
                return body("bitwise_and", found, is_usual)
        if op == "minimum" and number in on_product:
            return next((hidden[x] for x in operands if x in on_product), None)
        if op in ("add", "subtract"):
            first, second = (hidden[x] for x in operands)
            if op == "subtract":
                second = (
                    body("equal", term(operands[1]), math.inf) if second and operands[1] not in on_product else None
                )
            return body("bitwise_or", first, second) if first and second else first or second
        is_float = op in ("after", "convert") and term(operands[0]).dtype.kind == term(number).dtype.kind == "f"
        return hidden[operands[0]] if is_float else None

    for number, (op, _, operands, _) in enumerate(instructions[: score.number + 1]):
        if op == "product" or not on_product.isdisjoint(operands):
            on_product.add(number)
    needed = {score.number}
    for number in reversed(range(score.number + 1)):
        op, _, operands, _ = instructions[number]
        if number in needed:
            needed.update(operands[op == "where" :] if op in _PASSING else ())
    for number in sorted(needed):
        hidden[number] = of(number)
    return hidden[score.number] if score.number in on_product else None
