"""This module records dispatches in a command buffer, with their descriptors and the barriers between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.engines.gpu.hazards import Footprint, place_barriers
from exprc.engines.gpu.memory.pool import Block
from exprc.engines.gpu.runtime import FAULT_SLOT, BoundDispatch
from exprc.engines.gpu.vulkan.api import NULL, array, ffi, lib, struct, vk
from exprc.engines.gpu.vulkan.device import VulkanDevice
from exprc.engines.gpu.vulkan.recording import CommandPool, CommandRecording

_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER


class DispatchRecorder:
    """This builds Vulkan's structs for some dispatches once, so that recording them for other blocks is quick."""

    def __init__(self, device: VulkanDevice, commands: CommandPool, dispatches: Sequence[BoundDispatch]) -> None:
        self._device = device
        self._commands = commands
        self._dispatches = dispatches
        self._pipelines = [device.pipeline(each.shader, len(each.slots)) for each in dispatches]
        self._labels = [struct("DebugUtilsLabelEXT", pLabelName=array("char", x.label.encode())) for x in dispatches]
        self._pushed = [each.pushed.tobytes() for each in dispatches]
        # Every generated shader binds the fault word, but only one that may write it touches it.
        self._touched = [({*each.slots} - {FAULT_SLOT}) | {*each.written} for each in dispatches]

        # Each dispatch has a descriptor set, and one write covers all of its bindings. The writes point to the rows of
        # `_buffers`, each of which is a VkDescriptorBufferInfo for the block in the slot that `_slots` has there.
        count = len(dispatches)
        self._slots = np.array([slot for each in dispatches for slot in each.slots], np.intp)
        self._buffers = np.zeros((len(self._slots), 3), np.uint64)
        self._sets = array("VkDescriptorSet", count)
        self._writes = array("VkWriteDescriptorSet", count)
        row = ffi.cast("VkDescriptorBufferInfo *", self._buffers.ctypes.data)
        for write, dispatch in zip(self._writes, dispatches, strict=True):
            write.sType = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
            write.descriptorType = _STORAGE
            write.descriptorCount = len(dispatch.slots)
            write.pBufferInfo = row
            row += len(dispatch.slots)
        sizes = array("VkDescriptorPoolSize", [(_STORAGE, len(self._slots))])
        self._pool_info = struct("DescriptorPoolCreateInfo", maxSets=count, poolSizeCount=1, pPoolSizes=sizes)
        layouts = array("VkDescriptorSetLayout", [pipeline.set_layout for pipeline in self._pipelines])
        self._allocation = struct("DescriptorSetAllocateInfo", descriptorSetCount=count, pSetLayouts=layouts)

    def record(self, blocks: Sequence[Block], timestamps: Any = None) -> CommandRecording:
        """Record the dispatches with these blocks in their slots.

        `timestamps` is a query pool, which gets the times before and after them.
        """
        device = self._device
        recording = self._commands.begin()
        recording.keeps_alive = self._pipelines
        commands = recording.commands
        self._bind(recording, blocks)
        barriers, stretches = place_barriers(
            Footprint({blocks[slot] for slot in touched}, {blocks[slot] for slot in dispatch.written})
            for dispatch, touched in zip(self._dispatches, self._touched, strict=True)
        )
        recording.entry = stretches[0]
        recording.exit = stretches[-1] if len(stretches) > 1 else None

        if timestamps:
            lib.vkCmdResetQueryPool(commands, timestamps, 0, 2)
            lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, timestamps, 0)
        for number, dispatch in enumerate(self._dispatches):
            pipeline, pushed = self._pipelines[number], self._pushed[number]
            if barriers[number]:
                recording.barrier()
            device.begin_label(commands, self._labels[number])
            lib.vkCmdBindPipeline(commands, _COMPUTE, pipeline.handle)
            lib.vkCmdBindDescriptorSets(commands, _COMPUTE, pipeline.layout, 0, 1, self._sets + number, 0, NULL)
            lib.vkCmdPushConstants(commands, pipeline.layout, _STAGE, 0, len(pushed), pushed)
            lib.vkCmdDispatch(commands, *dispatch.groups)
            device.end_label(commands)
        if timestamps:
            lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, 1)
        recording.end()
        return recording

    def _bind(self, recording: CommandRecording, blocks: Sequence[Block]) -> None:
        """Fill `_sets` with new descriptor sets, which belong to the recording, and point them to these blocks."""
        self._commands.add_descriptors(recording, self._pool_info, self._allocation, self._sets)
        described = np.array([(block.slab.handle, block.offset, block.capacity) for block in blocks], np.uint64)
        self._buffers[:] = described[self._slots]
        for write, descriptor_set in zip(self._writes, self._sets, strict=True):
            write.dstSet = descriptor_set
        lib.vkUpdateDescriptorSets(self._device.handle, len(self._dispatches), self._writes, 0, NULL)
