"""This is the runtime that calls Vulkan directly.

A process has one `Instance`, and one `VulkanDevice` for each GPU. Each engine has a `VulkanRuntime` of its own, which
queues the command buffers that `recorder.py` fills. All of them call the library through `api.py`.
"""
