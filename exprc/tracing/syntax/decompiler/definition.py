"""Turns the code object of a function that has no usable source into an equivalent syntax tree.

Branches and loops are not recovered. Each basic block becomes `if .block == label:`, and ends by setting `.block` to
its successor. Only `try` and `with` become real statements, around the blocks that the exception table gives them, so
that CPython itself keeps `sys.exc_info()`, `__context__` and tracebacks as they were.
"""

import ast
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType

from exprc.tracing.syntax.decompiler.bytecode import (
    VERSION,
    Handler,
    Instruction,
    Untranslatable,
    read,
    require,
    variables,
)
from exprc.tracing.syntax.decompiler.instructions import (
    Marker,
    Shape,
    Translator,
    assign,
    constant,
    load,
    located,
    slot,
)
from exprc.tracing.syntax.source import parse

_BLOCK = ".block"
_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec"}
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_NESTING = 16  # CPython compiles 20 nested blocks; a generator takes one, and matching an exception two


def decompile(code: CodeType) -> ast.FunctionDef | None:
    """A definition that behaves as the code does, or None if there is no exact one.

    The definition is for `compile_function`: its constants may be any objects, and its names need not be identifiers.
    """
    try:
        return _definition(code)
    except Untranslatable:
        return None


def _definition(code: CodeType) -> ast.FunctionDef:
    require(sys.implementation.name == "cpython" and (3, 11) <= VERSION <= (3, 14), "an unknown version of Python")
    require(code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _ASYNCHRONOUS, "not a plain function")
    require(list(code.co_freevars) == sorted(code.co_freevars), "a closure in another order than the compiler's")
    graph = read(code)
    global_names = {x.value for x in graph.values() if x.name.endswith("_GLOBAL")}
    require(not global_names & _FRAME_READERS, "a function that would see the temporaries")
    body = _ControlFlow(code, graph).statements()

    declarations: list[ast.stmt] = [ast.Nonlocal(list(code.co_freevars))] if code.co_freevars else []
    stored = {x.value for x in graph.values() if x.name in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    if declared := stored | _imported_globals(code, graph):
        declarations.append(ast.Global(sorted(declared)))
    parameters = _parameters(code)
    if unreachable := _lost_with_dead_code(code, parameters, body, global_names):
        declarations.append(ast.If(constant(False), unreachable, []))
    definition = parse("def function(): pass").body[0]  # it has whichever fields this version needs
    assert isinstance(definition, ast.FunctionDef)
    position = {"lineno": code.co_firstlineno, "end_lineno": code.co_firstlineno, "col_offset": 0, "end_col_offset": 0}
    vars(definition).update(position, name=".function", args=located(parameters, position))
    definition.body = [located(x, position) for x in [*declarations, *body]]
    return definition


def _imported_globals(code: CodeType, graph: dict[int, Instruction]) -> set[str]:
    aliases = (alias for x in graph.values() if x.name == "IMPORT" for alias in x.value.names)
    return {_bound_name(x) for x in aliases} - variables(code)


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _parameters(code: CodeType) -> ast.arguments:
    names = (ast.arg(name) for name in code.co_varnames)
    positional_only = [next(names) for _ in range(code.co_posonlyargcount)]
    positional = [next(names) for _ in range(code.co_argcount - code.co_posonlyargcount)]
    keyword_only = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = next(names) if code.co_flags & inspect.CO_VARARGS else None
    double_star = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else None
    return ast.arguments(positional_only, positional, star, keyword_only, [None] * len(keyword_only), double_star, [])


def _lost_with_dead_code(
    code: CodeType, parameters: ast.arguments, body: list[ast.stmt], global_names: set[str]
) -> list[ast.stmt]:
    """Statements that never run, but make a variable local or the function a generator, as the source did."""
    nodes = [x for tree in [parameters, *body] for x in ast.walk(tree)]
    bound = _stored_names(body) | {x.arg for x in nodes if isinstance(x, ast.arg)}
    bound |= {_bound_name(x) for x in nodes if isinstance(x, ast.alias)}
    used = {x.id for x in nodes if isinstance(x, ast.Name)} - global_names
    unbound = (used & {*code.co_varnames, *code.co_cellvars}) - bound
    statements: list[ast.stmt] = [assign(name, constant(None)) for name in sorted(unbound)]
    if code.co_flags & inspect.CO_GENERATOR and not any(isinstance(x, ast.Yield | ast.YieldFrom) for x in nodes):
        statements.append(ast.Expr(ast.Yield()))
    return statements


def _stored_names(statements: list[ast.stmt]) -> set[str]:
    nodes = (x for statement in statements for x in ast.walk(statement))
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


@dataclass(eq=False)
class _Region:
    """The blocks whose exceptions go to one handler.

    Its kind is "function", "try" or "with" for the body of one of those, "except" for all the clauses or the `finally`
    of a "try", or "named" for the body of an `except ... as name`.
    """

    kind: str
    parent: "_Region | None" = None
    handler: Handler = field(default=Handler(0, 0))
    resume: int = 0
    """The block that runs once a "try" has caught an exception, or a "with" has suppressed one."""
    clauses: "_Region | None" = None
    shape: Shape = ()
    """The part of the stack that survives an exception."""
    entered_by: Instruction | None = None
    """The instruction that enters a "with"."""

    def outwards(self) -> Iterator["_Region"]:
        region: _Region | None = self
        while region is not None:
            yield region
            region = region.parent


@dataclass
class _Block:
    region: _Region
    shape: Shape
    statements: list[ast.stmt] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)


class _ControlFlow:
    """Translates the blocks that can be reached, and lays them out inside the statements for their regions."""

    def __init__(self, code: CodeType, graph: dict[int, Instruction]) -> None:
        self.code, self.graph = code, graph
        self.root = _Region("function")
        self.regions: dict[int, _Region] = {}
        self.blocks: dict[int, _Block] = {}
        self.untranslated: list[int] = []
        self.bound_at: dict[str, int] = {}
        self.entry = next(iter(graph))
        # The jump back from a `yield from` that was thrown into is never translated, so it must not split a block.
        links = (label for x in graph.values() if x.name != "CLEANUP_THROW" for label in (x.next, x.target))
        self.predecessors = Counter([self.entry, *links])

    def statements(self) -> list[ast.stmt]:
        self._reach(self.entry, ())
        while self.untranslated:
            self._translate(self.untranslated.pop())
        first = self.blocks[self.entry]
        if first.region is self.root and self.predecessors[self.entry] == 1:
            del self.blocks[self.entry]
            return [*first.statements, *self._layout(self.root, 0)]
        return [assign(_BLOCK, constant(self.entry)), *self._layout(self.root, 0)]

    def _sequence(self, label: int | None, count: int) -> list[Instruction]:
        """The instructions that run from the label if no jump is taken, up to the count."""
        instructions: list[Instruction] = []
        while label is not None and len(instructions) < count:
            instructions.append(self.graph[label])
            label = instructions[-1].next
        return instructions

    def _region(self, handler: Handler | None) -> _Region:
        if handler is None:
            return self.root
        if handler.label not in self.regions:
            self.regions[handler.label] = self._recognise(handler)
        return self.regions[handler.label]

    def _recognise(self, handler: Handler) -> _Region:
        """The region for a handler, judged by the instructions that the compiler starts each kind with."""
        start = self._sequence(handler.label, 4)
        outer = self._region(start[0].handler)
        match [x.name for x in start]:
            case ["PUSH_EXC_INFO", "WITH_EXCEPT_START", *_]:
                jump = next(x for x in start if x.name == "POP_JUMP")
                return _Region("with", outer.parent, handler, resume=self._sequence(jump.target, 3)[2].label)
            case ["PUSH_EXC_INFO", *_] if outer.kind == "except":
                return _Region("try", outer.parent, handler, resume=start[1].label, clauses=outer)
            case ["COPY", "POP_TOP", "RERAISE"]:
                return _Region("except", outer, handler)
            case ["LOAD_CONST", store, delete, "RERAISE"] if store.startswith("STORE") and delete.startswith("DELETE"):
                return _Region("named", outer, handler)
            case ["STOPITERATION_ERROR", "RERAISE"]:
                return outer  # the new generator gets the same handler
        # What remains restores the variables that a comprehension has hidden, which renaming has made needless.
        names = {x.name for x in self._sequence(handler.label, len(self.graph))}
        require(names <= {"SWAP", "POP_TOP", "STORE_FAST", "RERAISE"}, "an unknown handler")
        return outer

    def _reach(self, label: int, shape: Shape) -> None:
        """Notes that the block is entered with this stack, and that the handlers around it can be reached too."""
        if label in self.blocks:
            require(self.blocks[label].shape == shape, "a block that is entered with different stacks")
            return
        block = self.blocks[label] = _Block(self._region(self.graph[label].handler), shape)
        self.untranslated.append(label)
        for region in block.region.outwards():
            if region.kind in ("try", "with"):
                require(len(shape) >= region.handler.depth, "a handler that needs more than the stack holds")
                region.shape = shape[: region.handler.depth]
                caught = [Marker("caught", _exception_name(region))] if region.kind == "try" else []
                self._reach(region.resume, (*region.shape, Marker("unused"), *caught))

    def _translate(self, label: int) -> None:
        block, instruction = self.blocks[label], self.graph[label]
        translator = Translator(block.shape, self.code, self.bound_at)
        block.statements = translator.statements
        while instruction.target is None:
            following = self._continuation(instruction, block.region)
            translator.run(instruction, following)
            if following is None:
                break
            instruction = following
        if instruction.next is None:
            return
        if instruction.target is None:
            translator.spill()
            ending = self._jump(block, instruction, instruction.next, *translator.leave())
        else:
            test = translator.branch(instruction)
            # From 3.12, instructions after the loop pop the iterator and the place of its item.
            dropped = 2 if instruction.name == "FOR_ITER" and VERSION == (3, 11) else 0
            taken = self._jump(block, instruction, instruction.target, *translator.leave(dropped))
            ending = [ast.If(test, taken, self._jump(block, instruction, instruction.next, *translator.leave()))]
        block.statements.extend(located(x, instruction.position) for x in ending)

    def _continuation(self, instruction: Instruction, region: _Region) -> Instruction | None:
        """The next instruction, if it belongs to the same basic block."""
        if instruction.next is None or self.predecessors[instruction.next] > 1:
            return None
        following = self.graph[instruction.next]
        return following if self._region(following.handler) is region else None

    def _jump(
        self, block: _Block, last: Instruction, label: int, moves: list[ast.stmt], shape: Shape
    ) -> list[ast.stmt]:
        """The statements that lead from a block's last instruction to the label."""
        self._reach(label, shape)
        block.successors.append(label)
        inside = set(block.region.outwards())
        entered = [x for x in self.blocks[label].region.outwards() if x not in inside and x.kind in ("with", "except")]
        expected = ["with"] if last.name == "BEFORE_WITH" else []
        require([x.kind for x in entered] == expected, "a jump into the middle of a with or an except")
        for region in entered:
            require(region.entered_by is None, "a with that has two entrances")
            region.entered_by = last
            self.blocks[label].successors.append(region.resume)
        return [*moves, assign(_BLOCK, constant(label))]

    def _labels(self, region: _Region) -> list[int]:
        return sorted(label for label, block in self.blocks.items() if region in block.region.outwards())

    def _layout(self, region: _Region, nesting: int) -> list[ast.stmt]:
        """Statements that run the region's blocks until `.block` names one outside it."""
        require(nesting <= _MAX_NESTING, "too many nested statements")
        inner = [x for x in dict.fromkeys(self.regions.values()) if x.parent is region and x.kind != "except"]
        pieces: list[tuple[int | _Region, list[list[int]]]] = [
            (label, [[label]]) for label, block in self.blocks.items() if block.region is region
        ]
        pieces += [(x, [self._labels(x), self._labels(x.clauses) if x.clauses else []]) for x in inner]
        pieces = sorted((x for x in pieces if x[1][0]), key=lambda x: x[1][0][0])

        # A jump within one part of an inner statement is that statement's own affair.
        homes = {label: (index, part[0]) for index, (_, parts) in enumerate(pieces) for part in parts for label in part}
        loop_ends: dict[int, int] = {}
        for label, home in homes.items():
            for goal in (homes[x] for x in self.blocks[label].successors if x in homes):
                if goal[0] <= home[0] and (goal != home or self.blocks[label].region is region):
                    loop_ends[goal[0]] = max(loop_ends.get(goal[0], 0), home[0])

        statements: list[ast.stmt] = []
        for span, is_loop in _spans(len(pieces), loop_ends):
            body = [self._guarded(pieces[index][0], nesting + is_loop) for index in span]
            if is_loop:
                labels = [label for label, home in homes.items() if home[0] in span]
                body = [located(ast.While(_is_at(labels), body, []), self.graph[labels[0]].position)]
            statements += body
        return statements

    def _guarded(self, piece: int | _Region, nesting: int) -> ast.stmt:
        """The statement that runs a block or a whole region if `.block` names it."""
        if isinstance(piece, int):
            return located(ast.If(_is_at([piece]), self.blocks[piece].statements, []), self.graph[piece].position)
        labels, body = self._labels(piece), self._layout(piece, nesting + 1)
        position = self.graph[labels[0]].position
        if piece.kind == "named":
            name = self._sequence(piece.handler.label, 2)[1].value
            unbind = [assign(name, constant(None)), ast.Delete([ast.Name(name, ast.Del())]), ast.Raise()]
            unbinding = ast.Try(body, [ast.ExceptHandler(None, None, unbind)], [], [])
            return located(ast.If(_is_at(labels), [unbinding], []), position)
        recovery = [*_cleared(body, piece.shape), assign(_BLOCK, constant(piece.resume))]
        if piece.clauses is not None:
            clauses = [*recovery, *self._layout(piece.clauses, nesting + 2)]
            handler = ast.ExceptHandler(constant(BaseException), _exception_name(piece), clauses)
            return located(ast.If(_is_at(labels), [ast.Try(body, [handler], [], [])], []), position)
        assert piece.entered_by is not None
        manager = slot(piece.handler.depth)
        statement = ast.With([ast.withitem(load(manager), ast.Name(manager, ast.Store()))], body)
        suppressed = ast.If(_is_at(labels), recovery, [])  # only an exception leaves `.block` inside the region
        return located(ast.If(_is_at(labels), [statement, suppressed], []), piece.entered_by.position)


def _spans(count: int, loop_ends: dict[int, int]) -> Iterator[tuple[range, bool]]:
    """Splits the indices up to `count` into loops and single ones. Loops that overlap become one."""
    start = 0
    while start < count:
        end, index = start, start
        while index <= end:
            end, index = max(end, loop_ends.get(index, 0)), index + 1
        yield range(start, end + 1), start in loop_ends
        start = end + 1


def _is_at(labels: Iterable[int]) -> ast.expr:
    values: list[ast.expr] = [constant(label) for label in labels]
    if len(values) == 1:
        return ast.Compare(load(_BLOCK), [ast.Eq()], values)
    return ast.Compare(load(_BLOCK), [ast.In()], [ast.Tuple(values, ast.Load())])


def _exception_name(region: _Region) -> str:
    return f".exception{region.handler.label}"


def _cleared(body: list[ast.stmt], shape: Shape) -> list[ast.stmt]:
    """Statements that drop whatever temporaries an exception in the body may have left behind."""
    kept = {_BLOCK, *(slot(index) for index, entry in enumerate(shape) if entry is None)}
    return [assign(name, constant(None)) for name in sorted(_stored_names(body) - kept) if name.startswith(".")]
