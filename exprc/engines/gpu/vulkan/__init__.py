"""The runtime that calls Vulkan directly."""
