"""Turns the instructions of one basic block into statements, by running them on a stack of syntax trees.

The expressions on the stack have not been evaluated yet, and are due from the bottom up. So before any statement is
written, they are spilled to temporaries in that order. Each temporary is deleted where CPython would drop its value.
"""

import ast
import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CellType, CodeType
from typing import Any, TypeVar

from exprc.tracing.syntax.compiling import make_function
from exprc.tracing.syntax.decompiler.bytecode import (
    NAME_STORES,
    VERSION,
    Instruction,
    Untranslatable,
    require,
    variables,
)

Node = TypeVar("Node", bound=ast.AST)

EXHAUSTED = object()
_MAX_HEIGHT = 40  # whatever walks the tree recursively must stay far from the recursion limit
_LITERALS = (int, float, complex, bool, str, bytes, type(None), type(Ellipsis), frozenset, CodeType)
_STATEMENT_ENDS = {*NAME_STORES, "POP_TOP", "POP_JUMP", "RETURN_VALUE"}
_OPERATORS = (
    *(ast.Add, ast.BitAnd, ast.FloorDiv, ast.LShift, ast.MatMult, ast.Mult, ast.Mod),
    *(ast.BitOr, ast.Pow, ast.RShift, ast.Sub, ast.Div, ast.BitXor),
)
_UNARY = {"UNARY_NEGATIVE": ast.USub, "UNARY_POSITIVE": ast.UAdd, "UNARY_INVERT": ast.Invert, "UNARY_NOT": ast.Not}
_ORDERINGS = {"<": ast.Lt, "<=": ast.LtE, "==": ast.Eq, "!=": ast.NotEq, ">": ast.Gt, ">=": ast.GtE}
_COMPARISONS = {**_ORDERINGS, "is": ast.Is, "is not": ast.IsNot, "in": ast.In, "not in": ast.NotIn}
_CONVERSIONS = (None, str, repr, ascii)
_CONVERSION_CODES = (-1, ord("s"), ord("r"), ord("a"))


@dataclass(frozen=True)
class Marker:
    """A stack entry that is no value of the program's, and so needs no temporary.

    The kinds are "null" (the absent `self` of a call), "exit" (of a `with`), "caught" (the exception in the variable
    `name`), "saved" (the outer variable `name`, hidden by the comprehension at `label`) and "unused".
    """

    kind: str
    name: str = ""
    label: int = 0


@dataclass(frozen=True)
class Value:
    """An expression on the stack, the temporaries that it reads, and the height of its tree."""

    node: ast.expr
    temporaries: frozenset[str] = frozenset()
    height: int = 0

    @property
    def is_evaluated(self) -> bool:
        return isinstance(self.node, ast.Constant) or (isinstance(self.node, ast.Name) and bool(self.temporaries))


class _Keywords(ast.expr):
    """The keyword arguments of a call with `**`. They exist only inside that call, whose name their errors give."""

    _fields = ("keywords",)
    keywords: list[ast.keyword]


Shape = tuple[Marker | None, ...]
"""The stack between blocks. The value for a None is in the temporary that `slot` names after its index."""
NULL = Marker("null")


def slot(index: int) -> str:
    return f".t{index}"


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def constant(value: Any) -> ast.Constant:
    return ast.Constant(value)


def located(node: Node, position: dict[str, int]) -> Node:
    """Gives the position to the node and those inside it, down to the ones that have their own."""
    pending: list[ast.AST] = [node]
    while pending:
        inner = pending.pop()
        if not hasattr(inner, "lineno"):
            if "lineno" in inner._attributes:
                vars(inner).update(position)
            pending.extend(ast.iter_child_nodes(inner))
    return node


def _call(function: Callable[..., Any], *arguments: ast.expr) -> ast.Call:
    return ast.Call(constant(function), list(arguments), [])


def _call_method(owner: ast.expr, name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(owner, name, ast.Load()), list(arguments), [])


def _literal(value: Any) -> ast.expr:
    if type(value) is tuple:
        return ast.Tuple(list(map(_literal, value)), ast.Load())
    if type(value) is slice:
        return _slice(map(_literal, (value.start, value.stop, value.step)))
    require(type(value) in _LITERALS, "a constant that no source can hold")
    return constant(value)


def _slice(bounds: Iterable[ast.expr]) -> ast.Slice:
    return ast.Slice(*(None if isinstance(x, ast.Constant) and x.value is None else x for x in bounds))


def _standalone(node: ast.expr) -> ast.expr:
    """The expression in a form that is valid outside a subscript or a call."""
    require(not isinstance(node, _Keywords), "a branch among the keywords that follow a **")
    if isinstance(node, ast.Slice):
        return _call(slice, *(x or constant(None) for x in (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        node.elts = [ast.fix_missing_locations(ast.copy_location(_standalone(x), x)) for x in node.elts]
    return node


def _keywords(node: ast.expr) -> list[ast.keyword]:
    """The keyword arguments that pass the mapping."""
    if isinstance(node, _Keywords):
        return node.keywords
    if isinstance(node, ast.Dict):
        names = [x.value for x in node.keys if isinstance(x, ast.Constant) and isinstance(x.value, str)]
        if len(set(names)) == len(node.keys):
            return list(map(ast.keyword, names, node.values))
    return [ast.keyword(None, node)]


def _is_same_place(first: ast.expr, second: ast.Attribute | ast.Subscript) -> bool:
    """Whether both are one attribute or item of the same temporary, which holds no matter what runs in between."""
    is_of_temporary = isinstance(second.value, ast.Name) and second.value.id.startswith(".t")
    key = second.slice if isinstance(second, ast.Subscript) else constant(None)
    has_fixed_key = isinstance(key, ast.Constant) or (isinstance(key, ast.Name) and key.id.startswith(".t"))
    return is_of_temporary and has_fixed_key and ast.unparse(first) == ast.unparse(second)


class Stack:
    """The operand stack within one basic block, and the statements written so far."""

    def __init__(self, shape: Shape) -> None:
        self.entries = [x or self.temporary(slot(index)) for index, x in enumerate(shape)]
        self.statements: list[ast.stmt] = []
        self.position: dict[str, int] = {}
        self.assigned = self._read()
        self.operands: list[Value] = []
        """What the current instruction has popped."""

    @staticmethod
    def temporary(name: str) -> Value:
        return Value(load(name), frozenset([name]))

    def new_temporary(self, index: int) -> str:
        """A free name, if possible the one in which the entry at this index would leave the block."""
        while slot(index) in self.assigned:
            index += 1
        self.assigned.add(slot(index))
        return slot(index)

    def pop(self) -> ast.expr:
        entry = self.entries.pop()
        if isinstance(entry, Marker):
            require(entry.kind == "caught", f"a use of the {entry.kind} entry as a value")
            return load(entry.name)
        self.operands.append(entry)
        return copy.copy(entry.node) if entry.is_evaluated else entry.node  # it may be on the stack twice

    def pop_many(self, count: int) -> list[ast.expr]:
        return [self.pop() for _ in range(count)][::-1]

    def push(self, node: ast.expr, height: int = 1) -> Value:
        """Pushes an expression that is made of the current operands."""
        temporaries = frozenset[str]().union(*(x.temporaries for x in self.operands))
        height += max((x.height for x in self.operands), default=0)
        value = Value(located(node, self.position), temporaries, height)
        self.entries.append(value)
        return value

    def spill(self) -> None:
        """Evaluates all that is on the stack."""
        for index, entry in enumerate(self.entries):
            if isinstance(entry, Value) and not entry.is_evaluated:
                name = self.new_temporary(index)
                self.statements.append(located(assign(name, _standalone(entry.node)), self.position))
                self.entries[index] = self.temporary(name)

    def write(self, statement: ast.stmt) -> None:
        self.spill()
        self.statements.append(located(statement, self.position))

    def release(self) -> None:
        """Ends an instruction by deleting the temporaries that nothing on the stack reads any more."""
        self.operands = []
        if dead := self.assigned - self._read():
            self.assigned -= dead
            self.statements.append(located(ast.Delete([ast.Name(x, ast.Del()) for x in sorted(dead)]), self.position))

    def leave(self, dropped: int = 0) -> tuple[list[ast.stmt], Shape]:
        """The statements that hand the spilled stack, less some entries on top, to another block, and its shape."""
        entries = self.entries[: len(self.entries) - dropped]
        values = {slot(index): x for index, x in enumerate(entries) if isinstance(x, Value)}
        moves = {name: copy.copy(x.node) for name, x in values.items() if name not in x.temporaries}
        statements: list[ast.stmt] = [assign(name, node) for name, node in moves.items()]
        if any(values[name].temporaries & moves.keys() for name in moves):  # one move would overwrite another's source
            targets = ast.Tuple([ast.Name(name, ast.Store()) for name in moves], ast.Store())
            statements = [ast.Assign([targets], ast.Tuple(list(moves.values()), ast.Load()))]
        if dead := self.assigned - values.keys():
            statements.append(ast.Delete([ast.Name(name, ast.Del()) for name in sorted(dead)]))
        return statements, tuple(x if isinstance(x, Marker) else None for x in entries)

    def _read(self) -> set[str]:
        return {name for x in self.entries if isinstance(x, Value) for name in x.temporaries}


class Translator(Stack):
    """Runs the instructions of one basic block."""

    def __init__(self, shape: Shape, code: CodeType, bound_at: dict[str, int]) -> None:
        """`bound_at` is shared by all blocks, and gets the label at which each comprehension binds its variable."""
        super().__init__(shape)
        self.code, self.bound_at = code, bound_at
        self.following: Instruction | None = None

    def run(self, instruction: Instruction, following: Instruction | None) -> None:
        """Translates an instruction that does not branch. `following` is the next one in the same block."""
        self.position, self.following = instruction.position, following
        if not (self._shuffle(instruction) or self._variable(instruction) or self._statement(instruction)):
            if (display := self._display(instruction)) is not None:
                self.push(display, height=0)  # it keeps its operands alive anyway
            else:
                self._expression(instruction)
        if instruction.next is not None:
            self.release()

    def branch(self, instruction: Instruction) -> ast.expr:
        """The condition on which a conditional jump is taken. The stack is spilled afterwards."""
        self.position = instruction.position
        if instruction.name == "FOR_ITER":
            self.spill()
            self.entries.append(self.entries[-1])
            self.push(_call(next, self.pop(), constant(EXHAUSTED)))
            self.spill()
            self.entries.append(self.entries[-1])
            return ast.Compare(self.pop(), [ast.Is()], [constant(EXHAUSTED)])
        test = self.pop()
        self.spill()
        if instruction.value in ("NONE", "NOT_NONE"):
            return ast.Compare(test, [ast.Is() if instruction.value == "NONE" else ast.IsNot()], [constant(None)])
        return test if instruction.value == "TRUE" else ast.UnaryOp(ast.Not(), test)

    def _result(self, node: ast.expr) -> None:
        """Pushes a computed value, and evaluates it now if waiting would keep a temporary alive."""
        value = self.push(node)
        is_consumed_next = self.following is not None and self.following.name in _STATEMENT_ENDS
        if (value.temporaries or value.height > _MAX_HEIGHT) and not is_consumed_next:
            self.spill()

    def _shuffle(self, instruction: Instruction) -> bool:
        """Translates the instruction if it only rearranges the stack, and says whether it did."""
        entries, arg = self.entries, instruction.arg
        match instruction.name:
            case "PUSH_NULL":
                entries.append(NULL)
            case "COPY":
                self.spill()
                entries.append(entries[-arg])
            case "SWAP":
                self.spill()
                entries[-1], entries[-arg] = entries[-arg], entries[-1]
            case "POP_TOP":
                if isinstance(top := entries.pop(), Value) and not top.is_evaluated:
                    self.write(ast.Expr(top.node))
            case "BEFORE_WITH":  # the `with` statement will replace the manager on top by what it enters
                entries[-1:-1] = [Marker("exit"), NULL] if VERSION >= (3, 14) else [Marker("exit")]
            case _:
                return False
        return True

    def _variable(self, instruction: Instruction) -> bool:
        """Translates the instruction if it concerns a variable, and says whether it did."""
        top = self.entries[-1] if self.entries else None
        match instruction.name:
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_DEREF" | "LOAD_GLOBAL":
                self.push(self._place(instruction, ast.Load()))
            case "STORE_FAST" if isinstance(top, Marker) and top.kind == "saved":
                require(top == self._hiding(instruction.value), "comprehensions that end out of order")
                self.write(ast.Assign([self._place(instruction, ast.Store())], constant(None)))
                self.entries.pop()
            case "STORE_FAST" | "STORE_DEREF" | "STORE_GLOBAL" if top == Marker("unused"):
                self.entries.pop()  # an augmented assignment has stored it
            case "STORE_FAST" | "STORE_DEREF" | "STORE_GLOBAL":
                self.write(ast.Assign([self._place(instruction, ast.Store())], self.pop()))
            case "DELETE_FAST" | "DELETE_DEREF" | "DELETE_GLOBAL":
                self.write(ast.Delete([self._place(instruction, ast.Del())]))
            case "LOAD_FAST_AND_CLEAR":
                require(instruction.value not in self.code.co_freevars, "a comprehension that hides a free variable")
                self.entries.append(Marker("saved", instruction.value, instruction.label))
            case "MAKE_CELL":
                if self._hiding(instruction.value):
                    self.write(ast.Assign([self._place(instruction, ast.Store())], _call(CellType)))
            case _:
                return False
        return True

    def _hiding(self, name: str) -> Marker | None:
        """The mark of the innermost running comprehension that has a variable of this name."""
        saved = [x for x in self.entries if isinstance(x, Marker) and x.kind == "saved" and x.name == name]
        return max(saved, key=lambda x: x.label, default=None)

    def _place(self, instruction: Instruction, context: ast.expr_context) -> ast.expr:
        """The variable that the instruction names.

        An inlined comprehension's variable gets a name of its own. If functions close over it, it holds an explicit
        cell, because each run of the comprehension needs a new one.
        """
        saved = None if instruction.name.endswith("GLOBAL") else self._hiding(instruction.value)
        if saved is None:
            return ast.Name(instruction.value, context)
        name = f".{saved.name}.{saved.label}"
        if instruction.name in NAME_STORES:
            self.bound_at[name] = min(instruction.label, self.bound_at.get(name, instruction.label))
        elif instruction.name in ("LOAD_FAST_CHECK", "LOAD_DEREF"):  # the error for an unbound one would differ
            require(self.bound_at.get(name, instruction.label) < instruction.label, "an unbound variable")
        if instruction.name.endswith("DEREF"):
            return ast.Attribute(load(name), "cell_contents", context)
        return ast.Name(name, context)

    def _statement(self, instruction: Instruction) -> bool:
        """Translates the instruction if it needs a statement, and says whether it did."""
        arg = instruction.arg
        match instruction.name:
            case "STORE_ATTR":
                self._store(ast.Attribute(self.pop(), instruction.value, ast.Store()), self.pop())
            case "DELETE_ATTR":
                self.write(ast.Delete([ast.Attribute(self.pop(), instruction.value, ast.Del())]))
            case "STORE_SUBSCR":
                value, owner, key = self.pop_many(3)
                self._store(ast.Subscript(owner, key, ast.Store()), value)
            case "DELETE_SUBSCR":
                owner, key = self.pop_many(2)
                self.write(ast.Delete([ast.Subscript(owner, key, ast.Del())]))
            case "BINARY_OP" if arg >= len(_OPERATORS):
                self._in_place(_OPERATORS[arg - len(_OPERATORS)]())
            case "UNPACK_SEQUENCE":
                self._unpack(arg, None)
            case "UNPACK_EX":
                self._unpack((arg & 0xFF) + 1 + (arg >> 8), arg & 0xFF)
            case "LIST_APPEND" | "LIST_EXTEND" | "SET_ADD" | "SET_UPDATE" | "MAP_ADD" | "DICT_UPDATE":
                self._grow(instruction.name, arg)
            case "IMPORT":
                self.write(instruction.value)
            case "RETURN_VALUE":
                self.write(ast.Return(self.pop()))
            case "RAISE_VARARGS":
                self.write(ast.Raise(*self.pop_many(arg)))
            case "RERAISE":
                require(isinstance(top := self.entries.pop(), Marker) and top.kind == "caught", "an unknown handler")
                self.write(ast.Raise())
            case "CHECK_EXC_MATCH":  # only an `except` clause matches, and rejects bad classes, as CPython does
                classes, name = self.pop(), self.new_temporary(len(self.entries))
                matches = ast.ExceptHandler(classes, None, [assign(name, constant(True))])
                fails = ast.ExceptHandler(None, None, [assign(name, constant(False))])
                self.write(ast.Try([ast.Raise()], [matches, fails], [], []))
                self.entries.append(self.temporary(name))
            case _:
                return False
        return True

    def _store(self, place: ast.Attribute | ast.Subscript, value: ast.expr) -> None:
        """If this ends `place += right`, that becomes one statement again, so that the tracer sees a counter."""
        match self.statements[-2:], value:
            case [ast.Assign([ast.Name(first)], read), ast.AugAssign(ast.Name(second)) as update], ast.Name(third):
                is_temporary = first == second == third and first in self.assigned - self._read()
                if is_temporary and _is_same_place(read, place):
                    self.assigned.remove(first)
                    whole = ast.AugAssign(ast.copy_location(place, read), update.op, update.value)
                    self.statements[-2:] = [ast.fix_missing_locations(ast.copy_location(whole, update))]
                    return
        self.write(ast.Assign([place], value))

    def _in_place(self, operator: ast.operator) -> None:
        left, right = self.pop_many(2)
        store = self.following
        if isinstance(left, ast.Name) and store and store.name in NAME_STORES and store.value == left.id:
            self.write(ast.AugAssign(ast.Name(left.id, ast.Store()), operator, right))
            self.entries.append(Marker("unused"))
            return
        if isinstance(left, ast.Name) and left.id in self.assigned - self._read():
            name = left.id
        else:
            name = self.new_temporary(len(self.entries))
            self.write(assign(name, left))
        self.write(ast.AugAssign(ast.Name(name, ast.Store()), operator, right))
        self.entries.append(self.temporary(name))

    def _unpack(self, count: int, starred: int | None) -> None:
        value = self.pop()
        names = [self.new_temporary(len(self.entries) + index) for index in range(count)]
        targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in reversed(names)]
        if starred is not None:
            targets[starred] = ast.Starred(targets[starred], ast.Store())
        self.write(ast.Assign([ast.Tuple(targets, ast.Store())], value))
        self.entries.extend(map(self.temporary, names))

    def _grow(self, name: str, depth: int) -> None:
        """Adds to a container: inside its display while that is unevaluated, and by a method call afterwards."""
        items = self.pop_many(2 if name == "MAP_ADD" else 1)
        container = self.entries[-depth]
        if depth == 1 and isinstance(container, Value) and isinstance(container.node, ast.List | ast.Set | ast.Dict):
            if isinstance(display := container.node, ast.Dict):
                display.keys.append(located(items[0], self.position) if name == "MAP_ADD" else None)
                display.values.append(located(items[-1], self.position))
            else:
                item = items[0] if name in ("LIST_APPEND", "SET_ADD") else ast.Starred(items[0], ast.Load())
                display.elts.append(located(item, self.position))
            self.push(self.pop(), height=0)
            return
        if name == "LIST_EXTEND":  # the displays raise the errors that the instructions would
            items = [ast.List([ast.Starred(items[0], ast.Load())], ast.Load())]
        elif name == "DICT_UPDATE":
            items = [ast.Dict([None], items)]
        self.spill()
        self.entries.append(self.entries[-depth])
        method = "__setitem__" if name == "MAP_ADD" else name.partition("_")[2].lower()
        self.write(ast.Expr(_call_method(self.pop(), method, *items)))

    def _display(self, instruction: Instruction) -> ast.expr | None:
        """The expression for an instruction that only gathers its operands, and None for any other."""
        arg = instruction.arg
        match instruction.name:
            case "LOAD_CONST":
                return _literal(instruction.value)
            case "LOAD_OBJECT":
                return constant(instruction.value)
            case "LOAD_METHOD":
                return ast.Attribute(self.pop(), instruction.value, ast.Load())
            case "BUILD_TUPLE":
                return ast.Tuple(self.pop_many(arg), ast.Load())
            case "BUILD_LIST":
                return ast.List(self.pop_many(arg), ast.Load())
            case "BUILD_SET":
                return ast.Set(self.pop_many(arg))
            case "BUILD_SLICE":
                return _slice(self.pop_many(arg))
            case "BUILD_MAP":
                items = self.pop_many(2 * arg)
                return ast.Dict(list(items[::2]), items[1::2])
            case "BUILD_CONST_KEY_MAP":
                return ast.Dict(list(self._pop_tuple()), self.pop_many(arg))
            case "LIST_TO_TUPLE":
                node = self.pop()
                elements = node.elts if isinstance(node, ast.List) else [ast.Starred(node, ast.Load())]
                return ast.Tuple(list(elements), ast.Load())
            case "DICT_MERGE":
                earlier, mapping = self.pop_many(2)
                merged = _Keywords()
                merged.keywords = [*_keywords(earlier), ast.keyword(None, mapping)]
                return merged
        return None

    def _pop_tuple(self) -> list[Any]:
        if not isinstance(node := self.pop(), ast.Tuple):
            raise Untranslatable("a computed tuple of names")
        return node.elts

    def _expression(self, instruction: Instruction) -> None:
        """Translates an instruction that computes a value."""
        arg = instruction.arg
        match instruction.name:
            case "LOAD_ATTR":
                self._result(ast.Attribute(self.pop(), instruction.value, ast.Load()))
            case "BINARY_SUBSCR":
                owner, key = self.pop_many(2)
                self._result(ast.Subscript(owner, key, ast.Load()))
            case "BINARY_OP":
                left, right = self.pop_many(2)
                self._result(ast.BinOp(left, _OPERATORS[arg](), right))
            case "COMPARE_OP":
                left, right = self.pop_many(2)
                self._result(ast.Compare(left, [_COMPARISONS[instruction.value]()], [right]))
            case name if name in _UNARY:
                self._result(ast.UnaryOp(_UNARY[name](), self.pop()))
            case "TO_BOOL":
                if self.following is None or self.following.name not in ("POP_JUMP", "UNARY_NOT"):
                    self._result(ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), self.pop())))
            case "GET_ITER":
                self._result(_call(iter, self.pop()))
            case "CONVERT_VALUE":
                self._result(ast.Call(constant(_CONVERSIONS[arg]), [self.pop()], []))
            case "FORMAT_VALUE":
                specification = _joined_string([self.pop()]) if arg & 4 else None
                self._result(ast.JoinedStr([ast.FormattedValue(self.pop(), _CONVERSION_CODES[arg & 3], specification)]))
            case "BUILD_STRING":
                self._result(_joined_string(self.pop_many(arg)))
            case "CALL" | "CALL_KW":
                self._plain_call(instruction)
            case "CALL_FUNCTION_EX":
                self._star_call()
            case "MAKE_FUNCTION":
                self._function(arg)
            case "YIELD_VALUE":
                self._yield()
            case "YIELD_FROM":
                self._result(ast.YieldFrom(self.pop()))
            case name:
                raise Untranslatable(name)

    def _pop_callee(self) -> list[ast.expr]:
        """The function of a call, followed by its `self` if it has one."""
        if NULL not in self.entries[-2:]:
            return self.pop_many(2)
        del self.entries[-1 if self.entries[-1] == NULL else -2]
        return [self.pop()]

    def _plain_call(self, instruction: Instruction) -> None:
        names = [x.value for x in self._pop_tuple()] if instruction.name == "CALL_KW" else []
        start = len(self.entries) - instruction.arg - 2
        if self.entries[start] == Marker("exit"):  # the `with` statement has made this call
            self.entries[start:] = [Marker("unused")]
            return
        callees = [x.node for x in self.entries[start : start + 2] if isinstance(x, Value)]
        if isinstance(callees[0], ast.Attribute) and callees[0].end_lineno != self.position["lineno"]:
            self.spill()  # or CPython would move the call to the attribute's line
        arguments = self.pop_many(instruction.arg)
        function, *arguments = [*self._pop_callee(), *arguments]
        is_super = isinstance(function, ast.Name) and function.id == "super"
        if is_super and not arguments and "super" not in variables(self.code):
            require("__class__" in self.code.co_freevars and self.code.co_argcount, "super() outside a method")
            arguments = [load("__class__"), load(self.code.co_varnames[0])]
        count = len(arguments) - len(names)
        self._result(ast.Call(function, arguments[:count], list(map(ast.keyword, names, arguments[count:]))))

    def _star_call(self) -> None:
        keywords = []
        if self.entries[-1] == NULL:
            self.entries.pop()
        else:
            keywords = _keywords(self.pop())
        packed = self.pop()
        arguments: list[ast.expr] = [ast.Starred(packed, ast.Load())]
        if isinstance(packed, ast.Tuple) and [type(x) for x in packed.elts] != [ast.Starred]:
            arguments = packed.elts  # a lone `*` would be iterated after the keywords are evaluated
        (function,) = self._pop_callee()
        self._result(ast.Call(function, arguments, keywords))

    def _function(self, flags: int) -> None:
        code: Any = self.pop()
        captured = dict(zip(code.value.co_freevars, self._pop_tuple() if flags & 8 else [], strict=True))
        optional = [ast.keyword("annotations", self.pop())] if flags & (4 | 16) else []
        kwdefaults = self.pop() if flags & 2 else constant(None)
        defaults = self.pop() if flags & 1 else constant(None)
        if own := {name: x for name, x in captured.items() if x.id != name}:
            optional.append(ast.keyword("own_cells", ast.Dict(list(map(constant, own)), list(own.values()))))
        named = ast.Tuple([x for name, x in captured.items() if name not in own], ast.Load())
        cells = ast.Lambda(ast.arguments([], [], None, [], [], None, []), named)
        self._result(ast.Call(constant(make_function), [code, cells, defaults, kwdefaults], optional))

    def _yield(self) -> None:
        value = self.pop()
        if self.operands[0].temporaries:  # the temporary must not keep the value alive while the generator waits
            self.push(ast.List([value], ast.Load()))
            self.spill()
            self.release()
            value = _call_method(self.pop(), "pop")
        self._result(ast.Yield(value))


def _joined_string(parts: list[ast.expr]) -> ast.JoinedStr:
    """The f-string that joins expressions whose values are strings."""
    values: list[ast.expr] = []
    for part in parts:
        if isinstance(part, ast.JoinedStr):
            values.extend(part.values)
        elif isinstance(part, ast.Constant):
            values.append(part)
        else:  # joining makes a plain `str` of a subclass, whose `__format__` must not run
            plain = _call_method(constant(""), "join", ast.Tuple([part, constant("")], ast.Load()))
            values.append(ast.FormattedValue(plain, -1, None))
    return ast.JoinedStr(values)
