"""Writes the native loops that `cpu_limits.py` times.

Each is `void loop(source, destination, bytes, repeats)`. Accesses are volatile, so LLVM drops none of them.
"""

from collections.abc import Sequence

from exprc.codegen_cpu.llvm.compiler import Library, compile_object
from exprc.codegen_cpu.targets import Target

# Prefetchers keep more loads in flight over several streams on some processors, and over one on others.
_STREAM_COUNTS = (1, 4)
_STEP_BYTES = 256
BLOCK_BYTES = 4096
# Hides a latency of 4 cycles on three FMA units, and still fits 16 registers.
_ACCUMULATORS = 12

_LOOP = """
define void @{name}(ptr %source, ptr %destination, i64 %bytes, i64 %repeats) #0 "min-legal-vector-width"="{bits}" {{
entry:
  %span = udiv i64 %bytes, {streams}
  %operand = load {vector}, ptr %source
  br label %pass
pass:
  %left = phi i64 [%repeats, %entry], [%next_left, %passed]
  {carried}
  br label %step
step:
  %offset = phi i64 [0, %pass], [%next_offset, %step]
  {body}
  %next_offset = add i64 %offset, {stride}
  %more = icmp ult i64 %next_offset, %span
  br i1 %more, label %step, label %passed
passed:
  %next_left = sub i64 %left, 1
  %again = icmp ne i64 %next_left, 0
  br i1 %again, label %pass, label %exit
exit:
  {ending}
  fence seq_cst
  ret void
}}
"""


class Loops:
    """These are the loops for one target, compiled and loaded."""

    def __init__(self, target: Target) -> None:
        self._lanes = target.vector_bytes // 4
        self._vector = f"<{self._lanes} x float>"
        # Large ARM cores have four FMA units, and 32 registers.
        self._accumulators = _ACCUMULATORS * (1 if target.is_x86 else 2)
        self.flops_per_byte = 2 * self._lanes * self._accumulators / _STEP_BYTES
        self.reads = [f"read{streams}" for streams in _STREAM_COUNTS]
        self.copies = [f"{kind}{streams}" for kind in ("copy", "stream") for streams in _STREAM_COUNTS]
        functions = [
            self._memory_loop(kind, streams) for kind in ("read", "copy", "stream") for streams in _STREAM_COUNTS
        ]
        source = "\n".join([*functions, self._fma_loop(), "!0 = !{i32 1}"])
        self._library = Library(compile_object(source, target), [*self.reads, *self.copies, "fma"])

    def address(self, name: str) -> int:
        return self._library.address(name)

    def _memory_loop(self, kind: str, streams: int) -> str:
        lines = []
        width = 4 * self._lanes
        for stream in range(streams):
            lines += [
                f"%start{stream} = mul i64 %span, {stream}",
                f"%from{stream} = getelementptr i8, ptr %source, i64 %start{stream}",
                f"%to{stream} = getelementptr i8, ptr %destination, i64 %start{stream}",
            ]
            for byte in range(0, _STEP_BYTES, width):
                tag = f"{stream}.{byte}"
                lines += [
                    f"%at{tag} = add i64 %offset, {byte}",
                    f"%in{tag} = getelementptr i8, ptr %from{stream}, i64 %at{tag}",
                    f"%value{tag} = load volatile {self._vector}, ptr %in{tag}, align {width}",
                ]
                if kind != "read":
                    hint = ", !nontemporal !0" if kind == "stream" else ""
                    lines += [
                        f"%out{tag} = getelementptr i8, ptr %to{stream}, i64 %at{tag}",
                        f"store volatile {self._vector} %value{tag}, ptr %out{tag}, align {width}{hint}",
                    ]
        return self._loop(f"{kind}{streams}", streams, lines)

    def _fma_loop(self) -> str:
        vector, numbers = self._vector, range(self._accumulators)
        intrinsic = f"@llvm.fmuladd.v{self._lanes}f32"
        operands = f"{vector} %operand, {vector} %operand"
        # Different first values keep LLVM from merging the chains.
        carried = [
            f"%first{number} = phi {vector} [splat (float {number}.0), %entry], [%next{number}, %passed]"
            for number in numbers
        ]
        lines = [f"%sum{number} = phi {vector} [%first{number}, %pass], [%next{number}, %step]" for number in numbers]
        lines += [f"%next{number} = call {vector} {intrinsic}({vector} %sum{number}, {operands})" for number in numbers]
        ending = [f"store volatile {vector} %next{number}, ptr %kept" for number in numbers]
        declaration = f"declare {vector} {intrinsic}({vector}, {vector}, {vector})"
        return declaration + self._loop("fma", 1, lines, carried, [f"%kept = alloca {vector}", *ending])

    def _loop(
        self,
        name: str,
        streams: int,
        body: Sequence[str],
        carried: Sequence[str] = (),
        ending: Sequence[str] = (),
    ) -> str:
        return _LOOP.format(
            name=name,
            bits=32 * self._lanes,
            streams=streams,
            stride=_STEP_BYTES,
            vector=self._vector,
            carried="\n  ".join(carried),
            body="\n  ".join(body),
            ending="\n  ".join(ending),
        )
