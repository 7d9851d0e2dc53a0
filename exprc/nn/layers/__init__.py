"""This package has the layers. Each takes an expression, a tensor or an array, and returns an expression."""
