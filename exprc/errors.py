"""Every error that exprc raises. Each has a stable `code` that programs may test."""

from os import PathLike


class ExprcError(Exception):
    """An error with a stable, kebab-case `code` and a `message` that says what to do."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"[{self.code}]: {self.message}"


class ShapeError(ExprcError, ValueError):
    """Shapes, axes or layouts do not fit the operation."""


class DTypeError(ExprcError, TypeError):
    """A dtype, or a kind of Python object, that the operation does not take."""


class BoundsError(ExprcError, IndexError):
    """An index is out of range."""


class DeviceError(ExprcError):
    """The hardware cannot do what was asked, or a tensor belongs to another engine."""


class RegistryMissError(ExprcError):
    """A kernel had to come from a registry, and none has it."""


class LimitError(ExprcError):
    """The input is past a documented limit."""


class InternalError(ExprcError):
    """A bug in exprc."""


# The classes below are private. They let callers catch the built-in that NumPy or Python would raise.


class ArgumentError(ExprcError, ValueError):
    """A value that the function does not take."""


class AxisError(ShapeError, IndexError):
    """An axis that the array does not have."""


class EmptyError(ShapeError, BoundsError):
    """The maximum or minimum of a selection that turned out empty."""


class ZeroWeightsError(ArgumentError, ZeroDivisionError):
    """The weights of an average sum to zero."""


class ScalarOverflowError(DTypeError, OverflowError):
    """A Python integer that does not fit the array's type."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation failed."""


class SharingError(DeviceError, BufferError):
    """Memory that another library cannot be given."""


class RegistryError(ExprcError):
    """A folder is not a whole registry, or a source cannot be scanned into one."""


def brief(error: BaseException) -> str:
    """Another library's complaint, on one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def unreadable(path: PathLike[str], error: OSError) -> ExprcError:
    return ExprcError("unreadable-file", f"cannot read {path}: {error.strerror or brief(error)}.")
