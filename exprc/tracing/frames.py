"""Works on the frames of the user's code on Python's stack.

It finds the line that a reason or an error is about, replaces the proxies in the frames' variables, and makes
tracebacks that show the user's lines and not the tracer's. Frames are told apart by the folder of their file.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from exprc.tracing.values.proxies import to_real

_TRACING_FOLDER = os.path.dirname(__file__) + os.sep
_EXPRC_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY_FOLDER = os.path.dirname(os.__file__) + os.sep
_LOCALS_ARE_A_COPY = sys.version_info < (3, 13)

# A global of this name marks the frame that `traceback_at` makes up.
_LATE_ERROR_MARK = "__exprc_late__"


class SourceLine(NamedTuple):
    """A line of the user's code, which prints as "file:line"."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.number}"


def is_standard(file: str) -> bool:
    """Return whether the file is one of the standard library's."""
    return file.startswith((_STANDARD_LIBRARY_FOLDER, "<frozen ")) and "-packages" not in file


def _is_user_file(file: str) -> bool:
    return not (file.startswith(_EXPRC_FOLDER) or is_standard(file))


def user_line(entry: FrameType | None) -> SourceLine | None:
    """Return the innermost running line of the user's code, among the frames that were called from `entry`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if _is_user_file(frame.f_code.co_filename):
            return SourceLine(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def is_stack_deep() -> bool:
    """Return whether the stack has reached half of Python's recursion limit."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        return False
    return True


def make_variables_real(entry: FrameType | None) -> None:
    """Put real values in the frames that were called from `entry`, for `eval`, `locals` and a loop that turns plain."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if not frame.f_code.co_filename.startswith(_TRACING_FOLDER):
            make_frame_real(frame)
        frame = frame.f_back


def make_frame_real(frame: FrameType) -> None:
    """Replace each proxy among the frame's variables by its real value."""
    variables = frame.f_locals
    _update(frame, variables, {name: new for name, old in variables.items() if (new := to_real(old)) is not old})


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return the variables of a frame that never calls `locals`."""
    variables = frame.f_locals
    copy = dict(variables)
    _let_go(variables)
    return copy


def assign_variables(frame: FrameType, changes: dict[str, Any]) -> None:
    """Assign to the variables of a frame that never calls `locals`."""
    variables = frame.f_locals
    _update(frame, variables, changes)
    _let_go(variables)


def _update(frame: FrameType, variables: Any, changes: dict[str, Any]) -> None:
    variables.update(changes)
    if changes and _LOCALS_ARE_A_COPY:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _let_go(variables: Any) -> None:
    """Empty a frame's copy of its variables, which would keep lazy arrays alive, and so have them computed."""
    if _LOCALS_ARE_A_COPY:
        variables.clear()


def running_lines(entry: FrameType | None) -> Iterator[SourceLine]:
    """Yield the running line of each frame that was called from `entry`, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        yield SourceLine(frame.f_code, frame.f_lineno)
        frame = frame.f_back


def traceback_at(line: SourceLine | None) -> TracebackType | None:
    """Return a traceback of one frame at this line, for an error that is found after the line has run.

    Python makes a frame only by running code, so this runs a `raise` that claims the line's file, function and number.
    """
    if line is None:
        return None
    code = compile("\n" * (line.number - 1) + "raise LookupError", line.code.co_filename, "exec")
    try:
        exec(code.replace(co_name=line.code.co_name, co_qualname=line.code.co_qualname), {_LATE_ERROR_MARK: True})
    except LookupError as error:
        made_up = error.__traceback__ and error.__traceback__.tb_next
    return made_up and TracebackType(None, made_up.tb_frame, -1, line.number)


def without_tracing(traceback: TracebackType | None) -> TracebackType | None:
    """Return the traceback without exprc's frames below the user's last, and without the tracer's anywhere."""
    entries: list[TracebackType] = []
    while traceback is not None:
        if _LATE_ERROR_MARK in traceback.tb_frame.f_globals:
            entries.clear()  # the frames so far show where the error was found, and not where it was caused
        if not traceback.tb_frame.f_code.co_filename.startswith(_TRACING_FOLDER):
            entries.append(traceback)
        traceback = traceback.tb_next
    while entries and entries[-1].tb_frame.f_code.co_filename.startswith(_EXPRC_FOLDER):
        entries.pop()
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
