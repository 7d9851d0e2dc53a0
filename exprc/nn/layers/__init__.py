"""The layers. Each takes an expression, a tensor or an array, and gives an expression."""
