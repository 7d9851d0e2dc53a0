"""This module defines every error that exprc raises. Each has a stable `code` that programs may test."""

from os import PathLike


class ExprcError(Exception):
    """This is the base of exprc's errors. Its kebab-case `code` is stable, and its `message` says what to do."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"[{self.code}]: {self.message}"


class ShapeError(ExprcError, ValueError):
    """Shapes, axes or layouts do not fit the operation."""


class DTypeError(ExprcError, TypeError):
    """The operation does not take this dtype, or this kind of Python object."""


class BoundsError(ExprcError, IndexError):
    """An index is out of range."""


class DeviceError(ExprcError):
    """The hardware cannot do what was asked, or a tensor belongs to another engine."""


class RegistryMissError(ExprcError):
    """A kernel had to come from a registry, and none has it."""


class LimitError(ExprcError):
    """The input is past a documented limit."""


class InternalError(ExprcError):
    """exprc has a bug."""


# The root package does not export the classes below. Most let callers catch the built-in that NumPy or Python raises.


class ArgumentError(ExprcError, ValueError):
    """The function does not take this value."""


class AxisError(ShapeError, IndexError):
    """The array does not have this axis."""


class EmptyError(ShapeError, BoundsError):
    """A maximum or a minimum was taken over a selection that turned out to be empty."""


class ZeroWeightsError(ArgumentError, ZeroDivisionError):
    """The weights of an average sum to zero."""


class ScalarOverflowError(DTypeError, OverflowError):
    """A Python integer does not fit the array's type."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation failed."""


class SharingError(DeviceError, BufferError):
    """This memory cannot be given to another library."""


class RegistryError(ExprcError):
    """A folder is not a whole registry, or a source cannot be scanned into one."""


def brief(error: BaseException) -> str:
    """Return another library's error message, cut down to its first line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def unreadable(path: PathLike[str], error: OSError) -> ExprcError:
    """Return the error to raise for a file that the system could not open or read."""
    return ExprcError("unreadable-file", f"cannot read {path}: {error.strerror or brief(error)}.")
