"""This module reads and amends compiled SPIR-V, for the few things that GLSL or one of its compilers cannot say."""

import array
from collections.abc import Iterator

# These numbers are those of the SPIR-V specification. `_ID_BOUND` is the index of a word in the header.
_HEADER_WORDS, _ID_BOUND = 5, 3
_CONSTANT, _FUNCTION, _CONTROL_BARRIER, _MEMORY_BARRIER = 43, 54, 224, 225
_EXECUTION_MODE, _KEEPS_SPECIAL_VALUES = 16, 4461
_DECORATE, _BINDING, _SET, _ALIASED = 71, 33, 34, 20
_LOOP_MERGE, _DONT_UNROLL = 246, 2
_VARIABLE, _PUSH_CONSTANT, _LOAD, _ACCESS_CHAIN, _INTEGER_ADD = 59, 9, 61, 65, 128
_STEPS_OF_A_READ = (_INTEGER_ADD, _ACCESS_CHAIN, _LOAD)
_ENTRY_POINT, _LABEL = 15, 248
_WORKGROUP_SCOPE = 2
_ACQUIRE_RELEASE_BUFFERS_AND_SHARED = 0x8 | 0x40 | 0x100


def _instructions(words: "array.array[int]") -> Iterator[tuple[int, int, int]]:
    """Yield the start, the length and the opcode of each instruction."""
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield at, length, opcode
        at += length


def _decorated(words: "array.array[int]", decoration: int) -> list[int]:
    """Return the starts of the instructions that apply this decoration. Word 1 is its target, and word 3 its value."""
    return [at for at, _, opcode in _instructions(words) if opcode == _DECORATE and words[at + 2] == decoration]


def stays_within_bindings(spirv: bytes, count: int) -> bool:
    """Return whether a shader uses only the first `count` bindings of descriptor set 0."""
    words = array.array("I", spirv)
    uses_only_set_0 = all(words[at + 3] == 0 for at in _decorated(words, _SET))
    return uses_only_set_0 and all(words[at + 3] < count for at in _decorated(words, _BINDING))


def with_ordered_barriers(spirv: bytes) -> bytes:
    """Make every barrier order buffers and shared memory within the workgroup.

    pyshaderc's compiler predates Vulkan's rules, and names no ordering. A driver may ignore such a barrier.
    """
    words = array.array("I", spirv)
    scope, semantics = words[_ID_BOUND], words[_ID_BOUND] + 1  # These are the ids of two new constants.
    types: dict[int, int] = {}  # This gives the type of each constant.
    first_function = integer_type = 0
    for at, length, opcode in _instructions(words):
        if opcode == _CONSTANT:
            types[words[at + 2]] = words[at + 1]
        elif opcode == _FUNCTION:
            first_function = first_function or at
        elif opcode in (_CONTROL_BARRIER, _MEMORY_BARRIER):
            integer_type = types[words[at + length - 1]]
            words[at + 1 : at + length] = array.array("I", [scope] * (length - 2) + [semantics])
    if integer_type:
        start = (4 << 16 | _CONSTANT, integer_type)
        constants = [*start, scope, _WORKGROUP_SCOPE, *start, semantics, _ACQUIRE_RELEASE_BUFFERS_AND_SHARED]
        words[first_function:first_function] = array.array("I", constants)
        words[_ID_BOUND] += 2
    return words.tobytes()


def with_float64_controls(spirv: bytes) -> bytes:
    """Repeat for 64 bits the mode that keeps special values. GLSL can name a mode only once."""
    words = array.array("I", spirv)
    for at, _, opcode in _instructions(words):
        if opcode == _EXECUTION_MODE and words[at + 2] == _KEEPS_SPECIAL_VALUES:
            words[at:at] = array.array("I", [*words[at : at + 3], 64])
            break
    return words.tobytes()


def without_unrolling(spirv: bytes) -> bytes:
    """Ask the driver to unroll no loop. Word 3 of a loop's merge instruction is its mask of such requests."""
    words = array.array("I", spirv)
    for at, _, opcode in _instructions(words):
        if opcode == _LOOP_MERGE:
            words[at + 3] |= _DONT_UNROLL
    return words.tobytes()


def with_arguments_read_first(spirv: bytes) -> bytes:
    """Move each of `main`'s reads of a push constant or a parameter to its start, where a driver merges the repeats.

    This is only for generated shaders, which have their parameters at binding 0 and never write them.
    """
    words = array.array("I", spirv)
    unchanging = {words[at + 1] for at in _decorated(words, _BINDING) if words[at + 3] == 0}
    kept, moved = words[:_HEADER_WORDS], array.array("I")
    main = function = start = 0
    for at, length, opcode in _instructions(words):
        instruction = words[at : at + length]  # If it has a result, that is word 2, and its operands follow.
        if opcode == _ENTRY_POINT:
            main = instruction[2]
        elif opcode == _FUNCTION:
            function = instruction[2]
        elif opcode == _CONSTANT or (opcode == _VARIABLE and instruction[3] == _PUSH_CONSTANT):
            unchanging.add(instruction[2])
        elif function == main and opcode in _STEPS_OF_A_READ and unchanging.issuperset(instruction[3:]):
            unchanging.add(instruction[2])
            moved += instruction
            continue
        kept += instruction
        if function == main and (opcode == _VARIABLE or (opcode == _LABEL and not start)):
            start = len(kept)  # A function's variables must come first in its first block.
    kept[start:start] = moved
    return kept.tobytes()


def with_aliased_bindings(spirv: bytes, first: int) -> bytes:
    """Declare that the bindings from `first` on may share memory.

    Otherwise a driver may move a store through one of them past a load from another.
    """
    words = array.array("I", spirv)
    for at in reversed(_decorated(words, _BINDING)):
        if words[at + 3] >= first:
            words[at:at] = array.array("I", [3 << 16 | _DECORATE, words[at + 1], _ALIASED])
    return words.tobytes()
