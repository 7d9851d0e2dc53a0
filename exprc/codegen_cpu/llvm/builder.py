"""This module writes LLVM IR as text: modules, functions, memory accesses and structured control flow.

No IR pass runs afterwards, so the builder produces SSA form itself: a `Variable` becomes phi nodes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from exprc.codegen_cpu.llvm.values import I32, I64, POINTER, Operand, Type, Value
from exprc.codegen_cpu.targets import Target
from exprc.errors import InternalError


class Variable:
    """A Variable is a value that generated code can assign again. A loop or branch that assigns it must carry it."""

    def __init__(self, initial: Value) -> None:
        self._value = initial
        self._depth = len(initial.function._carried)

    @property
    def value(self) -> Value:
        return self._value

    @value.setter
    def value(self, new: Operand) -> None:
        if not all(self in carried for carried in self._value.function._carried[self._depth :]):
            raise InternalError("variable-not-carried", "a loop or branch assigns a variable it does not carry.")
        self._value = new.splat(self._value.type.lanes) if isinstance(new, Value) else self._value.like(new)


class Module:
    """A Module collects functions and global declarations. Its `str` is the LLVM IR."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self._globals: dict[str, str] = {}
        self._included: list[str] = []
        self._included_names: set[str] = set()

    def function(self, name: str, result: Type | None, *parameters: Type, helper: bool = False) -> Function:
        """Add an empty function and return it. A `helper` is private to the module, and stays out of line."""
        self._globals.pop(name, None)
        self.functions[name] = Function(self, name, result, parameters, helper)
        return self.functions[name]

    def declare(self, name: str, definition: str) -> None:
        """Add a line of IR at the top level, once for each name, unless the module defines a function of that name."""
        if name not in self.functions and name not in self._included_names:
            self._globals[name] = definition

    def include(self, source: str) -> None:
        """Add functions that are already written as IR. This must come before any call to them."""
        self._included.append(source)
        self._included_names.update(re.findall(r"^define .*?@(\w+)", source, re.MULTILINE))

    def __str__(self) -> str:
        # The metadata node !0 marks the stores of `Function.store_streaming`.
        parts = [*map(str, self.functions.values()), *self._globals.values(), *self._included]
        return "\n".join([*parts, "!0 = !{i32 1}", ""])


class Function:
    """A Function is an LLVM function that is being written. Its methods append instructions to the current block."""

    def __init__(
        self, module: Module, name: str, result: Type | None, parameters: Sequence[Type], helper: bool
    ) -> None:
        self.module = module
        self.target = module.target
        self.parameters = [Value(self, type, f"%p{number}") for number, type in enumerate(parameters)]
        # Without the width attributes, LLVM splits 512-bit vectors in two. #0 stands for the system's attributes.
        width = self.target.vector_bytes * 8
        signature = f"{result.text if result else 'void'} @{name}({', '.join(map(str, self.parameters))})"
        attributes = f'#0 "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        # LLVM aligns spilled vectors only within the frame. One that straddles a page made GELU 1.8× as slow on Zen 3.
        attributes += f" alignstack({self.target.vector_bytes})"
        linkage = "internal " if helper else ""
        self._header = f"define {linkage}{signature} {attributes}"
        self._result = result
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._names = 0
        self._carried: list[Sequence[Variable]] = []  # There is an entry for each open loop or branch.

    def __str__(self) -> str:
        end = "  unreachable" if self._result else "  ret void"
        return "\n".join([self._header + " {", "entry:", *self._entry, *self._lines, end, "}"])

    # Values

    def emit(self, type: Type, instruction: str) -> Value:
        """Append an instruction that has a result, and return that result."""
        name = self.fresh("%v")
        self._lines.append(f"  {name} = {instruction}")
        return Value(self, type, name)

    def emit_void(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def add_to_last_instruction(self, attributes: str) -> None:
        self._lines[-1] += f" {attributes}"

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type, type.literal(number))

    def sequence(self, element: Type, numbers: Sequence[float]) -> Value:
        """Return a constant vector with these numbers in its lanes."""
        lanes = ", ".join(f"{element.text} {element.literal(number)}" for number in numbers)
        return Value(self, element.vector(len(numbers)), f"<{lanes}>")

    def table(self, name: str, element: Type, numbers: Sequence[float]) -> Value:
        """Return a pointer to a constant array, which the module holds once under `name`."""
        items = ", ".join(f"{element.text} {element.literal(number)}" for number in numbers)
        self.module.declare(name, f"@{name} = private constant [{len(numbers)} x {element.text}] [{items}], align 64")
        return self.symbol(name)

    def symbol(self, name: str) -> Value:
        """Return a pointer to the function or global of this name."""
        return Value(self, POINTER, f"@{name}")

    def call(self, result: Type, callee: str | Value, *arguments: Value) -> Value:
        """Call a function by name (ours, an intrinsic, or one of the process) or through a pointer."""
        return self.emit(result, self._call(result.text, callee, arguments))

    def call_void(self, callee: str | Value, *arguments: Value) -> None:
        self.emit_void(self._call("void", callee, arguments))

    def _call(self, result: str, callee: str | Value, arguments: Sequence[Value]) -> str:
        if isinstance(callee, str):
            types = ", ".join(argument.type.text for argument in arguments)
            self.module.declare(callee, f"declare {result} @{callee}({types})")
            callee = self.symbol(callee)
        return f"call {result} {callee.name}({', '.join(map(str, arguments))})"

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit at the function's start, where a value is available everywhere. No control flow is allowed."""
        current, self._lines = self._lines, self._entry
        yield
        self._lines = current

    # Memory

    def alloca(self, size: int) -> Value:
        """Return a pointer to `size` bytes of this call's stack, aligned to a cache line."""
        name = self.fresh("%v")
        self._entry.append(f"  {name} = alloca [{size} x i8], align 64")
        return Value(self, POINTER, name)

    def load(self, type: Type, pointer: Value, mask: Value | None = None) -> Value:
        """Load at any alignment, from one address or a vector of them. Masked-off lanes are zero and unread."""
        if mask is None and pointer.type.lanes == 1:
            return self.emit(type, f"load {type.text}, {pointer}, align 1")
        name = "load" if pointer.type.lanes == 1 else "gather"
        callee = f"llvm.masked.{name}.{type.suffix}.{pointer.type.suffix}"
        return self.call(type, callee, pointer, *self._masking(type, mask), self.constant(type, 0))

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        """Store at any alignment, to one address or a vector of them. Masked-off lanes are not written."""
        if mask is None and pointer.type.lanes == 1:
            self.emit_void(f"store {value}, {pointer}, align 1")
            return
        name = "store" if pointer.type.lanes == 1 else "scatter"
        callee = f"llvm.masked.{name}.{value.type.suffix}.{pointer.type.suffix}"
        self.call_void(callee, value, pointer, *self._masking(value.type, mask))

    def _masking(self, type: Type, mask: Value | None) -> tuple[Value, Value]:
        """Return the alignment and the mask that LLVM's masked intrinsics take."""
        everything = self.constant(Type("b", 1, type.lanes), 1)
        return self.constant(I32, 1), everything if mask is None else mask.splat(type.lanes)

    def store_streaming(self, value: Value, pointer: Value) -> None:
        """Store past the caches. The pointer must be aligned to the vector, or to a register if that is less."""
        self.emit_void(
            f"store {value}, {pointer}, align {min(value.type.bytes, self.target.vector_bytes)}, !nontemporal !0"
        )

    def prefetch(self, pointer: Value, *, level: int = 1) -> None:
        """Ask for a cache line in cache `level`. Any address is safe."""
        options = (self.constant(I32, number) for number in (0, 4 - level, 1))
        self.call_void("llvm.prefetch.p0", pointer, *options)

    # Control flow

    def ret(self, value: Operand | None = None) -> None:
        """Return from the function."""
        if self._result is None or value is None:
            self.emit_void("ret void")
        else:
            self.emit_void(f"ret {value if isinstance(value, Value) else self.constant(self._result, value)}")
        self.start(self.fresh("dead"))

    @contextmanager
    def repeat(self, *carried: Variable, hot: bool = False) -> Iterator[Callable[[Value], None]]:
        """Emit a loop around the code of the `with` block, which may assign the `carried` variables.

        The block receives a function, and must call it once with a condition. The loop ends at that place when the
        condition is false. `hot` tells LLVM that the loop makes very many trips. Otherwise it may spill the sums of a
        register tile, to keep the constants of the code around the loop in registers.
        """
        head, done = self.fresh("loop"), self.fresh("done")
        if hot:
            self.module.declare("!2", '!2 = !{!"branch_weights", i32 100000, i32 1}')
        entry, initial = self._block, [variable._value for variable in carried]
        self.jump(head)
        self.start(head)
        first_phi = len(self._lines)
        for variable in carried:
            variable._value = self.emit(variable._value.type, "phi")
        at_exit: list[Value] = []
        at_test: list[str] = []  # These are the blocks before and after the test.

        def proceed_if(condition: Value) -> None:
            at_exit.extend(variable._value for variable in carried)
            body = self.fresh("body")
            at_test.extend([self._block, body])
            self.emit_void(f"br {condition}, label %{body}, label %{done}" + (", !prof !2" if hot else ""))
            self.start(body)

        self._carried.append(carried)
        yield proceed_if
        self._carried.pop()
        if self._lines[-1] == f"{self._block}:" and self._block == at_test[1]:
            # The test comes last, so it branches straight back. LLVM would keep the empty block, and a second counter.
            self._lines[-2:] = [self._lines[-2].replace(f"%{self._block},", f"%{head},")]
            self._block = at_test[0]
        else:
            self.jump(head)
        for line, (variable, before) in enumerate(zip(carried, initial, strict=True), first_phi):
            self._lines[line] += " " + _incoming((before, entry), (variable._value, self._block))
        self.start(done)
        for variable, value in zip(carried, at_exit, strict=True):
            variable._value = value

    @contextmanager
    def for_range(
        self, start: Operand, stop: Operand, step: Operand = 1, *, carry: Sequence[Variable] = (), hot: bool = False
    ) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)` with a 64-bit index and a positive step, and yield the index."""
        first = start if isinstance(start, Value) else self.constant(I64, start)
        with self.when(first < stop, *carry):
            index = Variable(first)
            with self.repeat(index, *carry, hot=hot) as proceed_if:
                yield index.value
                index.value += step
                proceed_if(index.value < stop)

    @contextmanager
    def when(self, condition: Value, *carried: Variable, rare: bool = False) -> Iterator[Callable[[], None]]:
        """Emit `if condition:` around the code of the `with` block, which may assign the `carried` variables.

        The block receives a function, and calling that starts the `else` part. `rare` tells LLVM that the condition
        seldom holds.
        """
        then, other, join = self.fresh("then"), self.fresh("else"), self.fresh("join")
        if rare:
            self.module.declare("!1", '!1 = !{!"branch_weights", i32 1, i32 2000}')
        self.emit_void(f"br {condition}, label %{then}, label %{other}" + (", !prof !1" if rare else ""))
        self.start(then)
        before = [variable._value for variable in carried]
        first_arm: list[tuple[list[Value], str]] = []

        def otherwise() -> None:
            first_arm.append(([variable._value for variable in carried], self._block))
            self.jump(join)
            self.start(other)
            for variable, value in zip(carried, before, strict=True):
                variable._value = value

        self._carried.append(carried)
        yield otherwise
        self._carried.pop()
        if not first_arm:
            otherwise()
        ((first_values, first_block),) = first_arm
        second_block = self._block
        self.jump(join)
        self.start(join)
        for variable, first in zip(carried, first_values, strict=True):
            incoming = _incoming((first, first_block), (variable._value, second_block))
            variable._value = self.emit(first.type, f"phi {incoming}")

    # Basic blocks, for control flow that the methods above cannot express. No `Variable` may be carried across it.

    def jump(self, block: str) -> None:
        self.emit_void(f"br label %{block}")

    def start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def fresh(self, prefix: str) -> str:
        """Return a new name for a block or a value."""
        self._names += 1
        return f"{prefix}{self._names}"


def _incoming(*edges: tuple[Value, str]) -> str:
    """Return the operands of a phi node, from each value and the block that it comes from."""
    return f"{edges[0][0].type.text} " + ", ".join(f"[{value.name}, %{block}]" for value, block in edges)
