"""Compiles the statements of a nest, other than loops.

Python resumes from the start of a statement, so each one takes all its exits before its first write.
"""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Iterator

from exprc.ir.serial.builder import FALSE, literal
from exprc.ir.serial.kernel import Literal
from exprc.ir.serial.recipes import Recipe
from exprc.tracing.nests import operations, paths
from exprc.tracing.nests.arrays import formulas, indexing
from exprc.tracing.nests.arrays.memory import materialised, settled
from exprc.tracing.nests.boxing import Boxes, tuple_of
from exprc.tracing.nests.library import lists
from exprc.tracing.nests.lists import storage
from exprc.tracing.nests.lists.copies import as_list
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.syntax.calls import CallCompiler
from exprc.tracing.nests.syntax.expressions import refusal_of
from exprc.tracing.nests.values import (
    NONE,
    UNBOUND,
    Array,
    Formula,
    List,
    Outside,
    Table,
    Tuple,
    Unsupported,
    Value,
)
from exprc.tracing.nests.variables import members_of

# The first call waits for LLVM, which takes about a second for a nest of this many statements, counted on every pass.
MAX_STATEMENTS = 3000


class StatementCompiler(CallCompiler):
    """Compiles statements. A method such as `_Assign` takes the nodes of that class."""

    _statement_count = 0

    def block(self, statements: list[ast.stmt]) -> None:
        nest, frame = self.nest, self.nest.frame
        for position, statement in enumerate(statements):
            frame.path.append((statements, position))
            try:
                nest.begin_statement(frame.definition.live_before[statement])
                self._statement_count += 1
                if self._statement_count > MAX_STATEMENTS:
                    raise Unsupported("it is too long to compile")
                if isinstance(statements[-1], ast.Raise) and _are_simple(statements[position:]):
                    nest.give_up()
                if (compile_node := getattr(self, f"_{type(statement).__name__}", None)) is None:
                    raise refusal_of(statement)
                compile_node(statement)
            except Unsupported as refusal:
                refusal.where = refusal.where or (frame.definition.code, statement.lineno)
                raise
            finally:
                frame.path.pop()
            live = frame.definition.live_after[statement]
            frame.variables = {name: value for name, value in frame.variables.items() if name in live}

    def _Pass(self, node: ast.Pass) -> None:
        return

    def _Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _Assert(self, node: ast.Assert) -> None:
        if __debug__ or self.nest.only_exit is not None:  # Our own Python takes its exits so, even under `python -O`.
            if (holds := self.condition(node.test)) == FALSE:
                self.nest.give_up()
            self.nest.check(holds)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        self.assign_name(node.name, self._Lambda(node))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise Unsupported("it deletes an item or an attribute")
            self._Name(target)
            self.assign_name(target.id, UNBOUND)

    def _If(self, node: ast.If) -> None:
        nest, condition = self.nest, self.condition(node.test)
        nest.tally.branches_in_loop |= nest.loop_depth > 0 and not isinstance(condition, Literal)
        live = nest.frame.definition.live_after[node]

        def arm(statements: list[ast.stmt]) -> None:
            self.block(statements)
            nest.frame.variables = {name: value for name, value in nest.frame.variables.items() if name in live}

        paths.choose(nest, condition, lambda: arm(node.body), lambda: arm(node.orelse))

    def _Return(self, node: ast.Return) -> None:
        nest = self.nest
        value = settled(nest, self.value(node.value)) if node.value else NONE
        for loop in nest.frame.loops[-1:]:
            loop.on_leaving()
        if len(nest.frames) == 1:
            self.finish(value)
        self.give_back(self.kept(value))

    def finish(self, ending: Value) -> None:
        """End the nest. A function gives its result, and a loop gives its variables too."""
        nest = self.nest

        def result(boxes: Boxes) -> Recipe:
            variables = [nest.frame.variables.get(name, UNBOUND) for name in nest.outputs or ()]
            recipes = [*map(boxes.recipe, (ending, *variables))]
            # A function that the call has made is passed to the kernel as a copy.
            if any(type(nest.outside.examples[read]) is types.FunctionType for read in boxes.reads):
                raise Unsupported("it gives out a function")
            return recipes[0] if nest.outputs is None else tuple_of(*recipes)

        nest.finish(result)

    # Assignments

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign([node.target], self.value(node.value))

    def _Assign(self, node: ast.Assign) -> None:
        self.assign(node.targets, self.value(node.value))

    def assign(self, targets: list[ast.expr], value: Value) -> None:
        nest = self.nest
        if len(targets) == 1 and isinstance(targets[0], ast.Subscript):
            place = self.value(targets[0].value), self.value(targets[0].slice)
            self._store(*place, value)
            return
        stores: list[tuple[Value, Value, Value]] = []
        is_unpacked = len(targets) == 1 and isinstance(targets[0], ast.Tuple | ast.List) and isinstance(value, Tuple)
        value = self.kept(Tuple(value.items) if is_unpacked and isinstance(value, Tuple) else value)
        first_read = len(nest.origins_read)

        def check_is_independent() -> None:
            """The stores wait until all exits have been passed, so no later target may read what one is to write."""
            written = {origin for earlier, _, _ in stores for origin in _item_origins(nest, earlier)}
            if not written.isdisjoint(nest.origins_read[first_read:]):
                raise Unsupported("one target of an assignment depends on another")

        for target, item in (pair for each in targets for pair in self._unpacked(each, value)):
            if isinstance(target, ast.Name):
                check_is_independent()
                self.assign_name(target.id, item)
                continue
            if not isinstance(target, ast.Subscript):
                raise Unsupported("it assigns to an attribute, or to a target with a star")
            container, key = settled(nest, self.value(target.value)), settled(nest, self.value(target.slice))
            check_is_independent()
            self._store(container, key, item, only_checks=True)
            stores.append((container, key, item))
            first_read = len(nest.origins_read)
        for store in stores:
            self._store(*store)

    def _store(self, container: Value, key: Value, value: Value, only_checks: bool = False) -> None:
        """Compile `container[key] = value`. A list or a dict takes a value without a split by its type."""
        store = functools.partial(operations.set_item, self.nest, only_checks=only_checks)
        if isinstance(container, List | Table):
            paths.for_each_type(self.nest, functools.partial(store, container, value=self.kept(value)), key)
        else:
            paths.for_each_type(self.nest, store, container, key, value)

    def _unpacked(self, target: ast.expr, value: Value) -> Iterator[tuple[ast.expr, Value]]:
        if not isinstance(target, ast.Tuple | ast.List):
            yield target, value
            return
        nest, count = self.nest, len(target.elts)

        def items(sequence: Value) -> Value:
            nest.check(nest.code("equal", operations.length(nest, sequence).operand, count))
            return Tuple(tuple([operations.item_at(nest, sequence, literal(position)) for position in range(count)]))

        if any(isinstance(part, ast.Starred) for part in target.elts):
            raise Unsupported("it assigns to a target with a star")
        unpacked = (
            value if isinstance(value, Tuple) and len(value.items) == count else paths.for_each_type(nest, items, value)
        )
        for part, item in zip(target.elts, operations.items_of(nest, unpacked), strict=True):
            yield from self._unpacked(part, item)

    def _extend(self, name: str, target: List, more: Value) -> Value:
        """Compile `target += more`. Only a lack of memory can stop that midway."""
        if name != "Add" or not isinstance(more, Tuple | List):
            raise Unsupported("it updates a list in place by something other than a list")
        self.nest.act_by(lists.extend, target, more)
        return target

    def _AugAssign(self, node: ast.AugAssign) -> None:
        nest, target, name = self.nest, node.target, type(node.op).__name__

        def updated(old: Value, value: Value) -> Value:
            if isinstance(old := as_list(nest, old), List):
                return self._extend(name, old, value)
            if isinstance(old, Outside):
                raise Unsupported("it updates an object in place")
            if not isinstance(old, Array | Formula):
                return operations.operate(nest, name, old, value)
            formulas.update(nest, name, array := materialised(nest, old), value)
            return array

        def update_item(container: Value, key: Value) -> None:
            old = settled(nest, operations.get_item(nest, container, key))
            new = paths.for_each_type(nest, updated, old, self.value(node.value))
            if not (isinstance(old, Array) and isinstance(container, Array) and indexing.is_basic(key)):
                self._store(container, key, new)

        if isinstance(target, ast.Name):
            self.assign_name(target.id, paths.for_each_type(nest, updated, self._Name(target), self.value(node.value)))
        elif isinstance(target, ast.Subscript):
            place = settled(nest, self.value(target.value)), settled(nest, self.value(target.slice))
            paths.for_each_type(nest, update_item, *place)
        else:
            raise Unsupported("it assigns to an attribute")


def _item_origins(nest: Nest, container: Value) -> Iterator[int]:
    for member in members_of(container):
        if isinstance(member, Array | List):
            yield from member.origins if isinstance(member, Array) else storage.item_origins(nest, member)


def _are_simple(statements: list[ast.stmt]) -> bool:
    """Return whether the statements have no branch or loop, so that they are sure to reach their last."""
    return all(isinstance(statement, ast.Assign | ast.Expr | ast.Raise) for statement in statements)
