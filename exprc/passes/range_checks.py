"""Moves the checks of range and overflow out of a serial kernel's innermost loops, so that LLVM can vectorise them.

An integer that is *linear* in a loop's counter lies between its values on the first and the last trip. So if its check
passes on those two, it passes on all. Such a loop is written twice: without those checks, and as it was, for the case
that the test before it fails, as it does for a negative index or for one that is going to be out of range.
"""

from dataclasses import replace

from exprc.ir.graph.dtypes import INT64
from exprc.ir.serial.builder import SerialBuilder
from exprc.ir.serial.kernel import (
    Block,
    Body,
    Check,
    Checked,
    Compute,
    Count,
    Forever,
    If,
    Literal,
    Operand,
    Position,
    SerialKernel,
    Statement,
    Temporary,
    has_loop,
    walk,
)

_FIRST_NUMBER = 1 << 40  # This is above the number of any temporary that the kernel has.
_LINEAR_OPS = ("add", "subtract", "multiply")


def hoist_range_checks(kernel: SerialKernel) -> SerialKernel:
    """Return a kernel that does the same, and takes the same exits at the same points."""
    return replace(kernel, body=_rewritten(kernel.body, SerialBuilder(_FIRST_NUMBER)))


def _rewritten(body: Body, code: SerialBuilder) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Count) and not has_loop(statement.body):
            result += _Versions(statement, code).statements()
        elif isinstance(statement, If):
            arms = _rewritten(statement.body, code), _rewritten(statement.otherwise, code)
            result.append(If(statement.condition, *arms, statement.is_usual))
        elif isinstance(statement, Block | Forever | Count):
            result.append(replace(statement, body=_rewritten(statement.body, code)))
        else:
            result.append(statement)
    return tuple(result)


class _Versions:
    """The two versions of one innermost loop, and the test that picks between them."""

    def __init__(self, loop: Count, code: SerialBuilder) -> None:
        self._loop, self._code = loop, code
        self._inside = {getattr(statement, "target", None) for statement in walk(loop.body)} | {loop.counter}
        # This has the values on the first and the last trip, which are one and the same unless the integer is linear.
        self._ends: dict[Operand, tuple[Operand, Operand]] = {}
        self._conditions: list[Operand] = []

    def statements(self) -> list[Statement]:
        loop, code = self._loop, self._code
        with code.body() as test:
            self._ends[loop.counter] = loop.start, code("subtract", loop.stop, 1)
            unchecked = self._without_checks(loop.body)
            holds = code.all(*self._conditions)
        if not self._conditions:
            return [loop]
        return [*test, If(holds, (replace(loop, body=unchecked),), (replace(loop, is_small=True),), is_usual=True)]

    def _ends_of(self, *operands: Operand) -> list[tuple[Operand, Operand]] | None:
        """Return the operands' values on the first and the last trip, or None unless all are known before the loop."""
        ends = [self._ends.get(x) if x in self._inside else (x, x) for x in operands]
        known = [pair for pair in ends if pair]
        return known if len(known) == len(ends) else None

    def _without_checks(self, body: Body) -> Body:
        """A check inside a branch stays, since the branch is often there to skip the trips on which it would fail."""
        result: list[Statement] = []
        for statement in body:
            match statement:
                case Block(label, inner):
                    result.append(Block(label, self._without_checks(inner)))
                case Checked(target, op, operands, _) if self._follow_linear(target, op, operands):
                    result.append(Compute(target, f"exact_{op}", operands))
                case Position(_, index, length, _) if (ends := self._ends_of(index, length)) and _is_fixed(ends[1]):
                    result.append(self._position(statement, ends[0], ends[1][0]))
                case Check(condition, _) if (ends := self._ends_of(condition)) and _is_fixed(ends[0]):
                    self._conditions.append(ends[0][0])
                case Compute(target, op, operands):
                    self._follow(target, op, operands)
                    result.append(statement)
                case _:
                    result.append(statement)
        return tuple(result)

    def _follow(self, target: Temporary, op: str, operands: tuple[Operand, ...]) -> None:
        ends = self._ends_of(*operands)
        if ends and all(map(_is_fixed, ends)):
            # The test may run where the loop would not, so it must not assume that a result is in range.
            safe_op = "convert" if op == "truncate" else op.removeprefix("exact_")
            value = self._code.compute(safe_op, target.dtype, *(first for first, _ in ends))
            self._ends[target] = value, value
        elif target.dtype is INT64:
            self._follow_linear(target, op.removeprefix("exact_"), operands)

    def _follow_linear(self, target: Temporary, op: str, operands: tuple[Operand, ...]) -> bool:
        """If the result is linear, note its ends, test that neither overflows, and return True."""
        ends, code = self._ends_of(*operands), self._code
        if not ends or op not in _LINEAR_OPS or (op == "multiply" and not any(map(_is_fixed, ends))):
            return False
        on_first, on_last = zip(*ends, strict=True)
        self._ends[target] = code(op, *on_first), code(op, *on_last)
        for pair in dict.fromkeys((on_first, on_last)):
            if not all(isinstance(x, Literal) and abs(x.value) < 2**31 for x in pair):
                self._conditions.append(code("invert", code(f"{op}_overflows", *pair)))
        return True

    def _position(self, statement: Position, ends: tuple[Operand, Operand], length: Operand) -> Statement:
        code, (first, last) = self._code, ends
        if first == last:  # It may as well count from the end.
            first = last = code("where", code("less", first, 0), code("add", first, length), first)
        self._ends[statement.target] = first, last
        self._conditions += [code("below", end, length) for end in (first, last)]
        value = first if first == last else statement.index
        return Compute(statement.target, "convert", (value,))


def _is_fixed(ends: tuple[Operand, Operand]) -> bool:
    return ends[0] == ends[1]
