"""This package writes LLVM IR as text, and compiles it to object code."""
