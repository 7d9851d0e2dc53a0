"""Kernels as Vulkan compute shaders: schedules, GLSL, and the compilers that turn it into SPIR-V."""
