"""This module writes the part of the launcher that runs a program: a list of steps with jumps among them.

A step is a kernel's phase or an *instruction*, which works on the words of the frame. The GIL is held only for a call
to the host, and now and then for Python's signal handlers.
"""

import enum
from collections.abc import Callable

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import I32, I64, POINTER, U8, Value
from exprc.codegen_cpu.runtime.memory_pool import array_data
from exprc.codegen_cpu.runtime.structs import COUNTERS, INSTRUCTION, PLAN, STEP, Fields
from exprc.codegen_cpu.writer import FAULT_WORD

# Signals are checked once in 2**27 ns, which is an eighth of a second, since taking the GIL may mean waiting 5 ms.
TICK_BITS = 27


class Opcode(enum.IntEnum):
    """An Opcode says what an instruction does with its `word` and its `operand`. A jump goes to step `target`."""

    POINT = 1  # The word gets the address of the arena's byte number `operand`.
    SET = enum.auto()  # The word gets the operand.
    ADD = enum.auto()  # The word grows by the operand.
    LOAD = enum.auto()  # The word gets the int64 that word number `operand` points to.
    SWAP = enum.auto()  # The word changes places with word number `operand`.
    JUMP = enum.auto()
    JUMP_IF_REACHED = enum.auto()  # It jumps if the word is at least word number `operand`.
    JUMP_IF_BYTE = enum.auto()  # It jumps if the byte that the word points to is not 0.
    POLL = enum.auto()  # Python's signal handlers run, if they have not lately.
    HOST = enum.auto()  # The operand is a Python object, which is called with the frame's address.
    CATCH = (
        enum.auto()
    )  # From here on a fault leads to `target`, unless that is 0. With an operand, so does an exception.
    COUNT = enum.auto()  # So many kernels, as the operand says, have run.
    # The operand is the address of two words. The nanoseconds since the last LAP are added to one, and 1 to the other.
    LAP = enum.auto()


def write_program_runner(module: Module) -> None:
    """Define `run_program(plan, frame)`, which returns whether it has left a Python exception.

    A fault that is caught is forgotten. An exception that is caught stays, and ends the program before its next trip
    or call to the host.
    """
    _ProgramRunner(module.function("run_program", I64, POINTER, POINTER)).write()


class _ProgramRunner:
    def __init__(self, function: Function) -> None:
        self.function = function
        start, self.frame = function.parameters
        self.plan = PLAN.at(start)
        zero = function.constant(I64, 0)
        self.saved = function.alloca(8)
        self.next, self.handler, self.launches, self.last_tick, self.last_lap = (Variable(zero) for _ in range(5))
        self.has_raised, self.has_failed, self.catches_exceptions = (Variable(zero) for _ in range(3))
        failure = self.has_raised, self.has_failed, self.catches_exceptions
        self.state = self.next, self.handler, self.launches, self.last_tick, self.last_lap, *failure

    def write(self) -> None:
        function, plan, frame = self.function, self.plan, self.frame
        steps, count, fault = plan.table_at("steps"), plan["step_count"], frame.offset(FAULT_WORD, I64)
        self._release_gil()
        with function.repeat(*self.state) as proceed_if:
            proceed_if(self.next.value < count)
            step, instruction = STEP.at(steps, self.next.value), INSTRUCTION.at(steps, self.next.value)
            self.next.value += 1
            with function.when(instruction["opcode"] > max(Opcode), *self.state) as otherwise:
                arguments = plan.start.offset(step["arguments"], I64)
                function.call_void("run_step", step.start, arguments, frame, frame.offset(plan["scratch_start"]))
                otherwise()
                self._dispatch(instruction, list(self._actions(instruction).items()))
            with function.when((function.load(I64, fault) | self.has_failed.value).differs(0), *self.state, rare=True):
                is_caught = self.handler.value.differs(0) & (self.has_raised.value <= self.catches_exceptions.value)
                function.store(is_caught.select(count.like(0), function.load(I64, fault)), fault)
                self.next.value = is_caught.select(self.handler.value, count)
                self.handler.value = self.has_failed.value = 0
        self._take_gil()
        COUNTERS.at(array_data(plan.pointer("counters")))["launches"] += self.launches.value
        function.ret(self.has_raised.value)

    def _dispatch(self, instruction: Fields, actions: list[tuple[Opcode, Callable[[], None]]]) -> None:
        """Emit a binary search for the instruction's opcode, with each action at its place."""
        if len(actions) == 1:
            actions[0][1]()
            return
        half = len(actions) // 2
        with self.function.when(instruction["opcode"] < actions[half][0], *self.state) as otherwise:
            self._dispatch(instruction, actions[:half])
            otherwise()
            self._dispatch(instruction, actions[half:])

    def _actions(self, instruction: Fields) -> dict[Opcode, Callable[[], None]]:
        """Return what emits the code of each opcode, in their order."""
        function, frame = self.function, self.frame
        word, operand = frame.offset(instruction["word"], I64), instruction["operand"]

        def read(address: Value) -> Value:
            return function.load(I64, address)

        def swap() -> None:
            other = frame.offset(operand, I64)
            first, second = read(word), read(other)
            function.store(second, word)
            function.store(first, other)

        def jump_if(condition: Value) -> None:
            self.next.value = condition.select(instruction["target"], self.next.value)

        def assign(variable: Variable, value: Value) -> None:
            variable.value = value

        def catch() -> None:
            self.handler.value, self.catches_exceptions.value = instruction["target"], operand

        return {
            Opcode.POINT: lambda: function.store(frame.offset(operand), word),
            Opcode.SET: lambda: function.store(operand, word),
            Opcode.ADD: lambda: function.store(read(word) + operand, word),
            Opcode.LOAD: lambda: function.store(read(function.load(POINTER, frame.offset(operand, I64))), word),
            Opcode.SWAP: swap,
            Opcode.JUMP: lambda: assign(self.next, instruction["target"]),
            Opcode.JUMP_IF_REACHED: lambda: jump_if(read(word) >= read(frame.offset(operand, I64))),
            Opcode.JUMP_IF_BYTE: lambda: jump_if(function.load(U8, function.load(POINTER, word)).differs(0)),
            Opcode.POLL: self._poll,
            Opcode.HOST: lambda: self._in_python(lambda: self._call_host(instruction.pointer("operand"))),
            Opcode.CATCH: catch,
            Opcode.COUNT: lambda: assign(self.launches, self.launches.value + operand),
            Opcode.LAP: lambda: self._lap(instruction.pointer("operand")),
        }

    def _lap(self, tally: Value) -> None:
        function = self.function
        now = function.call(I64, "system_nanoseconds")
        for word, increase in ((tally, now - self.last_lap.value), (tally.offset(1, I64), now.like(1))):
            function.store(function.load(I64, word) + increase, word)
        self.last_lap.value = now

    def _poll(self) -> None:
        function, last = self.function, self.last_tick.value
        tick = (function.call(I64, "system_nanoseconds") >> TICK_BITS) + 1  # It is never 0, which means no tick yet.
        is_due = (last.differs(0) & tick.differs(last)) | self.has_raised.value.differs(0)
        with function.when(is_due, *self.state, rare=True):
            self._in_python(lambda: function.call(I32, "PyErr_CheckSignals").differs(0))
        self.last_tick.value = tick

    def _call_host(self, callee: Value) -> Value:
        function = self.function
        address = function.call(POINTER, "PyLong_FromLongLong", self.frame.to(I64))
        result = function.call(POINTER, "PyObject_CallOneArg", callee, address)
        for each in (address, result):
            function.call_void("Py_DecRef", each)  # It passes over a null pointer.
        return result.equals(0)

    def _in_python(self, raises: Callable[[], Value]) -> None:
        """Emit code that needs the GIL, and gives whether it has raised. An earlier exception fails it unrun."""
        with self.function.when(self.has_raised.value.equals(0), *self.state):
            self._take_gil()
            self.has_raised.value = raises().to(I64)
            self._release_gil()
        self.has_failed.value = self.has_raised.value

    def _release_gil(self) -> None:
        self.function.store(self.function.call(POINTER, "PyEval_SaveThread"), self.saved)

    def _take_gil(self) -> None:
        self.function.call_void("PyEval_RestoreThread", self.function.load(POINTER, self.saved))
