"""The polynomials and constants that the math functions of both code generators are built from."""
