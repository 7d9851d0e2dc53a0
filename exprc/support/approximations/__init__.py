"""The math functions of both code generators are built from these polynomials and constants."""
