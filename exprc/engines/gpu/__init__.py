"""The GPU engine. `vulkan/` and `kompute.py` are its two runtimes, and only they call a driver."""
