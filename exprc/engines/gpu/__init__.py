"""The GPU engine runs plans as SPIR-V shaders on a Vulkan device.

`backend.py` is the way in, and `executable.py` is what a call runs. Both reach the device through the interface in
`runtime.py`. `vulkan/` and `kompute.py` are its two implementations, and only they call a driver.
"""
