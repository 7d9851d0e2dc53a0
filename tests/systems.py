"""What tests need of the operating system. The programs that they start import this too, so it loads little."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")

# These are the arguments of `pytest.mark.skipif`.
WITHOUT_FORK = {"condition": IS_WINDOWS, "reason": "Windows has no fork"}
WITHOUT_ADDRESS_LIMIT = {"condition": sys.platform != "linux", "reason": "Windows and macOS have no RLIMIT_AS"}


def _this_process():
    import psutil

    return psutil.Process()


def thread_count():
    return _this_process().num_threads()


def resident_bytes():
    return _this_process().memory_info().rss


@contextlib.contextmanager
def address_limit(more_bytes):
    """Make allocations fail once the process has grown by so much. Only Linux can, so elsewhere nothing changes."""
    if WITHOUT_ADDRESS_LIMIT["condition"]:
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (_this_process().memory_info().vms + more_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


_library = ctypes.WinDLL("kernel32") if IS_WINDOWS else ctypes.CDLL(None)


def forbid_access(address, size):
    """Make any read or write of these whole pages crash."""
    pages = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if IS_WINDOWS:
        assert _library.VirtualProtect(*pages, 1, ctypes.byref(ctypes.c_uint32()))  # 1 is PAGE_NOACCESS.
    else:
        assert _library.mprotect(*pages, 0) == 0


def let_everyone_write(path):
    if IS_WINDOWS:
        set_access_list(path, "D:(A;OICI;FA;;;WD)")
    else:
        os.chmod(path, 0o777)


def set_access_list(path, text):
    """Give a file on Windows an access list, which is written in the Security Descriptor Definition Language."""
    advapi32, descriptor = ctypes.WinDLL("advapi32"), ctypes.c_void_p()
    assert advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, 1, ctypes.byref(descriptor), None)
    assert advapi32.SetFileSecurityW(str(path), 4, descriptor)


def is_private(path):
    """Return whether other users may neither read the file nor write it."""
    if not IS_WINDOWS:
        return not os.stat(path).st_mode & 0o077
    advapi32, descriptor, text = ctypes.WinDLL("advapi32"), ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert advapi32.GetFileSecurityW(str(path), 4, descriptor, len(descriptor), ctypes.byref(ctypes.c_uint32()))
    assert advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(text), None)
    # These stand for everyone, for the users of this machine, and for all who have signed in.
    return "(A;" in text.value and not any(f";{group})" in text.value for group in ("WD", "BU", "AU"))


# These options of `subprocess.Popen` start a process that `press_ctrl_c` can reach, with no other one.
INTERRUPTIBLE = {"creationflags": 0x0800_0000} if IS_WINDOWS else {}  # CREATE_NO_WINDOW gives it a console of its own.

_CTRL_C_ON_WINDOWS = """
import ctypes, sys
kernel32 = ctypes.WinDLL("kernel32")
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1])) and kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    """On Windows the key belongs to a console, so another program joins the process's console and presses it there."""
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-c", _CTRL_C_ON_WINDOWS, str(process.pid)], check=True, capture_output=True)
    else:
        process.send_signal(signal.SIGINT)
