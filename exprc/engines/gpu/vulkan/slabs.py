"""A slab is a Vulkan buffer with memory of its own, which is either the device's or mapped for the host."""

import numpy as np

from exprc.engines.gpu.runtime import Bytes, out_of_memory
from exprc.engines.gpu.vulkan.api import NULL, check, create, ffi, lib, out, struct, vk
from exprc.engines.gpu.vulkan.device import VulkanDevice
from exprc.errors import OutOfMemoryError

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
# Each of these is the properties that a memory type needs, and those that it should have if possible.
_LOCAL = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)
# The host reads uncached memory a hundred times more slowly.
_MAPPED = (
    vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
)


class VulkanSlab:
    """A slab stays in the set `living` until it is freed, so that its runtime can free all that are left."""

    data: Bytes  # Only a mapped slab has this view of its memory.

    def __init__(self, device: VulkanDevice, size: int, living: set["VulkanSlab"], mapped: bool) -> None:
        self._device = device.handle
        self._living = living
        self._memory = NULL
        self.buffer = create("Buffer", device.handle, size=size, usage=_USAGE)
        self.handle = int(ffi.cast("uintptr_t", self.buffer))  # This is the buffer as a number, for NumPy's tables.
        living.add(self)
        needs = out("VkMemoryRequirements", lib.vkGetBufferMemoryRequirements, device.handle, self.buffer)
        kind = device.memory_type(needs.memoryTypeBits, *(_MAPPED if mapped else _LOCAL))
        info = struct("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=kind)
        try:
            self._memory = out("VkDeviceMemory", lib.vkAllocateMemory, device.handle, info, NULL)
            check(lib.vkBindBufferMemory(device.handle, self.buffer, self._memory, 0))
        except OutOfMemoryError:
            self.free()
            raise out_of_memory(device.adapter, f"{size:,} more bytes") from None
        if mapped:
            start = out("void *", lib.vkMapMemory, device.handle, self._memory, 0, size, 0)
            self.data = np.frombuffer(ffi.buffer(start, size), np.uint8)

    def free(self) -> None:
        self._living.remove(self)
        lib.vkDestroyBuffer(self._device, self.buffer, NULL)
        lib.vkFreeMemory(self._device, self._memory, NULL)
