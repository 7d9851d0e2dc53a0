"""A plan's steps as Vulkan's structs, built once so that recording them for other blocks is quick."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.engines.gpu.hazards import Footprint, place_barriers
from exprc.engines.gpu.memory.pool import Block
from exprc.engines.gpu.runtime import FAULT_SLOT, BoundDispatch
from exprc.engines.gpu.vulkan.api import NULL, array, ffi, lib, struct, vk
from exprc.engines.gpu.vulkan.device import VulkanDevice
from exprc.engines.gpu.vulkan.recording import CommandPool, Recording

_COMPUTE, _STAGE = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER


class Script:
    def __init__(self, device: VulkanDevice, commands: CommandPool, steps: Sequence[BoundDispatch]) -> None:
        self._device, self._commands, self._steps = device, commands, steps
        self._pipelines = [device.pipeline(step.shader, len(step.slots)) for step in steps]
        self._labels = [struct("DebugUtilsLabelEXT", pLabelName=array("char", step.label.encode())) for step in steps]
        self._pushed = [step.pushed.tobytes() for step in steps]
        self._touched = [{*step.slots} - {FAULT_SLOT} | {*step.written} for step in steps]

        # A row is a VkDescriptorBufferInfo. One write covers all the bindings of a set.
        self._slots = np.array([slot for step in steps for slot in step.slots], np.intp)
        self._buffers = np.zeros((len(self._slots), 3), np.uint64)
        self._sets = array("VkDescriptorSet", len(steps))
        self._writes = array("VkWriteDescriptorSet", len(steps))
        row = ffi.cast("VkDescriptorBufferInfo *", self._buffers.ctypes.data)
        for write, step in zip(self._writes, steps, strict=True):
            write.sType, write.descriptorType = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, _STORAGE
            write.descriptorCount, write.pBufferInfo = len(step.slots), row
            row += len(step.slots)
        sizes = array("VkDescriptorPoolSize", [(_STORAGE, len(self._slots))])
        self._pool_info = struct("DescriptorPoolCreateInfo", maxSets=len(steps), poolSizeCount=1, pPoolSizes=sizes)
        layouts = array("VkDescriptorSetLayout", [pipeline.set_layout for pipeline in self._pipelines])
        self._allocation = struct("DescriptorSetAllocateInfo", descriptorSetCount=len(steps), pSetLayouts=layouts)

    def record(self, blocks: Sequence[Block], timestamps: Any = None) -> Recording:
        """`timestamps` is a query pool, which gets the time before and after the steps."""
        device, recording = self._device, self._commands.begin()
        commands, recording.uses = recording.commands, self._pipelines
        self._bind(recording, blocks)
        barriers, stretches = place_barriers(
            Footprint({blocks[slot] for slot in touched}, {blocks[slot] for slot in step.written})
            for step, touched in zip(self._steps, self._touched, strict=True)
        )
        recording.entry, recording.exit = stretches[0], stretches[-1] if len(stretches) > 1 else None
        if timestamps:
            lib.vkCmdResetQueryPool(commands, timestamps, 0, 2)
            lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, timestamps, 0)
        for number, (step, pipeline, pushed) in enumerate(zip(self._steps, self._pipelines, self._pushed, strict=True)):
            if barriers[number]:
                recording.barrier()
            device.begin_label(commands, self._labels[number])
            lib.vkCmdBindPipeline(commands, _COMPUTE, pipeline.handle)
            lib.vkCmdBindDescriptorSets(commands, _COMPUTE, pipeline.layout, 0, 1, self._sets + number, 0, NULL)
            lib.vkCmdPushConstants(commands, pipeline.layout, _STAGE, 0, len(pushed), pushed)
            lib.vkCmdDispatch(commands, *step.groups)
            device.end_label(commands)
        if timestamps:
            lib.vkCmdWriteTimestamp(commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps, 1)
        recording.end()
        return recording

    def _bind(self, recording: Recording, blocks: Sequence[Block]) -> None:
        self._commands.add_descriptors(recording, self._pool_info, self._allocation, self._sets)
        described = np.array([(block.slab.handle, block.offset, block.capacity) for block in blocks], np.uint64)
        self._buffers[:] = described[self._slots]
        for write, each in zip(self._writes, self._sets, strict=True):
            write.dstSet = each
        lib.vkUpdateDescriptorSets(self._device.handle, len(self._steps), self._writes, 0, NULL)
