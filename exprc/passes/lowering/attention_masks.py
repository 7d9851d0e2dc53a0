"""Finds where an attention score is -inf whatever its product is, so that whole blocks need not be multiplied.

The mask is a condition that reads no product. It may miss a score that is -inf, which only costs time. In a kernel,
-inf is a run-time value like any other, so the condition has to compare with it.
"""

import math

from exprc.ir.graph.dtypes import BOOL
from exprc.passes.lowering.builder import KernelBuilder, Value

# These ops can pass -inf on from an operand to their result.
_PASSING = ("where", "add", "subtract", "multiply", "divide", "minimum", "convert", "after")


def find_mask(builder: KernelBuilder, score: Value) -> Value | None:
    """Emit and return the score's mask. Return None if there is none, or if the score has no product to save."""
    finder = _MaskFinder(builder, score)
    for number in finder.sources_of(score):
        finder.masks[number] = finder.mask_of(number)
    return finder.masks[score.number] if score.number in finder.reads_product else None


class _MaskFinder:
    def __init__(self, builder: KernelBuilder, score: Value) -> None:
        self.builder = builder
        self.instructions = list(builder.instructions)[: score.number + 1]
        self.masks: dict[int, Value | None] = {}  # for each instruction, where it is known to be -inf
        self.reads_product: set[int] = set()  # the products, and all that depends on one
        for number, (op, _, operands, _) in enumerate(self.instructions):
            if op == "product" or not self.reads_product.isdisjoint(operands):
                self.reads_product.add(number)

    def sources_of(self, score: Value) -> list[int]:
        """Return the instructions whose -inf could reach the score, in order."""
        sources = {score.number}
        for number in reversed(range(score.number + 1)):
            op, _, operands, _ = self.instructions[number]
            if number in sources and op in _PASSING:
                sources.update(operands[1:] if op == "where" else operands)
        return sorted(sources)

    def mask_of(self, number: int) -> Value | None:
        """Return the mask of an instruction, from those of its operands."""
        builder, masks, reads_product = self.builder, self.masks, self.reads_product
        op, dtype, operands, _ = self.instructions[number]
        is_float = dtype.kind == "f"
        match op:
            case "load" | "scalar" | "log" if is_float and number not in reads_product:
                return builder("equal", self._value(number), -math.inf)
            case "convert" if is_float and self.instructions[operands[0]].op == "scalar":
                return builder("equal", self._value(number), -math.inf)
            case "convert" | "after" if is_float and self.instructions[operands[0]].dtype.kind == "f":
                return masks[operands[0]]
            case "where" if operands[0] not in reads_product:
                return self._mask_of_choice(*operands)
            case "multiply" if number in reads_product and operands[0] not in reads_product:
                return self._mask_of_scaled(operands[1], operands[0])
            case "multiply" | "divide" if number in reads_product:
                return self._mask_of_scaled(*operands)
            case "minimum" if number in reads_product:
                return next(masks[operand] for operand in operands if operand in reads_product)
            case "add":
                return self._either(masks[operands[0]], masks[operands[1]])
            case "subtract":
                left, right = operands
                can_compare = masks[right] and right not in reads_product
                is_infinite = builder("equal", self._value(right), math.inf) if can_compare else None
                return self._either(masks[left], is_infinite)
        return None

    def _mask_of_choice(self, condition: int, chosen: int, other: int) -> Value | None:
        first, second = self.masks[chosen], self.masks[other]
        if not (first or second):
            return None
        never = self.builder.emit("literal", BOOL, (), "False")
        return self.builder("where", self._value(condition), first or never, second or never)

    def _mask_of_scaled(self, score: int, scale: int) -> Value | None:
        """A score of -inf stays so if its scale is positive and finite."""
        builder, mask = self.builder, self.masks[score]
        if not mask or scale in self.reads_product:
            return None
        factor = self._value(scale)
        keeps_infinity = builder("bitwise_and", builder("greater", factor, 0), builder("less", factor, math.inf))
        return builder("bitwise_and", mask, keeps_infinity)

    def _either(self, first: Value | None, second: Value | None) -> Value | None:
        return self.builder("bitwise_or", first, second) if first and second else first or second

    def _value(self, number: int) -> Value:
        return Value(number, self.instructions[number].dtype)
