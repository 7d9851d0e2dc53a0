"""Stands for the built-in functions of integers that need a loop."""


def power_modulo(base: int, exponent: int, modulus: int) -> int:
    assert exponent >= 0 and modulus > 0
    result = 1 % modulus
    while exponent:
        if exponent & 1:
            result = result * base % modulus
        base, exponent = base * base % modulus, exponent >> 1
    return result
