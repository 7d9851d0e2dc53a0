"""The frames of the user's code on Python's stack."""

from __future__ import annotations

import ctypes
import os
import sys
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from exprc.tracing.values.proxies import to_real

_TRACING = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


_LATE = "__exprc_late__"  # a global of the frame that `traceback_at` makes


class SourceLine(NamedTuple):
    code: CodeType
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.number}"


def is_standard(file: str) -> bool:
    """Whether the file is one of the standard library's."""
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" not in file


def _is_users(file: str) -> bool:
    return not (file.startswith(_PACKAGE) or is_standard(file))


def users_line(entry: FrameType | None) -> SourceLine | None:
    """The innermost line of the user's that was called from `entry`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if _is_users(frame.f_code.co_filename):
            return SourceLine(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def is_stack_deep() -> bool:
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        return False
    return True


def make_variables_real(entry: FrameType | None) -> None:
    """Put real arrays in the frames that were called from `entry`, for `eval`, `locals` and a loop that turns plain."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if not frame.f_code.co_filename.startswith(_TRACING):
            make_frame_real(frame)
        frame = frame.f_back


def make_frame_real(frame: FrameType) -> None:
    variables = frame.f_locals
    changes = {name: new for name, old in variables.items() if (new := to_real(old)) is not old}
    variables.update(changes)
    if changes and sys.version_info < (3, 13):  # before that, `f_locals` was a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def traceback_at(line: SourceLine | None) -> TracebackType | None:
    """A traceback of one frame, for an error that is found after its line has run."""
    if line is None:
        return None
    code = compile("\n" * (line.number - 1) + "raise LookupError", line.code.co_filename, "exec")
    try:
        exec(code.replace(co_name=line.code.co_name, co_qualname=line.code.co_qualname), {_LATE: True})
    except LookupError as error:
        found = error.__traceback__ and error.__traceback__.tb_next
    return found and TracebackType(None, found.tb_frame, -1, line.number)


def without_tracing(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without exprc's frames below the user's last, and without the tracer's anywhere."""
    entries: list[TracebackType] = []
    while traceback is not None:
        if _LATE in traceback.tb_frame.f_globals:  # the frames before it show where the error was found, not caused
            entries.clear()
        if not traceback.tb_frame.f_code.co_filename.startswith(_TRACING):
            entries.append(traceback)
        traceback = traceback.tb_next
    while entries and entries[-1].tb_frame.f_code.co_filename.startswith(_PACKAGE):
        entries.pop()
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
