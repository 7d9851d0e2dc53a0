"""This package lets exprc work on the arrays of other libraries."""
