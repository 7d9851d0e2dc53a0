"""The shader compilers turn GLSL into SPIR-V."""
