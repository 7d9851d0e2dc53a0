"""This module declares the functions of Windows that exprc calls from Python. One that fails raises `OSError`."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint32, c_void_p, c_wchar_p
from typing import Any

assert sys.platform == "win32"  # This tells mypy on other systems to leave the rest alone.

# These are loaded anew, so that the types that we declare and those that other packages declare do not meet.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)

_BOOL, _DWORD, _HANDLE, _POINTER = c_int, c_uint32, c_void_p, c_void_p
_INVALID_HANDLE_VALUE = c_void_p(-1).value


class SecurityAttributes(ctypes.Structure):
    """This is the structure SECURITY_ATTRIBUTES."""

    _fields_ = (("size", _DWORD), ("descriptor", _POINTER), ("is_inherited", _BOOL))


def _raise_on_failure(result: int | None, *_: object) -> int:
    if not result or result == _INVALID_HANDLE_VALUE:
        code = ctypes.get_last_error()
        raise ctypes.WinError(code, ctypes.FormatError(code).strip().removesuffix("."))
    return result


def _declare(library: ctypes.CDLL, name: str, result: Any, *parameters: Any, fails: bool = True) -> Callable[..., int]:
    function: Any = library[name]
    function.restype, function.argtypes = result, parameters
    if fails:
        function.errcheck = _raise_on_failure
    declared: Callable[..., int] = function
    return declared


GetCurrentProcess = _declare(kernel32, "GetCurrentProcess", _HANDLE, fails=False)
GetProcessAffinityMask = _declare(kernel32, "GetProcessAffinityMask", _BOOL, _HANDLE, _POINTER, _POINTER)
CloseHandle = _declare(kernel32, "CloseHandle", _BOOL, _HANDLE)
LocalFree = _declare(kernel32, "LocalFree", _POINTER, _POINTER, fails=False)

VirtualAlloc = _declare(kernel32, "VirtualAlloc", _POINTER, _POINTER, c_size_t, _DWORD, _DWORD)
VirtualProtect = _declare(kernel32, "VirtualProtect", _BOOL, _POINTER, c_size_t, _DWORD, _POINTER)
VirtualFree = _declare(kernel32, "VirtualFree", _BOOL, _POINTER, c_size_t, _DWORD)
FlushInstructionCache = _declare(kernel32, "FlushInstructionCache", _BOOL, _HANDLE, _POINTER, c_size_t)
# These two serve debuggers alone, so code runs as well if they fail.
RtlAddFunctionTable = _declare(kernel32, "RtlAddFunctionTable", ctypes.c_bool, _POINTER, _DWORD, _POINTER, fails=False)
RtlDeleteFunctionTable = _declare(kernel32, "RtlDeleteFunctionTable", ctypes.c_bool, _POINTER, fails=False)

CreateDirectory = _declare(kernel32, "CreateDirectoryW", _BOOL, c_wchar_p, _POINTER)
CreateFile = _declare(kernel32, "CreateFileW", _HANDLE, c_wchar_p, _DWORD, _DWORD, _POINTER, _DWORD, _DWORD, _HANDLE)
FlushFileBuffers = _declare(kernel32, "FlushFileBuffers", _BOOL, _HANDLE)
SetFileInformationByHandle = _declare(kernel32, "SetFileInformationByHandle", _BOOL, _HANDLE, c_int, _POINTER, _DWORD)

OpenProcessToken = _declare(advapi32, "OpenProcessToken", _BOOL, _HANDLE, _DWORD, _POINTER)
GetTokenInformation = _declare(advapi32, "GetTokenInformation", _BOOL, _HANDLE, c_int, _POINTER, _DWORD, _POINTER)
GetFileSecurity = _declare(advapi32, "GetFileSecurityW", _BOOL, c_wchar_p, _DWORD, _POINTER, _DWORD, _POINTER)
SetFileSecurity = _declare(advapi32, "SetFileSecurityW", _BOOL, c_wchar_p, _DWORD, _POINTER)
ConvertStringSecurityDescriptor = _declare(
    advapi32, "ConvertStringSecurityDescriptorToSecurityDescriptorW", _BOOL, c_wchar_p, _DWORD, _POINTER, _POINTER
)
