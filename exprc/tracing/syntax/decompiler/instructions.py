"""Translates the instructions of one basic block into statements, by running them on a stack of syntax trees."""

import ast

from exprc.tracing.syntax.decompiler.bytecode import VERSION, Instruction
from exprc.tracing.syntax.decompiler.expressions import translate_expression
from exprc.tracing.syntax.decompiler.stack import EXIT, NULL, Stack, Value
from exprc.tracing.syntax.decompiler.statements import translate_statement
from exprc.tracing.syntax.decompiler.trees import call, constant
from exprc.tracing.syntax.decompiler.variables import Variables

_EXHAUSTED = object()  # A `for` loop calls `next` with this default.


def translate(stack: Stack, variables: Variables, instruction: Instruction, following: Instruction | None) -> None:
    """Translate an instruction that does not branch. `following` is the next one in the same block."""
    stack.position, stack.following = instruction.position, following
    is_translated = (
        _translate_shuffle(stack, instruction)
        or variables.translate(stack, instruction)
        or translate_statement(stack, instruction)
    )
    if not is_translated:
        translate_expression(stack, instruction, variables.code)
    if instruction.next is not None:
        stack.release()


def branch_condition(stack: Stack, instruction: Instruction) -> ast.expr:
    """Return the condition on which a conditional jump is taken, and leave the stack spilled."""
    stack.position = instruction.position
    if instruction.name == "FOR_ITER":
        stack.duplicate(1)  # The iterator stays for the next trip.
        stack.push(call(next, stack.pop(), constant(_EXHAUSTED)))
        stack.duplicate(1)  # The item stays for the loop's target.
        return ast.Compare(stack.pop(), [ast.Is()], [constant(_EXHAUSTED)])
    test = stack.pop()
    stack.spill()
    if instruction.value in ("NONE", "NOT_NONE"):
        return ast.Compare(test, [ast.Is() if instruction.value == "NONE" else ast.IsNot()], [constant(None)])
    return test if instruction.value == "TRUE" else ast.UnaryOp(ast.Not(), test)


def _translate_shuffle(stack: Stack, instruction: Instruction) -> bool:
    """Translate the instruction if it only rearranges the stack, and return whether it did."""
    entries, depth = stack.entries, instruction.arg
    match instruction.name:
        case "PUSH_NULL":
            entries.append(NULL)
        case "COPY":
            stack.duplicate(depth)
        case "SWAP":
            stack.spill()
            entries[-1], entries[-depth] = entries[-depth], entries[-1]
        case "POP_TOP":
            top = entries.pop()
            if isinstance(top, Value) and not top.is_evaluated:
                stack.write(ast.Expr(top.node))
        case "BEFORE_WITH":  # The `with` statement will replace the manager on top by what `__enter__` returns.
            entries[-1:-1] = [EXIT, NULL] if VERSION >= (3, 14) else [EXIT]
        case _:
            return False
    return True
