"""What is particular to Windows. `make test-windows` runs these under wine."""

import ctypes
import os
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from exprc import CpuEngine, DeviceError, ExprcError, nn
from exprc.codegen_cpu.llvm.compiler import Library, compile_object
from exprc.codegen_cpu.targets import host_targets
from exprc.codegen_spirv.compilers.selection import choose_compiler
from exprc.store import entries
from exprc.store.disk_cache import DiskCache
from exprc.system import SYSTEM
from tests.helpers import refused, run_python
from tests.systems import IS_WINDOWS

if not IS_WINDOWS:
    pytest.skip("needs Windows: make test-windows", allow_module_level=True)

from exprc.system import win32, windows

COUNTER = """
@count = global i64 0
define i64 @next() #0 {
  %frame = alloca [100 x i64]
  store volatile i64 1, ptr %frame
  %old = atomicrmw add ptr @count, i64 1 seq_cst
  ret i64 %old
}
"""


def protection_of(address):
    """The PAGE_ constant of the memory there, or None if it is not in use."""
    facts = ctypes.create_string_buffer(48)
    assert win32.kernel32.VirtualQuery(ctypes.c_void_p(address), facts, ctypes.c_size_t(48))
    state, protection = struct.unpack_from("<II", facts, 32)
    return protection if state == 0x1000 else None


def has_unwind_table(address):
    return bool(win32.kernel32.RtlLookupFunctionEntry(ctypes.c_uint64(address), ctypes.byref(ctypes.c_uint64()), None))


def test_code_is_never_writable_has_unwind_tables_and_is_freed():
    library = Library(compile_object(COUNTER, host_targets()[0]), ["next", "count"])
    code, count = library.address("next"), library.address("count")
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(code)() for _ in range(3)] == [0, 1, 2]
    assert (protection_of(code), protection_of(count), has_unwind_table(code)) == (0x20, 0x4, True)
    del library
    assert (protection_of(code), protection_of(count), has_unwind_table(code)) == (None, None, False)


def test_a_policy_against_generated_code_is_explained(monkeypatch):
    def forbidden(*_):
        raise ctypes.WinError(1655)  # This is ERROR_DYNAMIC_CODE_BLOCKED.

    monkeypatch.setattr(win32, "VirtualProtect", forbidden)
    with refused(DeviceError, "unsupported-platform", "Arbitrary code guard"):
        Library(compile_object(COUNTER, host_targets()[0]), ["next"])


def test_workers_start_and_leave_no_handle_open():
    """Windows hands out the lowest free handle, so one that stayed open would show as a higher one."""
    run_python("""
        import ctypes, numpy as np, exprc
        from tests.systems import thread_count
        kernel32, x = ctypes.WinDLL("kernel32"), exprc.dsl.leaf(np.ones(1 << 24, np.float32))
        def highest_of_new_handles():
            handles = [kernel32.CreateEventW(None, 0, 0, None) for _ in range(200)]
            assert all([kernel32.CloseHandle(ctypes.c_void_p(handle)) for handle in handles])
            return max(handles)
        exprc.dsl.compute(exprc.CpuEngine(1), x + 1)
        threads, handle = thread_count(), highest_of_new_handles()
        assert np.asarray(exprc.dsl.compute(exprc.CpuEngine(41), x + 1)).min() == 2
        assert thread_count() == threads + 40 and highest_of_new_handles() - handle < 4 * 10
    """)


@pytest.mark.parametrize(
    ("build", "ours", "group", "cpus"),
    [
        (19045, 2**64 - 1, 2**64 - 1, 64),
        (22631, 2**64 - 1, 2**64 - 1, 192),
        (22631, 0b1011, 2**64 - 1, 3),
        (19045, 0, 0, 192),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_processor_groups(monkeypatch, build, ours, group, cpus):
    def masks(process, process_mask, system_mask):
        process_mask._obj.value, system_mask._obj.value = ours, group

    monkeypatch.setattr(win32, "GetProcessAffinityMask", masks)
    monkeypatch.setattr(sys, "getwindowsversion", lambda: SimpleNamespace(build=build))
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    assert SYSTEM.usable_cpus() == cpus


def test_a_python_for_arm_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "version", sys.version.replace("AMD64", "ARM64"))
    monkeypatch.setattr("exprc.codegen_cpu.targets.host_targets", host_targets.__wrapped__)
    with refused(DeviceError, "unsupported-platform", "aarch64 under Linux or macOS"):
        CpuEngine()


def test_the_request_to_replace_an_open_file_is_well_formed(tmp_path, monkeypatch):
    """Wine 8 lacks FileRenameInfoEx. The older FileRenameInfo has the same layout, and takes our flags for TRUE."""
    monkeypatch.setattr(windows, "_FILE_RENAME_INFO_EX", 3)
    old, new = tmp_path / "old 蟒 😀", tmp_path / "new"
    old.write_bytes(b"old"), new.write_bytes(b"new")
    windows._replace_open_file(new, old)
    assert (old.read_bytes(), os.listdir(tmp_path)) == (b"new", [old.name])


def test_a_checkpoint_that_another_program_keeps_open_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "SECONDS_TO_WAIT_FOR_A_FILE", 0.1)
    nn.save(path := tmp_path / "run", nn.Linear(2, 2))
    before = path.read_bytes()
    with path.open("rb"), refused(ExprcError, "cannot-write", "another program has it open"):
        nn.save(path, nn.Linear(3, 3))
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["run"])


def test_a_folder_in_the_way_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", pytest.fail)
    (tmp_path / "run").mkdir()
    with refused(ExprcError, "cannot-write"):
        nn.save(tmp_path / "run", nn.Linear(2, 2))
    assert os.listdir(tmp_path) == ["run"]


def test_a_file_that_another_program_holds_does_not_stop_the_cache_from_shrinking(tmp_path):
    cache, names = DiskCache(tmp_path / "cache", 5000), [f"{n:016x}-{n:016x}.kernel" for n in range(20)]
    cache.write(names[0], entries.Artifact(b"", None))
    with open(cache.folder / names[0], "rb"):
        for number, name in enumerate(names[1:]):
            cache.write(name, entries.Artifact(np.random.default_rng(number).bytes(900), None))
    assert sum(status.st_size for _, status in cache.files()) <= 5000


def test_without_a_shader_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name in (None, "glslc", "glslang"):
        with refused(DeviceError, "no-compiler", "winget install KhronosGroup.VulkanSDK"):
            choose_compiler(name).required()


def test_without_the_vulkan_loader_the_error_says_what_to_install():
    done = run_python("""
        import sys, types, exprc
        def missing(*_):
            raise OSError("cannot load library 'vulkan-1.dll'")
        sys.modules["vulkan._vulkancache"] = types.SimpleNamespace(ffi=types.SimpleNamespace(dlopen=missing))
        try:
            exprc.GpuEngine()
        except exprc.DeviceError as error:
            print(error)
    """)
    assert done.stdout.startswith("[no-loader]") and "driver from AMD, Intel or NVIDIA" in done.stdout
