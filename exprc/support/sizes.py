"""These functions round counts and byte sizes."""

__traceable__ = True  # jit sees into these functions, because traced code calls them


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def size_class(size: int) -> tuple[int, int]:
    """Return the number and the capacity of the smallest size class that holds `size` bytes.

    Memory pools keep their free blocks by class. There are four classes to each doubling, which bounds the waste.
    """
    shift = max((size - 1).bit_length() - 3, 6)
    steps = max(-(-size >> shift), 1)
    return 4 * (shift - 6) + steps, steps << shift


def power_of_two_from(number: int) -> int:
    """Return the smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
