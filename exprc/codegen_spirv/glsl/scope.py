"""Evaluates a kernel's body at one place in its loops. Instruction n becomes the variable `v<n>`."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

from exprc.codegen_spirv.glsl import spelling
from exprc.codegen_spirv.glsl.spelling import convert, glsl_type, spell
from exprc.codegen_spirv.glsl.writer import Addresses, ShaderWriter
from exprc.codegen_spirv.scalars import literal_value, prepared_values
from exprc.codegen_spirv.schedule import LANES
from exprc.ir.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from exprc.ir.kernel.kernel import Store, operands_of


class Scope:
    """Remembers the values declared so far. Code inside a block needs a scope of its own."""

    def __init__(self, writer: ShaderWriter, addresses: Addresses, known: Iterable[int] = ()) -> None:
        self.writer = writer
        self.kernel = kernel = writer.kernel
        self.addresses = addresses
        self.known = set(known)
        self._prepared = prepared_values(kernel)
        self._displacements = {x.operands[0] for x in kernel.body if x.op == "load"}
        self._displacements.update(store.displacement for store in kernel.stores)

    def at(self, addresses: Addresses) -> Scope:
        return Scope(self.writer, addresses, self.known)

    def dtype(self, number: int) -> DType:
        """How the value is held."""
        return INT32 if number in self.writer.variant.short else self.writer.held_as(self.kernel.body[number].dtype)

    def hoist(self, roots: Iterable[int], changing: Container[int]) -> None:
        """Evaluate here whatever `roots` need that is not `changing` in the loop to come."""
        for number in self._missing(roots):
            if number not in changing:
                self._declare(number)

    def get(self, number: int) -> str:
        """The value in its instruction's own dtype."""
        self.hoist([number], ())
        return self._as(number, self.writer.held_as(self.kernel.body[number].dtype))

    def _missing(self, roots: Iterable[int]) -> list[int]:
        needed = self.kernel.reached(roots, lambda number: number in self.known or number in self._prepared)
        return [number for number in needed if number not in self.known]

    def _as(self, number: int, dtype: DType) -> str:
        return convert(f"v{number}", self.dtype(number), dtype)

    def _declare(self, number: int) -> None:
        self.known.add(number)
        op, _, operands, _ = self.kernel.body[number]
        if number in self._displacements or (op == "all" and not operands):
            return  # the access spells it
        dtype = self.dtype(number)
        value = self._scalar(number, dtype) if number in self._prepared else self._evaluate(number, dtype)
        self.writer.line(f"{'precise ' * (dtype.kind == 'f')}{glsl_type(dtype)} v{number} = {value};")

    def _scalar(self, number: int, dtype: DType) -> str:
        if dtype.size == 8:
            words = f"uvec2(scalar{number}_low, scalar{number}_high)"
            return f"packDouble2x32({words})" if dtype is FLOAT64 else words
        return f"{'uintBitsToFloat' if dtype is FLOAT32 else glsl_type(dtype)}(scalar{number})"

    def _integer(self, name: str, dtype: DType) -> str:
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
                return spell(
                    "add", INT64, self._integer(f"base{detail}", dtype), f"uvec2({self.addresses[detail]}, 0u)"
                )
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
            case "convert":
                return self._as(operands[0], dtype)
            case "narrow":
                return spelling.narrowed(names[0], self.dtype(operands[0]), detail)
            case "require":
                guard = f" && {names[1]}" * bool(self.kernel.body[operands[1]].operands)
                self.writer.line(f"if (!{names[0]}{guard}) fault = {detail}u;")
                return names[0]
            case "after":
                return self._as(operands[0], dtype)
        if self.kernel.native and dtype is FLOAT32 and op in spelling.NATIVE_OPS:
            return spelling.in_float16(op, *names)
        values = operands[op == "where" :]
        working = max(map(self.dtype, (*values, number)), key=lambda each: each.size)
        return spell(op, working, *names[: op == "where"], *(self._as(value, working) for value in values))

    # Memory

    def _element(self, address: int, displacement: int) -> str:
        _, _, operands, sizes = self.kernel.body[displacement]
        terms = (
            f"{self._as(x, UINT32)} * {self.writer.argument(f'size{n}')}" for x, n in zip(operands, sizes, strict=True)
        )
        return " + ".join([self.addresses[address], *terms])

    def _is_vector(self, address: int) -> bool:
        return self.writer.variant.bindings[self.writer.binding_of[address]].vector

    def _vector_type(self, buffer: int) -> str:
        return spelling.vector_type(spelling.memory_type(self.kernel.buffers[buffer]), LANES)

    def _load(self, number: int, buffer: int, address: int, displacement: int, guard: int) -> str:
        dtype = self.writer.held_as(self.kernel.buffers[buffer])
        if self._is_vector(address):
            return spelling.from_memory(f"in{number}[lane]", dtype, self.kernel.native)
        stored = f"load{self.writer.binding_of[address]}({self._element(address, displacement)})"
        if self.kernel.body[guard].operands:
            stored = f"(v{guard} ? {stored} : {spelling.memory_type(dtype)}(0))"
        return spelling.from_memory(stored, dtype, self.kernel.native)

    def store(self, stores: Sequence[Store]) -> None:
        self.hoist(operands_of(stores), ())
        for buffer, address, value, displacement, guard in stores:
            stored = spelling.to_memory(self.get(value), self.kernel.buffers[buffer], self.kernel.native)
            if self._is_vector(address):
                self.writer.line(f"out{address}[lane] = {stored};")
                continue
            condition = f"if (v{guard}) " * bool(self.kernel.body[guard].operands)
            element = self._element(address, displacement)
            self.writer.line(f"{condition}store{self.writer.binding_of[address]}({element}, {stored});")

    @contextmanager
    def each_lane(self, roots: Iterable[int], stores: Sequence[Store]) -> Iterator[Scope]:
        """The scope of each point of a step: four if any binding is a vector, else this one."""
        writer, kernel = self.writer, self.kernel
        if not any(binding.vector for binding in writer.variant.bindings):
            yield self
            return
        needed, addresses = self._missing(roots), dict(self.addresses)
        vector_stores = [store for store in stores if self._is_vector(store.address)]
        whole = {store.address for store in vector_stores}
        for number in needed:
            if kernel.body[number].op == "load" and self._is_vector(kernel.body[number].detail[1]):
                buffer, address = kernel.body[number].detail
                whole.add(address)
                loaded = f"load{writer.binding_of[address]}({addresses[address]})"
                writer.line(f"{self._vector_type(buffer)} in{number} = {loaded};")
        for store in vector_stores:
            writer.line(f"{self._vector_type(store.buffer)} out{store.address};")
        for address in kernel.addresses_of(needed, stores):
            if address not in whole:
                addresses[address] += f" + lane * {writer.argument(f'lane_stride{address}')}"
        with writer.block(f"for (uint lane = 0u; lane < {LANES}u; lane++)"):
            yield self.at(addresses)
        for _, address, *_ in vector_stores:
            writer.line(f"store{writer.binding_of[address]}({addresses[address]}, out{address});")
