"""Our linker for Windows. What it links is x86-64 code, so these tests run that code on Linux too."""

import ctypes
import mmap
import struct

import numpy as np
import pytest

from exprc import InternalError
from exprc.codegen_cpu.llvm.compiler import compile_object
from exprc.codegen_cpu.targets import TARGETS
from exprc.system import SYSTEM, coff
from exprc.system.abi import LINUX, WINDOWS
from tests.helpers import refused

TARGET = TARGETS["x86-64-v2"]

# It has a constant, variables with and without contents, a stored address and a call to the outside.
SOURCE = """
@a_counter_with_a_long_name = global i64 0, align 128
@table = private constant [3 x i64] [i64 10, i64 20, i64 30], align 64
@last = global ptr getelementptr (i64, ptr @table, i64 2)
declare CONVENTION i64 @outside(i64)
define CONVENTION i64 @f(i64 %x) #0 {
  store i64 1000, ptr @a_counter_with_a_long_name
  %real = sitofp i64 %x to double
  %scaled = fmul double %real, 2.5
  %whole = fptosi double %scaled to i64
  %answer = call CONVENTION i64 @outside(i64 %whole)
  %address = load ptr, ptr @last
  %thirty = load i64, ptr %address
  %sum = add i64 %answer, %thirty
  ret i64 %sum
}
""".replace("CONVENTION", "win64cc" if SYSTEM.abi is WINDOWS else "x86_64_sysvcc")
FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


@pytest.fixture(scope="module")
def image():
    return coff.Image(compile_object(SOURCE, TARGET, WINDOWS))


def test_variables_lie_on_other_pages_than_code(image):
    assert image.imports == ["outside"] and image.read_only_bytes % 4096 == 0
    counter = image.exports["a_counter_with_a_long_name"]
    assert image.exports["f"] < image.read_only_bytes <= min(counter, image.exports["last"]) and counter % 128 == 0


def test_no_distance_to_a_function_outside_is_too_far(image):
    near, far = (image.linked(0x1_0000, {"outside": address}.get) for address in (0x2_0000, 0x7FFF_FFFF_0000))
    assert far == near.replace(struct.pack("<Q", 0x2_0000), struct.pack("<Q", 0x7FFF_FFFF_0000)) != near


@pytest.mark.skipif(SYSTEM.architecture() != "x86_64", reason="runs x86-64 code")
def test_linked_code_runs(image):
    if SYSTEM.abi is WINDOWS:
        allocate = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 4)(("VirtualAlloc", ctypes.windll.kernel32))
        base = allocate(0, image.size, 0x3000, 0x40)
    else:
        block = mmap.mmap(-1, image.size, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        base = np.frombuffer(block, "u1").ctypes.data
    outside = FUNCTION(lambda x: x * x)
    ctypes.memmove(base, image.linked(base, lambda name: ctypes.cast(outside, ctypes.c_void_p).value), image.size)
    assert FUNCTION(base + image.exports["f"])(4) == 10 * 10 + 30
    assert ctypes.c_int64.from_address(base + image.exports["a_counter_with_a_long_name"]).value == 1000


def test_a_section_may_have_more_relocations_than_its_header_can_count():
    count = 70_000
    source = f"@x = global i64 0\n@all = global [{count} x ptr] [{', '.join(['ptr @x'] * count)}]"
    image = coff.Image(compile_object(source, TARGET, WINDOWS))
    addresses = np.frombuffer(image.linked(1 << 40, {}.get), "<u8", count, image.exports["all"])
    assert set(addresses.tolist()) == {(1 << 40) + image.exports["x"]}


def test_what_cannot_be_linked_is_an_error(image):
    with refused(InternalError, "link-failed", "calls outside"):
        image.linked(0x1_0000, {}.get)
    with refused(InternalError, "link-failed", "not COFF"):
        coff.Image(compile_object(SOURCE, TARGET, LINUX))
