"""This module allocates and recycles command buffers, along with the descriptors that they bind."""

from collections import deque
from typing import Any

from exprc.engines.gpu.hazards import Footprint
from exprc.engines.gpu.vulkan.api import NULL, array, check, create, lib, out, struct, vk
from exprc.engines.gpu.vulkan.device import VulkanDevice

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_FOR_DEVICE = struct("MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_FOR_HOST = struct("MemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT)
_REPLAYABLE = struct("CommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)


class CommandRecording:
    """A recording is a command buffer that may be submitted many times.

    It goes back to its pool when it is collected, so whoever submits it must hold it until the device is done with it.
    """

    __slots__ = ("_spent", "commands", "descriptors", "entry", "exit", "keeps_alive")

    # These are what it touches before its first barrier, and after its last. Without a barrier, it has no `exit`.
    entry: Footprint
    exit: Footprint | None

    def __init__(self, spent: deque[tuple[Any, Any]], commands: Any) -> None:
        self.descriptors = NULL
        self.commands = commands
        self._spent = spent
        self.exit = None
        self.keeps_alive: object = None  # This holds whatever its commands need, such as pipelines.

    def __del__(self) -> None:
        """This runs at any moment and on any thread, so it leaves the command pool alone."""
        if hasattr(self, "_spent"):  # Ctrl-C may have cut `__init__` short.
            self._spent.append((self.commands, self.descriptors))

    def barrier(self) -> None:
        """Add a barrier. It covers all memory, because drivers flush whole caches whatever range is named."""
        lib.vkCmdPipelineBarrier(self.commands, _STAGES, _STAGES, 0, 1, _FOR_DEVICE, 0, NULL, 0, NULL)

    def show_to_host(self) -> None:
        """Make the device's writes visible to the host, which a fence alone does not do."""
        host = vk.VK_PIPELINE_STAGE_HOST_BIT
        lib.vkCmdPipelineBarrier(self.commands, _STAGES, host, 0, 1, _FOR_HOST, 0, NULL, 0, NULL)

    def end(self) -> None:
        check(lib.vkEndCommandBuffer(self.commands))


class CommandPool:
    """A CommandPool makes one runtime's recordings, and reuses the command buffers of those that were collected."""

    def __init__(self, device: VulkanDevice) -> None:
        self._device = device.handle
        reusable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        self._pool = create("CommandPool", device.handle, flags=reusable, queueFamilyIndex=device.family)
        self._allocation = struct("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        self._spent: deque[tuple[Any, Any]] = deque()  # Each is a command buffer and its descriptor pool.
        self._descriptor_pools: set[Any] = set()

    def begin(self) -> CommandRecording:
        """Return an empty recording that is ready for commands."""
        if self._spent:
            commands, descriptors = self._spent.pop()
            check(lib.vkResetCommandBuffer(commands, 0))  # An error may have left it half recorded.
            self._destroy(descriptors)
        else:
            commands = out("VkCommandBuffer", lib.vkAllocateCommandBuffers, self._device, self._allocation)
        check(lib.vkBeginCommandBuffer(commands, _REPLAYABLE))
        return CommandRecording(self._spent, commands)

    def add_descriptors(self, recording: CommandRecording, pool_info: Any, allocation: Any, sets: Any) -> None:
        """Fill `sets` from a new descriptor pool that lasts as long as the recording."""
        pool = out("VkDescriptorPool", lib.vkCreateDescriptorPool, self._device, pool_info, NULL)
        self._descriptor_pools.add(pool)
        recording.descriptors = allocation.descriptorPool = pool
        check(lib.vkAllocateDescriptorSets(self._device, allocation, sets))

    def _destroy(self, descriptors: Any) -> None:
        if descriptors:
            self._descriptor_pools.remove(descriptors)
            lib.vkDestroyDescriptorPool(self._device, descriptors, NULL)

    def trim(self) -> None:
        """Free the command buffers that are waiting to be reused."""
        while self._spent:
            commands, descriptors = self._spent.pop()
            lib.vkFreeCommandBuffers(self._device, self._pool, 1, array("VkCommandBuffer", [commands]))
            self._destroy(descriptors)

    def close(self) -> None:
        lib.vkDestroyCommandPool(self._device, self._pool, NULL)
        for descriptors in list(self._descriptor_pools):
            self._destroy(descriptors)
