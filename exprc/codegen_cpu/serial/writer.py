"""This module writes the LLVM IR of a serial kernel.

Unlike the other kernels, it is plain scalar code, with its variables on the stack. LLVM's optimiser runs on it, and is
told which accesses cannot alias, which loops are parallel, and which vector function stands for each math function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from exprc.codegen_cpu.llvm.builder import Function, Module
from exprc.codegen_cpu.llvm.builder import Variable as Carried
from exprc.codegen_cpu.llvm.values import BOOL, I64, POINTER, U64, Type, Value, intrinsic
from exprc.codegen_cpu.math.functions import FUNCTIONS
from exprc.codegen_cpu.serial.records import POLL_WORK, SERIAL_ENTRY, SLOT, STATE
from exprc.codegen_cpu.serial.wide_products import multiply_modulo
from exprc.codegen_cpu.spelling import convert, from_memory, memory_type, register_type, spell, to_memory
from exprc.codegen_cpu.targets import Target
from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.serial import kernel as serial
from exprc.ir.serial.kernel import LIBRARY, Literal, Operand, Origins, SerialKernel

_OPCODES = {"add": "add", "subtract": "sub", "multiply": "mul"}
_PURE = "nounwind willreturn memory(none)"
_RUNTIME_ORIGIN = -1  # This is the origin of the runtime's own records.
_SHORT_BODY = 48  # This is in statements.
_WORK = serial.Variable(-1, INT64)
_NEXT_POLL = serial.Variable(-2, INT64)


def serial_source(kernel: SerialKernel, target: Target) -> str:
    """Return the IR of `i64 serial_kernel(state, words)`, which returns the number of the exit that it takes."""
    return _Writer(kernel, target).source()


def _is_short_with_branch(body: serial.Body) -> bool:
    """Return whether a loop spends much of its time on jumps. LLVM unrolls such a loop only for certain processors."""
    statements = list(serial.walk(body))
    stores_in_branch = any(
        isinstance(inner, serial.Store)
        for each in statements
        if isinstance(each, serial.If)
        for inner in serial.walk((each,))
    )
    has_exit = any(hasattr(each, "exit") for each in statements)
    return stores_in_branch and len(statements) <= _SHORT_BODY and not (has_exit or serial.has_loop(body))


class _Writer:
    def __init__(self, kernel: SerialKernel, target: Target) -> None:
        self._kernel = kernel
        self._module = Module(target)
        self._function = self._module.function(SERIAL_ENTRY, I64, POINTER, POINTER)
        self._state, self._words = STATE.at(self._function.parameters[0]), self._function.parameters[1]
        self._values: dict[Operand, Value] = {}
        self._places: dict[serial.Variable, Value] = {}
        self._labels: dict[int, str] = {}
        # An exit has a block for each copy of the code that takes it, which the values of its operands tell apart.
        self._exit_blocks: dict[tuple[int, tuple[str, ...]], tuple[str, list[Value]]] = {}
        self._metadata: dict[str, str] = {}
        self._access_group = ""  # This marks the accesses inside a parallel loop.

    def source(self) -> str:
        function = self._function
        self._slots = self._state.pointer("slots")
        self._set(_WORK, function.constant(I64, 0))
        self._set(_NEXT_POLL, function.constant(I64, POLL_WORK))
        self._write(self._kernel.body)
        function.emit_void("unreachable")
        for (number, _), (block, values) in self._exit_blocks.items():
            function.start(block)
            self._hand_over(values)
            self._state["work"] = self._get(_WORK)
            function.emit_void(f"ret i64 {number}")
        function.start(function.fresh("dead"))
        return str(self._module)

    # Statements

    def _write(self, body: serial.Body) -> None:
        for statement in body:
            self._write_statement(statement)

    def _write_statement(self, statement: serial.Statement) -> None:
        function, value, values = self._function, self._value, self._values
        match statement:
            case serial.Compute(target, op, operands):
                values[target] = self._compute(op, target.dtype, [*map(value, operands)])
            case serial.Get(target, variable):
                values[target] = self._get(variable)
            case serial.Set(variable, operand):
                self._set(variable, value(operand))
            case serial.Load(target, pointer, origins):
                values[target] = self._load(target.dtype, value(pointer), origins)
            case serial.Store(pointer, operand, origins):
                stored = to_memory(value(operand), operand.dtype)
                function.emit_void(f"store {stored}, {value(pointer)}, align 1{self._access(origins)}")
            case serial.Receive(target, place):
                values[target] = self._load(target.dtype, self._words.offset(place, I64), (_RUNTIME_ORIGIN,))
            case serial.Check(condition, exit):
                self._check(value(condition), exit)
            case serial.Checked(target, op, operands, exit):
                values[target], overflows = self._with_overflow(op, *map(value, operands))
                self._check(~overflows, exit)
            case serial.Position(target, index, length, exit):
                values[target] = self._position(value(index), value(length), exit)
            case serial.Exit(exit):
                self._jump_away(self._exit_block(exit))
            case serial.Reserve(target, slot, size, exit):
                values[target] = self._reserve(value(slot), value(size), exit)
            case serial.CallHost(number, operands, slot, exit):
                self._hand_over([*map(value, operands)])
                self._check(self._call_runtime("call_host", function.constant(I64, number), value(slot)), exit)
            case serial.NewList(target, item_bytes, holding, roots, exit):
                self._hand_over([*map(value, roots)])
                numbers = [function.constant(I64, number) for number in (item_bytes, holding, len(roots))]
                values[target] = function.call(POINTER, self._state.pointer("new_list"), self._state.start, *numbers)
                self._check(values[target].differs(0), exit)
            case serial.GrowList(pointer, length, exit):
                self._check(self._call_runtime("grow_list", value(pointer), value(length)), exit)
            case serial.Draw():
                values[statement.target] = self._draw(statement)
            case serial.Spend(amount):
                self._set(_WORK, self._get(_WORK) + value(amount))
            case serial.Poll(exit):
                with function.when(self._get(_WORK) >= self._get(_NEXT_POLL), rare=True):
                    self._set(_NEXT_POLL, self._get(_WORK) + POLL_WORK)
                    self._check(self._call_runtime("poll"), exit)
            case serial.If(condition, body, otherwise, is_usual):
                test, arms = (
                    (~value(condition), (otherwise, body)) if is_usual else (value(condition), (body, otherwise))
                )
                with function.when(test, rare=is_usual) as start_second_arm:
                    self._write(arms[0])
                    start_second_arm()
                    self._write(arms[1])
            case serial.Block(label, body):
                self._labels[label] = end = function.fresh("end")
                self._write(body)
                function.jump(end)
                function.start(end)
            case serial.Leave(label):
                self._jump_away(self._labels[label])
            case serial.Forever(body):
                function.jump(head := function.fresh("loop"))
                function.start(head)
                self._write(body)
                self._jump_away(head)
            case serial.Count():
                self._write_count(statement)

    def _write_count(self, loop: serial.Count) -> None:
        function, stop = self._function, self._value(loop.stop)
        counter, head, done = (
            serial.Variable(loop.counter.number, INT64),
            function.fresh("loop"),
            function.fresh("done"),
        )
        self._set(counter, start := self._value(loop.start))
        function.emit_void(f"br {start < stop}, label %{head}, label %{done}")
        function.start(head)
        self._values[loop.counter] = index = self._get(counter)
        hints = []
        if loop.is_parallel and not serial.has_loop(loop.body):
            self._access_group = self._node("distinct !{}")
            hints.append(f'!{{!"llvm.loop.parallel_accesses", {self._access_group}}}')
        if loop.is_small:
            hints += ['!{!"llvm.loop.unroll.disable"}', '!{!"llvm.loop.vectorize.width", i32 1}']
            hints.append('!{!"llvm.loop.interleave.count", i32 1}')
        elif _is_short_with_branch(loop.body):
            hints.append('!{!"llvm.loop.unroll.count", i32 4}')
        self._write(loop.body)
        self._access_group = ""
        self._set(counter, following := function.emit(I64, f"add nsw {index}, 1"))
        properties = f", !llvm.loop {self._node('distinct !{SELF, ' + ', '.join(hints) + '}')}" if hints else ""
        function.emit_void(f"br {following < stop}, label %{head}, label %{done}{properties}")
        function.start(done)

    def _jump_away(self, block: str) -> None:
        self._function.jump(block)
        self._function.start(self._function.fresh("dead"))

    # Exits and the runtime

    def _exit_block(self, exit: int) -> str:
        values = [*map(self._value, self._kernel.exits[exit])]
        key = exit, tuple([value.name for value in values])
        return self._exit_blocks.setdefault(key, (self._function.fresh("exit"), values))[0]

    def _check(self, condition: Value, exit: int) -> None:
        function = self._function
        holds, weights = function.fresh("holds"), self._node('!{!"branch_weights", i32 1000000, i32 1}')
        function.emit_void(f"br {condition}, label %{holds}, label %{self._exit_block(exit)}, !prof {weights}")
        function.start(holds)

    def _hand_over(self, values: Sequence[Value]) -> None:
        for place, value in enumerate(values):
            word = value.to(I64) if value.type.kind == "b" else value
            self._function.emit_void(
                f"store {word}, {self._words.offset(place, I64)}, align 8{self._access((_RUNTIME_ORIGIN,))}"
            )

    def _call_runtime(self, name: str, *arguments: Value) -> Value:
        """Call a function of the runtime, and return whether it has succeeded."""
        return self._function.call(I64, self._state.pointer(name), self._state.start, *arguments).differs(0)

    def _reserve(self, number: Value, size: Value, exit: int) -> Value:
        slot, origins = SLOT.at(self._slots, number), (_RUNTIME_ORIGIN,)
        with self._function.when(self._load(INT64, slot.address("capacity"), origins) < size, rare=True):
            self._check(self._call_runtime("reserve", number, size), exit)
        return self._load(serial.POINTER, slot.address("block"), origins)

    def _draw(self, draw: serial.Draw) -> Value:
        function, origins = self._function, (_RUNTIME_ORIGIN,)
        with function.when(
            self._load(INT64, self._state.address("generator"), origins).differs(draw.generator + 1), rare=True
        ):
            self._check(self._call_runtime("lock", function.constant(I64, draw.generator)), draw.exit)
        state = self._load(serial.POINTER, self._state.address("bit_generator"), origins)
        operands = [x.to(I64) if x.type.kind == "b" else x for x in map(self._value, draw.operands)]
        drawn = function.call(register_type(draw.target.dtype), self._value(draw.address).to(POINTER), state, *operands)
        function.add_to_last_instruction(f"nounwind{self._access(origins)}")
        return drawn

    # Values and memory

    def _value(self, operand: Operand) -> Value:
        if isinstance(operand, Literal):
            return self._function.constant(register_type(operand.dtype), operand.value)
        return self._values[operand]

    def _place(self, variable: serial.Variable) -> Value:
        if variable not in self._places:
            with self._function.at_entry():
                self._places[variable] = self._function.emit(POINTER, f"alloca {register_type(variable.dtype).text}")
        return self._places[variable]

    def _get(self, variable: serial.Variable) -> Value:
        return self._function.load(register_type(variable.dtype), self._place(variable))

    def _set(self, variable: serial.Variable, value: Value) -> None:
        self._function.store(value, self._place(variable))

    def _load(self, dtype: DType, pointer: Value, origins: Origins) -> Value:
        stored = memory_type(dtype)
        return from_memory(
            self._function.emit(stored, f"load {stored.text}, {pointer}, align 1{self._access(origins)}"), dtype
        )

    def _node(self, text: str) -> str:
        """Return the name of a metadata node, for which SELF stands in its text. A distinct node is always new."""
        key = f"{text} {len(self._metadata)}" if text.startswith("distinct") else text
        if key not in self._metadata:
            self._metadata[key] = name = f"!{len(self._metadata) + 2}"  # The builder has the first two numbers.
            self._module.declare(name, f"{name} = {text.replace('SELF', name)}")
        return self._metadata[key]

    def _access(self, origins: Origins) -> str:
        """Return the metadata of a load or a store."""

        def scopes(numbers: Sequence[int]) -> str:
            domain = self._node('!{!"origins"}')
            return self._node("!{" + ", ".join(self._node(f'!{{!"origin {x}", {domain}}}') for x in numbers) + "}")

        others = [x for x in range(_RUNTIME_ORIGIN, self._kernel.origin_count) if x not in origins]
        group = f", !llvm.access.group {self._access_group}" if self._access_group else ""
        return f", !alias.scope {scopes(origins)}, !noalias {scopes(others)}{group}"

    # Ops

    def _compute(self, op: str, dtype: DType, operands: list[Value]) -> Value:
        function, result, first = self._function, register_type(dtype), operands[0]
        match op:
            case "convert":
                return first if first.type == result else convert(first, dtype)
            case "truncate" | "address":
                return first.to(result)
            case "advance":
                return function.emit(POINTER, f"getelementptr inbounds i8, {first}, {operands[1]}")
            case "exact_add" | "exact_subtract" | "exact_multiply":
                return function.emit(result, f"{_OPCODES[op.removeprefix('exact_')]} nsw {first}, {operands[1].name}")
            case "add_overflows" | "subtract_overflows" | "multiply_overflows":
                return self._with_overflow(op.removesuffix("_overflows"), *operands)[1]
            case "multiply_modulo":
                return multiply_modulo(*operands)
            case "below":
                return first.bitcast(U64) < operands[1].bitcast(U64)
            case "sum":
                return function.emit(result, f"fadd reassoc {first}, {operands[1].name}")
            case "largest" | "smallest" | "fma":
                return intrinsic({"largest": "maximum", "smallest": "minimum"}.get(op, op), *operands)
        if op.startswith(LIBRARY):
            called = function.call(result, op.removeprefix(LIBRARY), *operands)
            function.add_to_last_instruction(_PURE)  # Nothing reads `errno`.
            return called
        if op in FUNCTIONS or (op == "power" and dtype.kind == "f"):
            return self._call_math(op, operands)
        return spell(op, operands)

    def _with_overflow(self, op: str, a: Value, b: Value) -> tuple[Value, Value]:
        function, name = self._function, f"llvm.s{_OPCODES[op]}.with.overflow.i64"
        self._module.declare(name, f"declare {{i64, i1}} @{name}(i64, i64)")
        pair = function.emit(I64, f"call {{i64, i1}} @{name}({a}, {b})").name
        return function.emit(I64, f"extractvalue {{i64, i1}} {pair}, 0"), function.emit(
            BOOL, f"extractvalue {{i64, i1}} {pair}, 1"
        )

    def _position(self, index: Value, length: Value, exit: int) -> Value:
        position = Carried(index)
        with self._function.when(index.bitcast(U64) >= length.bitcast(U64), position, rare=True):
            position.value = index + length
            self._check(position.value.bitcast(U64) < length.bitcast(U64), exit)
        return position.value

    def _call_math(self, op: str, operands: list[Value]) -> Value:
        """Call one of our math functions on scalars, and name its form for vectors. Both give the same bits."""
        element = operands[0].type
        name, lanes = f"{op}_{element.suffix}", self._module.target.vector_bytes // element.bytes
        vector_name = f"{name}_vector"
        if name not in self._module.functions:
            vectors = [element.vector(lanes)] * len(operands)
            self._define(vector_name, vectors, lambda helper, given: spell(op, given))
            self._define(
                name,
                [element] * len(operands),
                lambda helper, given: helper.call(vectors[0], vector_name, *(x.splat(lanes) for x in given)).lane(0),
            )
        called = self._function.call(element, name, *operands)
        variant = f"_ZGV_LLVM_N{lanes}{'v' * len(operands)}_{name}({vector_name})"
        self._function.add_to_last_instruction(f'noinline {_PURE} "vector-function-abi-variant"="{variant}"')
        return called

    def _define(self, name: str, types: list[Type], result: Callable[[Function, list[Value]], Value]) -> None:
        """The function is public, or LLVM would drop a constant parameter of one form and not of the other."""
        helper = self._module.function(name, types[0], *types)
        helper.ret(result(helper, helper.parameters))
