"""Translates the instructions that need a statement: stores, unpacking, imports, returns and exceptions."""

import ast

from exprc.tracing.syntax.decompiler.bytecode import BINARY_OPERATORS, NAME_STORES, Instruction, require
from exprc.tracing.syntax.decompiler.stack import UNUSED, Marker, Stack, Value, is_temporary
from exprc.tracing.syntax.decompiler.trees import assign, call_method, constant, located

# These instructions add to a container, as does the method beside each.
_ADDING_METHODS = {
    "LIST_APPEND": "append",
    "LIST_EXTEND": "extend",
    "SET_ADD": "add",
    "SET_UPDATE": "update",
    "MAP_ADD": "__setitem__",
    "DICT_UPDATE": "update",
}


def translate_statement(stack: Stack, instruction: Instruction) -> bool:
    """Translate the instruction if it needs a statement, and return whether it did."""
    arg = instruction.arg
    match instruction.name:
        case "STORE_ATTR":
            _store(stack, ast.Attribute(stack.pop(), instruction.value, ast.Store()), stack.pop())
        case "DELETE_ATTR":
            stack.write(ast.Delete([ast.Attribute(stack.pop(), instruction.value, ast.Del())]))
        case "STORE_SUBSCR":
            value, owner, key = stack.pop_many(3)
            _store(stack, ast.Subscript(owner, key, ast.Store()), value)
        case "DELETE_SUBSCR":
            owner, key = stack.pop_many(2)
            stack.write(ast.Delete([ast.Subscript(owner, key, ast.Del())]))
        case "BINARY_OP" if arg >= len(BINARY_OPERATORS):
            _operate_in_place(stack, BINARY_OPERATORS[arg - len(BINARY_OPERATORS)]())
        case "UNPACK_SEQUENCE":
            _unpack(stack, arg, starred=None)
        case "UNPACK_EX":
            before_star, after_star = arg & 0xFF, arg >> 8
            _unpack(stack, before_star + 1 + after_star, starred=before_star)
        case name if name in _ADDING_METHODS:
            _add_to_container(stack, name, depth=arg)
        case "IMPORT":
            stack.write(instruction.value)
        case "RETURN_VALUE":
            stack.write(ast.Return(stack.pop()))
        case "RAISE_VARARGS":
            stack.write(ast.Raise(*stack.pop_many(arg)))
        case "RERAISE":
            top = stack.entries.pop()
            require(isinstance(top, Marker) and top.kind == "caught", "an unknown handler")
            stack.write(ast.Raise())
        case "CHECK_EXC_MATCH":
            _match_exception(stack)
        case _:
            return False
    return True


def _store(stack: Stack, target: ast.Attribute | ast.Subscript, value: ast.expr) -> None:
    """Write a store. If it ends `target += right`, that becomes one statement again, so the tracer sees a counter."""
    match stack.statements[-2:], value:
        case [ast.Assign([ast.Name(first)], read), ast.AugAssign(ast.Name(second)) as update], ast.Name(third):
            is_one_temporary = first == second == third and first in stack.dead_temporaries()
            if is_one_temporary and _is_same_target(read, target):
                stack.assigned.remove(first)
                whole = ast.AugAssign(ast.copy_location(target, read), update.op, update.value)
                stack.statements[-2:] = [ast.fix_missing_locations(ast.copy_location(whole, update))]
                return
    stack.write(ast.Assign([target], value))


def _is_same_target(read: ast.expr, target: ast.Attribute | ast.Subscript) -> bool:
    """Return whether both are one attribute or item of the same temporary, whatever may run between them."""
    has_fixed_key = (
        isinstance(target, ast.Attribute) or isinstance(target.slice, ast.Constant) or is_temporary(target.slice)
    )
    return is_temporary(target.value) and has_fixed_key and ast.unparse(read) == ast.unparse(target)


def _operate_in_place(stack: Stack, operator: ast.operator) -> None:
    """Translate an operator such as `+=`, which Python has only as a statement."""
    left, right = stack.pop_many(2)
    store = stack.following
    if isinstance(left, ast.Name) and store and store.name in NAME_STORES and store.value == left.id:
        stack.write(ast.AugAssign(ast.Name(left.id, ast.Store()), operator, right))
        stack.entries.append(UNUSED)
        return
    if isinstance(left, ast.Name) and left.id in stack.dead_temporaries():
        name = left.id
    else:
        name = stack.new_temporary(len(stack.entries))
        stack.write(assign(name, left))
    stack.write(ast.AugAssign(ast.Name(name, ast.Store()), operator, right))
    stack.push_temporary(name)


def _unpack(stack: Stack, count: int, starred: int | None) -> None:
    """Unpack the top entry into `count` temporaries, the first item on top. `starred` is the index of a `*` target."""
    value = stack.pop()
    names = [stack.new_temporary(len(stack.entries) + index) for index in range(count)]
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in reversed(names)]
    if starred is not None:
        targets[starred] = ast.Starred(targets[starred], ast.Store())
    stack.write(ast.Assign([ast.Tuple(targets, ast.Store())], value))
    for name in names:
        stack.push_temporary(name)


def _add_to_container(stack: Stack, name: str, depth: int) -> None:
    """Add to a container: inside its display, such as `[a, b]`, while that is unevaluated, and else by a method."""
    items = stack.pop_many(2 if name == "MAP_ADD" else 1)
    container = stack.entries[-depth]
    display = container.node if depth == 1 and isinstance(container, Value) else None
    if isinstance(display, ast.List | ast.Set | ast.Dict):
        if isinstance(display, ast.Dict):
            display.keys.append(located(items[0], stack.position) if name == "MAP_ADD" else None)
            display.values.append(located(items[-1], stack.position))
        else:
            item = items[0] if name in ("LIST_APPEND", "SET_ADD") else ast.Starred(items[0], ast.Load())
            display.elts.append(located(item, stack.position))
        stack.push(stack.pop(), height=0)  # The display now reads the items' temporaries too.
        return
    # A display around the argument raises the errors that the instruction would.
    if name == "LIST_EXTEND":
        items = [ast.List([ast.Starred(items[0], ast.Load())], ast.Load())]
    elif name == "DICT_UPDATE":
        items = [ast.Dict([None], items)]
    stack.duplicate(depth)
    stack.write(ast.Expr(call_method(stack.pop(), _ADDING_METHODS[name], *items)))


def _match_exception(stack: Stack) -> None:
    """Push whether the current exception is one of the classes on top.

    The exception is raised again for that, because only an `except` clause matches, and rejects bad classes, exactly
    as CPython does.
    """
    classes = stack.pop()
    name = stack.new_temporary(len(stack.entries))
    matches = ast.ExceptHandler(classes, None, [assign(name, constant(True))])
    fails = ast.ExceptHandler(None, None, [assign(name, constant(False))])
    stack.write(ast.Try([ast.Raise()], [matches, fails], [], []))
    stack.push_temporary(name)
