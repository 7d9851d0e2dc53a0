"""This module opens a logical device. All engines of a process that use the same GPU share it and its pipelines."""

import os
import weakref
from typing import Any

import numpy as np

from exprc.codegen_spirv.limits.profiles import PUSHED_WORDS
from exprc.engines.gpu.adapters import Adapter
from exprc.engines.gpu.vulkan.api import NULL, array, create, ffi, lib, out, strings, struct, vk
from exprc.engines.gpu.vulkan.features import enabled_features
from exprc.engines.gpu.vulkan.instance import Instance, compute_family
from exprc.errors import InternalError
from exprc.store.kernel_store import MAX_KERNELS
from exprc.store.shader_jobs import LoadedShader
from exprc.support import forks
from exprc.support.caches import BoundedCache

_REQUIRE_FULL_SUBGROUPS = 2  # The `vulkan` package lacks this member of VkPipelineShaderStageCreateFlagBits.


class Pipeline:
    """A pipeline is a shader as the driver has compiled it. It lives until the cache and all recordings let it go."""

    def __init__(self, device: Any, handle: Any, set_layout: Any, layout: Any) -> None:
        self.handle = handle
        self.set_layout = set_layout
        self.layout = layout
        weakref.finalize(self, _destroy_pipeline, device, handle, os.getpid()).atexit = False


def _destroy_pipeline(device: Any, handle: Any, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must not call the driver.
        lib.vkDestroyPipeline(device, handle, NULL)


def _label_command(instance: Instance, name: str) -> Any:
    """Return a command that labels work for graphics debuggers, or a function that does nothing if there is none."""
    return instance.function(name) if instance.has_labels else lambda *_: None


class VulkanDevice:
    """A VulkanDevice has one compute queue, which its engines take turns at, and a cache of pipelines."""

    def __init__(self, instance: Instance, adapter: Adapter) -> None:
        physical = instance.physical_devices[adapter.index]
        if (family := compute_family(physical)) is None:
            raise InternalError("no-queue", f"{adapter.name} has no queue that computes.")
        self.adapter = adapter
        self.family, self.timestamp_bits = family
        properties = out("VkPhysicalDeviceProperties", lib.vkGetPhysicalDeviceProperties, physical)
        self.seconds_per_tick = properties.limits.timestampPeriod * 1e-9
        self._memory = out("VkPhysicalDeviceMemoryProperties", lib.vkGetPhysicalDeviceMemoryProperties, physical)
        features, extensions = enabled_features(physical, adapter.profile)
        self.handle = create(
            "Device",
            physical,
            pNext=features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=struct(
                "DeviceQueueCreateInfo",
                queueFamilyIndex=self.family,
                queueCount=1,
                pQueuePriorities=array("float", [1]),
            ),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
            pEnabledFeatures=ffi.new("VkPhysicalDeviceFeatures *", {"shaderFloat64": adapter.profile.float64}),
        )
        self.queue = out("VkQueue", lib.vkGetDeviceQueue, self.handle, self.family, 0)
        # The lock is reentrant, because the garbage collector may close an engine while it is held.
        self.queue_lock = forks.new_lock()
        self.is_lost = False
        self.begin_label = _label_command(instance, "vkCmdBeginDebugUtilsLabelEXT")
        self.end_label = _label_command(instance, "vkCmdEndDebugUtilsLabelEXT")
        self._driver_cache = create("PipelineCache", self.handle)
        self._pipelines: BoundedCache[LoadedShader, Pipeline] = BoundedCache(MAX_KERNELS)
        self._layouts: dict[int, tuple[Any, Any]] = {}  # The key is the number of bindings.
        self._pipeline_lock = forks.new_lock()

    def memory_type(self, allowed: int, needed: int, wanted: int = 0) -> int:
        """Return the first `allowed` memory type with the `needed` properties, and with the `wanted` if any has them.

        All three are bit masks. Vulkan lists a type before those with more properties or less speed, and always has one
        with what we need.
        """
        flags = [self._memory.memoryTypes[number].propertyFlags for number in range(self._memory.memoryTypeCount)]
        candidates = [number for number in range(len(flags)) if allowed >> number & 1]
        fitting = [number for number in candidates if flags[number] & needed == needed]
        return max(fitting, key=lambda number: flags[number] & wanted == wanted)

    def pipeline(self, shader: LoadedShader, bindings: int) -> Pipeline:
        with self._pipeline_lock:
            return self._pipelines.get(shader) or self._pipelines.keep(shader, self._new_pipeline(shader, bindings))

    def _new_pipeline(self, shader: LoadedShader, bindings: int) -> Pipeline:
        if bindings not in self._layouts:
            self._layouts[bindings] = self._new_layouts(bindings)
        set_layout, layout = self._layouts[bindings]
        code = ffi.from_buffer("uint32_t[]", np.frombuffer(shader.spirv, np.uint32))
        module = create("ShaderModule", self.handle, codeSize=len(shader.spirv), pCode=code)
        try:
            stage = struct(
                "PipelineShaderStageCreateInfo",
                flags=_REQUIRE_FULL_SUBGROUPS if shader.needs_full_subgroups else 0,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName=array("char", b"main"),
            )
            info = struct("ComputePipelineCreateInfo", stage=stage[0], layout=layout)
            handle = out("VkPipeline", lib.vkCreateComputePipelines, self.handle, self._driver_cache, 1, info, NULL)
        finally:
            lib.vkDestroyShaderModule(self.handle, module, NULL)
        return Pipeline(self.handle, handle, set_layout, layout)

    def _new_layouts(self, count: int) -> tuple[Any, Any]:
        """Return the descriptor set layout and the pipeline layout for a shader with this many storage buffers."""
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [(number, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, stage) for number in range(count)]
        set_layout = create(
            "DescriptorSetLayout",
            self.handle,
            bindingCount=count,
            pBindings=array("VkDescriptorSetLayoutBinding", bindings),
        )
        layout = create(
            "PipelineLayout",
            self.handle,
            setLayoutCount=1,
            pSetLayouts=array("VkDescriptorSetLayout", [set_layout]),
            pushConstantRangeCount=1,
            pPushConstantRanges=array("VkPushConstantRange", [(stage, 0, 4 * PUSHED_WORDS)]),
        )
        return set_layout, layout


_devices: dict[tuple[Instance, int], VulkanDevice] = {}
_lock = forks.new_lock()


def open_device(instance: Instance, adapter: Adapter) -> VulkanDevice:
    """Return the process's device for this adapter, opening it anew if it has been lost."""
    key = instance, adapter.index
    with _lock:
        if key not in _devices or _devices[key].is_lost:
            _devices[key] = VulkanDevice(instance, adapter)
        return _devices[key]
