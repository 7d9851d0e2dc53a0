"""Lowering turns a fused group of nodes into a kernel and the numbers to launch it with."""
