"""Follows the jumps of a simplified graph, and writes the statements and expressions that they come from."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import dropwhile, takewhile
from types import CodeType

from exprc.tracing.syntax.decompiler.bytecode import BINARY_OPERATORS, Instruction, Untranslatable, require, sequence
from exprc.tracing.syntax.decompiler.stack import UNUSED
from exprc.tracing.syntax.decompiler.structured.comprehensions import comprehension
from exprc.tracing.syntax.decompiler.structured.conditions import Condition, Exit, boolean, combined, negated
from exprc.tracing.syntax.decompiler.structured.flow import Flow, Place
from exprc.tracing.syntax.decompiler.structured.handlers import Graph
from exprc.tracing.syntax.decompiler.structured.operands import Operands, Slot
from exprc.tracing.syntax.decompiler.trees import constant, located

# An instruction is translated again for each guess that fails, and for each copy of code that jumps share.
_STEPS_PER_INSTRUCTION = 40
_BRANCHES = ("BRANCH", "SHORT_CIRCUIT")
_COMPOUND = ("FOR_ITER", "BEFORE_WITH", "TRY_EXCEPT", "TRY_FINALLY")
_LEAVING = (ast.Return, ast.Raise, ast.Break, ast.Continue)


class Control:
    """Control translates one code object. Most methods return the label to go on from, or None if nothing follows."""

    def __init__(
        self, code: CodeType, graph: Graph, imported: set[str], make_function: Callable[[Operands, int], None]
    ) -> None:
        self.code, self.graph, self.flow = code, graph, Flow(graph)
        self.imported, self.make_function = imported, make_function
        self.steps_left = _STEPS_PER_INSTRUCTION * len(graph)
        self.conditions: dict[tuple[int, Place], list[Condition]] = {}
        """What `_conditions_at` has found. Without it, a row of `if` statements would take exponential time."""

    def body(self) -> list[ast.stmt]:
        return _without_final_return(self._block(self.flow.entry, Place()))

    def _block(
        self, label: int | None, place: Place, slot: Slot | None = None, starts_loop: bool = False
    ) -> list[ast.stmt]:
        """Return the statements from the label to the end of the place. `slot` takes the first store."""
        stack = Operands(self.imported)
        if slot is not None:
            stack.push(slot)
        if starts_loop and label is not None:
            label = self._step(stack, self.graph[label], place)
        while label is not None and label != place.stop:
            instruction = self.graph[label]
            stack.position = instruction.position
            if label == place.head:
                stack.write(ast.Continue())
                break
            if label == place.after_loop and place.breaks is None:
                stack.write(ast.Break())
                break
            if label in self.flow.back_edges and instruction.name != "FOR_ITER":
                label = self._while(stack, label, place)
            else:
                label = self._step(stack, instruction, place)
        require(not stack.entries, "a value that no statement uses")
        return stack.statements

    def _step(self, stack: Operands, instruction: Instruction, place: Place) -> int | None:
        """Translate an instruction, or the whole construct that it starts."""
        self.steps_left -= 1
        require(self.steps_left > 0, "jumps that no nested statements make")
        stack.position = instruction.position
        match instruction.name:
            case "BRANCH" | "SHORT_CIRCUIT":
                return self._branch(stack, instruction, place)
            case "FOR_ITER":
                return self._for(stack, instruction, place)
            case "TRY_EXCEPT" | "TRY_FINALLY":
                return self._try(stack, instruction, place)
            case "RERAISE":  # A `finally` clause ends.
                pass
            case "LOAD_FAST_AND_CLEAR":
                return self._inlined_comprehension(stack, instruction, place)
            case "BEFORE_WITH":
                item = ast.withitem(stack.pop(), None)
                slot = Slot(partial(setattr, item, "optional_vars"))
                body = self._block(instruction.next, replace(place, stop=instruction.value), slot)
                stack.write(ast.With([item], body or [ast.Pass()]))
                return int(instruction.value)
            case "POP_TOP" if not stack.entries:
                self._leave_for(stack, instruction, place)
                return None
            case "POP_TOP" if isinstance(stack.peek(), Slot) and isinstance(stack.peek(2), Slot):
                # Of the two stores in `_, _ = pair`, the compiler has kept only the last.
                stack.translate(self._after_pops(instruction), self.code)
            case "BINARY_OP" if instruction.arg >= len(BINARY_OPERATORS):
                stack.operate_in_place(instruction)
                return next(x for x in sequence(self.graph, instruction.label, 6) if x.name.startswith("STORE")).next
            case "MAKE_FUNCTION":
                self.make_function(stack, instruction.arg)
            case "END":
                stack.write(ast.Return(None))
            case "RETURN_VALUE":
                stack.write(ast.Return(stack.pop()))
            case "RAISE_VARARGS":
                stack.write(_raising(stack.pop_many(instruction.arg)))
            case _:
                stack.translate(instruction, self.code)
        return instruction.next

    # Branches

    def _branch(self, stack: Operands, jump: Instruction, place: Place) -> int | None:
        first = self._tested(stack, jump)
        condition = self._extended_fully(first, place, is_statement=not stack.entries)
        if (label := self._conditional_value(stack, condition, place)) is not None:
            return label
        require(not stack.entries, "a statement in the middle of an expression")
        return self._if(stack, condition, place)

    def _tested(self, stack: Operands, jump: Instruction) -> Condition:
        """Pop the test of a jump."""
        assert jump.next is not None and jump.target is not None
        test, jumps = stack.pop(), frozenset([jump.label])
        if jump.name == "SHORT_CIRCUIT":
            kept, other = Exit(jump.target, keeps_value=True), Exit(jump.next)
            return Condition(test, kept, other, jumps) if jump.value else Condition(test, other, kept, jumps)
        if jump.value == "NONE":
            test = located(ast.Compare(test, [ast.Is()], [constant(None)]), jump.position)
        return Condition(test, Exit(jump.next), Exit(jump.target), jumps)

    def _extended(self, first: Condition, place: Place, is_statement: bool = False) -> Condition | None:
        """Return the condition together with the test that one of its exits leads to, if they share the other exit."""
        if any(way.keeps_value for way in first.exits):
            return None
        for onward, shared in (first.exits, first.exits[::-1]):
            starts_statement = onward.label == place.stop or onward.label in self.flow.back_edges
            if starts_statement or not self.flow.predecessors[onward.label] <= first.jumps:
                continue
            if (onward.label, place) not in self.conditions:
                self.conditions[onward.label, place] = list(self._conditions_at(onward.label, place))
            second: Condition | None
            for second in self.conditions[onward.label, place]:
                while second is not None and shared not in second.exits:
                    second = self._extended(second, place)
                if second is not None and not (is_statement and self._are_two_statements(first, shared, second, place)):
                    return combined(first, shared, second)
        return None

    def _are_two_statements(self, first: Condition, shared: Exit, second: Condition, place: Place) -> bool:
        """Return whether the second test is on a later line, and can be an `if` of its own without copying code."""
        other = second.leading_to(shared).if_false
        if other.keeps_value or second.test.lineno <= max(self.graph[x].position["lineno"] for x in first.jumps):
            return False
        after_shared, after_other = (self.flow.reachable(way.label, place) for way in (shared, other))
        never_meet = other.label < shared.label and after_shared.isdisjoint(after_other)
        return after_shared <= {place.stop} or shared.label in after_other or never_meet

    def _conditions_at(self, label: int | None, place: Place) -> Iterator[Condition]:
        """Yield the tests that may start at the label. Each but the last may also be inside the next one's operand."""
        stack = Operands(self.imported)
        while label is not None and not stack.statements and label != place.stop:
            instruction = self.graph[label]
            if instruction.name in _BRANCHES and len(stack.entries) == 1:
                condition = self._tested(stack, instruction)
                yield condition
                stack.position = instruction.position
                label = self._conditional_value(stack, self._extended_fully(condition, place), place)
            else:
                label = self._step_in_expression(stack, instruction, place)

    def _extended_fully(self, condition: Condition, place: Place, is_statement: bool = False) -> Condition:
        while longer := self._extended(condition, place, is_statement):
            condition = longer
        return condition

    def _conditional_value(self, stack: Operands, condition: Condition, place: Place) -> int | None:
        """Push the `and`, `or` or conditional expression that the condition starts, or return None if there is none."""
        kept = next((way for way in condition.exits if way.keeps_value), None)
        end = kept.label if kept else self.flow.meeting_point([way.label for way in condition.exits], place)
        if end is None:
            return None
        arms = []
        for way in sorted(way for way in condition.exits if way != kept):
            if (arm := self._expression(way.label, replace(place, stop=end))) is None:
                return None
            arms.append(arm)
        if kept:
            stack.push(boolean(ast.Or() if kept == condition.if_true else ast.And(), condition.test, *arms))
        else:
            stack.push(ast.IfExp(condition.leading_to(min(condition.exits)).test, *arms))
        return end

    def _expression(self, label: int | None, place: Place) -> ast.expr | None:
        """Return the one expression that lies between the label and the place's stop, or None if there is none."""
        stack = Operands(self.imported)
        while label is not None and label != place.stop and not stack.statements:
            label = self._step_in_expression(stack, self.graph[label], place)
        return stack.pop() if label is not None and len(stack.entries) == 1 and not stack.statements else None

    def _step_in_expression(self, stack: Operands, instruction: Instruction, place: Place) -> int | None:
        """Translate an instruction, or return None if it cannot be part of an expression."""
        starts_statement = instruction.name in _COMPOUND or instruction.label in self.flow.back_edges
        if starts_statement or (instruction.name == "POP_TOP" and not stack.entries):
            return None
        try:
            if instruction.name not in _BRANCHES:
                return self._step(stack, instruction, place)
            stack.position = instruction.position
            return self._conditional_value(stack, self._extended_fully(self._tested(stack, instruction), place), place)
        except (IndexError, StopIteration):  # The instruction needs an operand from before the start.
            return None

    def _if(self, stack: Operands, condition: Condition, place: Place) -> int | None:
        require(not any(way.keeps_value for way in condition.exits), "an unknown form of and or or")
        meeting = self.flow.meeting_point([way.label for way in condition.exits], place)
        inner = place if meeting is None else replace(place, stop=meeting)
        test, *exits, _ = condition.leading_to(min(condition.exits))
        body, orelse = (self._block(way.label, inner) for way in exits)
        # The arm that leaves comes first, or the shorter one if both do, so that the other can follow the statement.
        if not body or (_leaves(orelse) and (not _leaves(body) or _is_one_jump(orelse))):
            test, body, orelse = negated(test), orelse, body
        match body:
            case [ast.Assert(ast.Constant(False)) as assertion]:
                assertion.test = negated(test)
                stack.statements += [assertion, *orelse]
            case _ if _leaves(body):
                stack.write(ast.If(test, body, []))
                stack.statements += orelse
            case _:
                stack.write(ast.If(test, body or [ast.Pass()], orelse))
        return None if _leaves(stack.statements) else meeting

    # Exceptions

    def _try(self, stack: Operands, opening: Instruction, place: Place) -> int | None:
        """Translate a `try`. Its body runs on into what follows the clauses, and only their lines tell them apart."""
        assert opening.next is not None and opening.target is not None
        meeting = self.flow.meeting_point([opening.next, opening.target], place)
        if meeting is None:  # The body may always leave, while a clause falls through.
            meeting = self.flow.after_line(opening.target, opening.value, place)
        inner = place if meeting is None else replace(place, stop=meeting)
        statements, clause = self._block(opening.next, inner), self.graph[opening.target]
        body = list(takewhile(lambda statement: _first_line(statement) < clause.position["lineno"], statements))
        body, later = body or [ast.Pass()], statements[len(body) :]
        if opening.name == "TRY_FINALLY":
            stack.write(ast.Try(body, [], [], self._block(clause.label, inner) or [ast.Pass()]))
        else:
            handlers = list(self._except_clauses(clause, inner))
            orelse, later = ([], later) if all(_leaves(handler.body) for handler in handlers) else (later, [])
            stack.write(ast.Try(body, handlers, orelse, []))
        stack.statements += later
        return meeting

    def _except_clauses(self, first: Instruction, place: Place) -> Iterator[ast.ExceptHandler]:
        """Yield the clauses, from the one that starts with this instruction on."""
        while first.name != "RERAISE":
            run = sequence(self.graph, first.label, len(self.graph))
            if first.name == "POP_TOP":
                body = self._block(first.next, place)
                yield located(ast.ExceptHandler(None, None, body or [ast.Pass()]), first.position)
                return
            match, jump, binding, *_ = dropwhile(lambda x: x.name != "CHECK_EXC_MATCH", run)
            classes = self._expression(first.label, replace(place, stop=match.label))
            body = self._block(binding.next, place)
            yield located(ast.ExceptHandler(classes, binding.value, body or [ast.Pass()]), match.position)
            first = self.graph[jump.target or 0]

    # Loops

    def _while(self, stack: Operands, head: int, place: Place) -> int | None:
        after_loop = self.flow.after_while(head, place)
        body = self._block(head, self.flow.inside_loop(head, after_loop, place), starts_loop=True)
        match body:
            case [ast.If(test, [ast.Break()], []), *rest]:
                stack.write(ast.copy_location(ast.While(negated(test), rest or [ast.Pass()], []), body[0]))
            case _:
                stack.write(ast.While(constant(True), body, []))
        return after_loop

    def _for(self, stack: Operands, head: Instruction, place: Place) -> int | None:
        loop, breaks = ast.For(constant(None), stack.pop(), [], []), set[int]()
        inner = self.flow.inside_loop(head.label, head.target, place, breaks)
        loop.body = self._block(head.next, inner, Slot(partial(setattr, loop, "target"))) or [ast.Pass()]
        require(len(breaks) <= 1, "a loop with several ends")
        after_loop = breaks.pop() if breaks else head.target
        loop.orelse = self._block(head.target, replace(place, stop=after_loop))
        if stack.entries:  # The loop fills the display below it.
            stack.push(comprehension(stack.pop(), loop))
        else:
            stack.write(loop)
        return after_loop

    def _leave_for(self, stack: Operands, pop: Instruction, place: Place) -> None:
        """Write the `break`, or the `return` of a constant, for which the instruction drops a loop's iterator."""
        if place.breaks is None or pop.next != place.after_loop:
            following = self._after_pops(pop)
            if [x.name for x in sequence(self.graph, following.label, 2)] in (["END"], ["LOAD_CONST", "RETURN_VALUE"]):
                stack.statements += self._block(following.label, Place())
                return
        if place.breaks is None or pop.next is None:
            raise Untranslatable("a break outside a for loop")
        place.breaks.add(pop.next)
        stack.write(ast.Break())

    def _after_pops(self, instruction: Instruction) -> Instruction:
        while instruction.name == "POP_TOP" and instruction.next is not None:
            instruction = self.graph[instruction.next]
        return instruction

    def _inlined_comprehension(self, stack: Operands, instruction: Instruction, place: Place) -> int | None:
        """Translate a comprehension of Python 3.12 or later, from where it starts to hide variables."""
        iterable = stack.pop()
        while instruction.name != "FOR_ITER":
            if instruction.name == "LOAD_FAST_AND_CLEAR":
                stack.entries.append(UNUSED)
            elif instruction.name != "SWAP":
                stack.position = instruction.position
                stack.translate(instruction, self.code)
            instruction = self.graph[instruction.next or 0]
        stack.push(iterable)
        return self._for(stack, instruction, place)


def _raising(operands: list[ast.expr]) -> ast.stmt:
    """Return a `raise`, or an `assert False` if the class is the one that only an assertion loads as a constant."""
    match operands:
        case [ast.Constant(type())]:
            return ast.Assert(constant(False), None)
        case [ast.Call(ast.Constant(type()), [message])]:
            return ast.Assert(constant(False), message)
    return ast.Raise(*operands)


def _leaves(block: list[ast.stmt]) -> bool:
    """Return whether the block never falls through."""
    match block:
        case [*_, ast.Assert(ast.Constant(False))]:
            return True
    return bool(block) and isinstance(block[-1], _LEAVING)


def _first_line(statement: ast.stmt) -> int:
    return min(
        node.lineno for node in ast.walk(statement) if isinstance(node, ast.stmt | ast.expr) and hasattr(node, "lineno")
    )


def _is_one_jump(block: list[ast.stmt]) -> bool:
    return len(block) == 1 and isinstance(block[0], ast.Break | ast.Continue | ast.Assert)


def _without_final_return(block: list[ast.stmt]) -> list[ast.stmt]:
    """Return a function's body without the `return` that the compiler has added."""
    match block:
        case [*rest, ast.Return(None)]:
            return rest
    return block
