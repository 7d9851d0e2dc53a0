"""This package turns kernels into Vulkan compute shaders. It needs no device, only a description of one.

`dispatches.py` cuts a launch into dispatches that fit a device, and chooses a variant for each. `generate.py` writes
the GLSL of a variant, and `compilers/` turns that into SPIR-V. `forms.py` leads to the code for each form of kernel.
"""
