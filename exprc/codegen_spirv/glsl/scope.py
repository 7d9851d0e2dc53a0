"""This module writes the GLSL for a kernel's body at one place in its loops. Instruction n is the variable `v<n>`."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

from exprc.codegen_spirv.glsl import spelling
from exprc.codegen_spirv.glsl.spelling import convert, glsl_type, spell
from exprc.codegen_spirv.glsl.writer import Addresses, ShaderWriter
from exprc.codegen_spirv.scalars import host_values
from exprc.codegen_spirv.variant import LANES
from exprc.ir.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from exprc.ir.kernel.kernel import Store, literal_value, operands_of


class Scope:
    """A scope declares each value when it is first needed. `known` has the instructions that are declared so far.

    Code inside a GLSL block needs a scope of its own, because its variables end with the block. A scope does not write
    accumulations: the traversal declares their variables and adds them to `known`.
    """

    def __init__(self, writer: ShaderWriter, addresses: Addresses, known: Iterable[int] = ()) -> None:
        self.writer = writer
        self.kernel = kernel = writer.kernel
        self.addresses = addresses
        self.known = set(known)
        self._host_values = host_values(kernel)
        self._displacements = {instruction.operands[0] for instruction in kernel.body if instruction.op == "load"}
        self._displacements.update(store.displacement for store in kernel.stores)

    def at(self, addresses: Addresses) -> Scope:
        """Return a scope for an inner block, which has these addresses and sees the values declared so far."""
        return Scope(self.writer, addresses, self.known)

    def dtype(self, number: int) -> DType:
        """Return the type of an instruction's variable, which for a small int64 is int32."""
        if number in self.writer.variant.int32_values:
            return INT32
        return self.writer.held_as(self.kernel.body[number].dtype)

    def hoist(self, roots: Iterable[int], changing: Container[int]) -> None:
        """Evaluate here whatever `roots` need that is not `changing` in the loop to come."""
        for number in self._missing(roots):
            if number not in changing:
                self._declare(number)

    def get(self, number: int) -> str:
        """Evaluate an instruction if that is not yet done, and return an expression for it in its own dtype."""
        self.hoist([number], ())
        return self._as(number, self.writer.held_as(self.kernel.body[number].dtype))

    def _missing(self, roots: Iterable[int]) -> list[int]:
        needed = self.kernel.reached(roots, lambda number: number in self.known or number in self._host_values)
        return [number for number in needed if number not in self.known]

    def _as(self, number: int, dtype: DType) -> str:
        return convert(f"v{number}", self.dtype(number), dtype)

    def _declare(self, number: int) -> None:
        self.known.add(number)
        op, _, operands, _ = self.kernel.body[number]
        if number in self._displacements or (op == "all" and not operands):
            return  # An access spells its displacement in place, and leaves out a guard that always holds.
        dtype = self.dtype(number)
        value = self._host_value(number, dtype) if number in self._host_values else self._evaluate(number, dtype)
        self.writer.line(f"{spelling.variable_type(dtype)} v{number} = {value};")

    def _host_value(self, number: int, dtype: DType) -> str:
        """Return the expression that reads a value from the words into which the host has packed it."""
        if dtype.size == 8:
            words = f"uvec2(scalar{number}_low, scalar{number}_high)"
            return f"packDouble2x32({words})" if dtype is FLOAT64 else words
        return f"{'uintBitsToFloat' if dtype is FLOAT32 else glsl_type(dtype)}(scalar{number})"

    def _integer(self, name: str, dtype: DType) -> str:
        """Return the expression that reads a 64-bit argument as an int32 or an int64."""
        argument = self.writer.argument
        return f"int({argument(name)})" if dtype is INT32 else f"uvec2({argument(name)}, {argument(f'{name}_high')})"

    def _evaluate(self, number: int, dtype: DType) -> str:
        op, _, operands, detail = self.kernel.body[number]
        names = [f"v{operand}" for operand in operands]
        match op:
            case "literal":
                return spelling.literal(literal_value(detail), dtype)
            case "size":
                return self._integer(f"size{detail}", dtype)
            case "position" if dtype is INT32:
                return f"int({self.addresses[detail]})"
            case "position":
                base = self._integer(f"base{detail}", dtype)
                return spell("add", INT64, base, f"uvec2({self.addresses[detail]}, 0u)")
            case "combine":
                terms = [
                    spell("multiply", dtype, self._as(operand, dtype), self._integer(f"size{size}", dtype))
                    for operand, size in zip(operands, detail, strict=True)
                ]
                return functools.reduce(functools.partial(spell, "add", dtype), terms or [spelling.literal(0, dtype)])
            case "all":
                return " && ".join(names)
            case "load":
                return self._load(number, *detail, *operands)
            case "convert" | "after":
                return self._as(operands[0], dtype)
            case "narrow":
                return spelling.narrowed(names[0], self.dtype(operands[0]), detail)
            case "require":
                guard = f" && {names[1]}" if self._can_fail(operands[1]) else ""
                self.writer.line(f"if (!{names[0]}{guard}) fault = {detail}u;")
                return names[0]
        if self.kernel.native and dtype is FLOAT32 and op in spelling.NATIVE_OPS:
            return spelling.in_float16(op, *names)
        condition, values = (names[:1], operands[1:]) if op == "where" else ([], operands)
        # Some int64 values are held in 32 bits, so the op works in the widest type among its operands and its result.
        widest = max(map(self.dtype, (*values, number)), key=lambda held: held.size)
        return spell(op, widest, *condition, *(self._as(value, widest) for value in values))

    def _can_fail(self, guard: int) -> bool:
        return bool(self.kernel.body[guard].operands)

    # Memory

    def element(self, address: int, displacement: int) -> str:
        """Return the expression for the index of the element that an access reaches."""
        _, _, operands, sizes = self.kernel.body[displacement]
        terms = [self.addresses[address]]
        for operand, size in zip(operands, sizes, strict=True):
            terms.append(f"{self._as(operand, UINT32)} * {self.writer.argument(f'size{size}')}")
        return " + ".join(terms)

    def _is_vector(self, address: int) -> bool:
        return self.writer.variant.bindings[self.writer.binding_of[address]].vector

    def _vector_type(self, buffer: int) -> str:
        return spelling.vector_type(spelling.memory_type(self.kernel.buffers[buffer]), LANES)

    def _load(self, number: int, buffer: int, address: int, displacement: int, guard: int) -> str:
        dtype = self.writer.held_as(self.kernel.buffers[buffer])
        if self._is_vector(address):
            return spelling.from_memory(f"in{number}[lane]", dtype, self.kernel.native)
        stored = f"load{self.writer.binding_of[address]}({self.element(address, displacement)})"
        if self._can_fail(guard):
            stored = f"(v{guard} ? {stored} : {spelling.memory_type(dtype)}(0))"
        return spelling.from_memory(stored, dtype, self.kernel.native)

    def store(self, stores: Sequence[Store]) -> None:
        """Evaluate all that these stores need, so that every load comes first, and then make them."""
        self.hoist(operands_of(stores), ())
        for buffer, address, value, displacement, guard in stores:
            stored = spelling.to_memory(self.get(value), self.kernel.buffers[buffer], self.kernel.native)
            if self._is_vector(address):
                self.writer.line(f"out{address}[lane] = {stored};")
                continue
            condition = f"if (v{guard}) " if self._can_fail(guard) else ""
            element = self.element(address, displacement)
            self.writer.line(f"{condition}store{self.writer.binding_of[address]}({element}, {stored});")

    @contextmanager
    def each_lane(self, roots: Iterable[int], stores: Sequence[Store]) -> Iterator[Scope]:
        """Yield the scope in which to evaluate `roots` and make `stores`. Without vector bindings, it is this one.

        With them, it is that of a loop over the lanes. Whole vectors are loaded before the loop, into `in<n>`, and
        stored after it, from `out<address>`. The other accesses are made lane by lane.
        """
        writer, kernel = self.writer, self.kernel
        if not any(binding.vector for binding in writer.variant.bindings):
            yield self
            return
        needed, addresses = self._missing(roots), dict(self.addresses)
        vector_stores = [store for store in stores if self._is_vector(store.address)]
        vector_addresses = {store.address for store in vector_stores}
        for number in needed:
            if kernel.body[number].op == "load" and self._is_vector(kernel.body[number].detail[1]):
                buffer, address = kernel.body[number].detail
                vector_addresses.add(address)
                loaded = f"load{writer.binding_of[address]}({addresses[address]})"
                writer.line(f"{self._vector_type(buffer)} in{number} = {loaded};")
        for store in vector_stores:
            writer.line(f"{self._vector_type(store.buffer)} out{store.address};")
        for address in kernel.addresses_of(needed, stores):
            if address not in vector_addresses:
                addresses[address] += f" + lane * {writer.argument(f'lane_stride{address}')}"
        with writer.block(f"for (uint lane = 0u; lane < {LANES}u; lane++)"):
            yield self.at(addresses)
        for _, address, *_ in vector_stores:
            writer.line(f"store{writer.binding_of[address]}({addresses[address]}, out{address});")
