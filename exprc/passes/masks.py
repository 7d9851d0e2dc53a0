"""Finds where a fold's score is -inf whatever its product is, so that whole blocks need not be multiplied."""

import math

from exprc.ir.dtypes import BOOL
from exprc.passes.body import Body, Term


def hidden_where(body: Body, score: Term) -> Term | None:
    """None if nowhere. -inf is a run-time value like any other, so the condition has to compare with it."""
    instructions = list(body.instructions)
    on_product: set[int] = set()
    hidden: dict[int, Term | None] = {}

    def term(number: int) -> Term:
        return Term(number, instructions[number].dtype)

    def of(number: int) -> Term | None:
        op, _, operands, _ = instructions[number]
        is_given = op == "load" or (op == "convert" and instructions[operands[0]].op == "scalar") or op == "scalar"
        if is_given:
            return body("equal", term(number), -math.inf)
        if op == "where" and operands[0] not in on_product and any(hidden[x] for x in operands[1:]):
            never = body.emit("literal", BOOL, (), "False")
            return body("where", term(operands[0]), *(hidden[x] or never for x in operands[1:]))
        if op == "add" and (terms := [found for x in operands if (found := hidden[x])]):
            return body("bitwise_or", *terms) if len(terms) == 2 else terms[0]
        return hidden[operands[0]] if op in ("subtract", "after") else None

    for number, (op, _, operands, _) in enumerate(instructions[: score.number + 1]):
        if op == "product" or not on_product.isdisjoint(operands):
            on_product.add(number)
    needed = {score.number}
    for number in reversed(range(score.number + 1)):
        op, _, operands, _ = instructions[number]
        if number in needed:
            needed.update(
                {"where": operands[1:], "add": operands, "subtract": operands[:1], "after": operands[:1]}.get(op, ())
            )
    for number in sorted(needed):
        hidden[number] = of(number)
    return hidden[score.number] if score.number in on_product else None
