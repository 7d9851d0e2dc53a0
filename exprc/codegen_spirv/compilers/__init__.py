"""This package drives the shader compilers, which turn GLSL into SPIR-V."""
