"""Translates the instructions that load, store and delete variables.

From Python 3.12 a comprehension is inlined into its function, where it saves and restores the variables that it hides.
The translation gives each variable of such a comprehension a name of its own, so that nothing has to be restored.
"""

import ast
from types import CellType, CodeType

from exprc.tracing.syntax.decompiler.bytecode import NAME_STORES, Instruction, require
from exprc.tracing.syntax.decompiler.stack import UNUSED, Marker, Stack
from exprc.tracing.syntax.decompiler.trees import call, constant, load


class Variables:
    """Variables translates the variables of one function, and is shared by all of its blocks."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self._first_stores: dict[str, int] = {}  # This has the label that first binds each comprehension's variable.

    def translate(self, stack: Stack, instruction: Instruction) -> bool:
        """Translate the instruction if it concerns a variable, and return whether it did."""
        top = stack.entries[-1] if stack.entries else None
        match instruction.name:
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_DEREF" | "LOAD_GLOBAL":
                stack.push(self._variable(stack, instruction, ast.Load()))
            case "STORE_FAST" if isinstance(top, Marker) and top.kind == "saved":  # A comprehension ends.
                require(top == _innermost_saved(stack, instruction.value), "comprehensions that end out of order")
                stack.write(ast.Assign([self._variable(stack, instruction, ast.Store())], constant(None)))
                stack.entries.pop()
            case "STORE_FAST" | "STORE_DEREF" | "STORE_GLOBAL" if top == UNUSED:
                stack.entries.pop()  # An augmented assignment has made this store already.
            case "STORE_FAST" | "STORE_DEREF" | "STORE_GLOBAL":
                stack.write(ast.Assign([self._variable(stack, instruction, ast.Store())], stack.pop()))
            case "DELETE_FAST" | "DELETE_DEREF" | "DELETE_GLOBAL":
                stack.write(ast.Delete([self._variable(stack, instruction, ast.Del())]))
            case "LOAD_FAST_AND_CLEAR":  # A comprehension starts.
                require(instruction.value not in self.code.co_freevars, "a comprehension that hides a free variable")
                stack.entries.append(Marker("saved", instruction.value, instruction.label))
            case "MAKE_CELL":  # The compiler makes the function's own cells again.
                if _innermost_saved(stack, instruction.value):
                    stack.write(ast.Assign([self._variable(stack, instruction, ast.Store())], call(CellType)))
            case _:
                return False
        return True

    def _variable(self, stack: Stack, instruction: Instruction, context: ast.expr_context) -> ast.expr:
        """Return the variable that the instruction names.

        If functions close over the variable of a comprehension, it holds an explicit cell, because each run of the
        comprehension needs a new one.
        """
        saved = None if instruction.name.endswith("GLOBAL") else _innermost_saved(stack, instruction.value)
        if saved is None:
            return ast.Name(instruction.value, context)
        name = f".{saved.name}.{saved.label}"
        first_store = self._first_stores.get(name, instruction.label)
        if instruction.name in NAME_STORES:
            self._first_stores[name] = min(instruction.label, first_store)
        elif instruction.name in ("LOAD_FAST_CHECK", "LOAD_DEREF"):
            require(first_store < instruction.label, "an unbound variable")  # Its error would differ.
        if instruction.name.endswith("DEREF"):
            return ast.Attribute(load(name), "cell_contents", context)
        return ast.Name(name, context)


def _innermost_saved(stack: Stack, name: str) -> Marker | None:
    """Return the marker of the innermost running comprehension that has a variable of this name."""
    saved = [x for x in stack.entries if isinstance(x, Marker) and x.kind == "saved" and x.name == name]
    return max(saved, key=lambda marker: marker.label, default=None)
