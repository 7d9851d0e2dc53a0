"""Primitives are the named operations that every engine has, and users may register more."""
