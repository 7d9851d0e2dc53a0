"""Makes the errors for the calls of NumPy's functions that no formula can answer."""

from exprc.errors import DTypeError


def unsupported(what: str, instead: str = "Compute its arguments first, or call it inside exprc.jit.") -> DTypeError:
    return DTypeError("unsupported-function", f"{what} does not work on expressions. {instead}")


def shape_depends_on_data(what: str) -> DTypeError:
    return DTypeError(
        "data-dependent",
        f"{what} has a shape that depends on the data. Keep the whole shape with np.where(mask, x, 0), count with "
        "mask.sum(), or compute the array first.",
    )
