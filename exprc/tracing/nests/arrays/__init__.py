"""Compiles the views, formulas and reductions of a nest's arrays to loops inside its kernel."""
