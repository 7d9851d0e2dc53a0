"""Checked constructors of nodes, with NumPy's rules. The DSL and the engine primitives are written over these."""
