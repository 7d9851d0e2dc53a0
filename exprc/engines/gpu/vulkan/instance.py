"""This module opens the process's Vulkan instance, with its validation layer if asked, and describes each device."""

import functools
import os
from typing import Any

from exprc.codegen_spirv.limits.profiles import Limits
from exprc.engines.gpu.adapters import GET_A_DRIVER, Adapter
from exprc.engines.gpu.lifetime import DriverAccess
from exprc.engines.gpu.vulkan.api import (
    NULL,
    array,
    check,
    enumerated,
    enumerated_names,
    ffi,
    lib,
    out,
    strings,
    struct,
    text,
    vk,
)
from exprc.engines.gpu.vulkan.features import read_profile
from exprc.errors import DeviceError
from exprc.support.diagnostics import say
from exprc.system import SYSTEM

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
DEBUG_UTILS = "VK_EXT_debug_utils"
PORTABILITY = "VK_KHR_portability_enumeration"  # Without this, the loader hides MoltenVK.
NEWEST_VERSION = (1, 3)  # No later version has anything that we use.
LARGEST_PAGE = 1 << 30  # Every device can allocate this much at once.

# Without this setting, newer validation layers see no hazard in what a shader reads or writes.
_SEES_SHADER_ACCESSES = "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC"
# The layer gives this warning on NVIDIA's driver, about a function that exprc never calls.
_NOT_OUR_MESSAGE = "WARNING-vkGetDeviceProcAddr-device"

_KINDS = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}


class Instance:
    """`adapters` describes the devices that can compute. An adapter's index is its place in `physical_devices`."""

    def __init__(self, validated: bool) -> None:
        self.handle = NULL
        get_version = self.function("vkEnumerateInstanceVersion")  # Vulkan 1.0 lacks it.
        self._version = min(_version(out("uint32_t", get_version)), NEWEST_VERSION) if get_version else (1, 0)
        offered = enumerated_names(
            "VkExtensionProperties", "extensionName", lib.vkEnumerateInstanceExtensionProperties, NULL
        )
        extensions = [name for name in (DEBUG_UTILS, PORTABILITY) if name in offered]
        self.has_labels = DEBUG_UTILS in extensions
        self.handle = self._create(extensions, validated)
        if validated:
            self._print_validation_messages()
        self.physical_devices = list(enumerated("VkPhysicalDevice", _enumerate_devices, self.handle))
        described = (self._describe(index, device) for index, device in enumerate(self.physical_devices))
        self.adapters = [adapter for adapter in described if adapter]

    def function(self, name: str) -> Any:
        """Look up a function that the loader need not export. The result is false if it is missing."""
        return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def _create(self, extensions: list[str], validated: bool) -> Any:
        layers, features = [], NULL
        if validated:
            installed = enumerated_names("VkLayerProperties", "layerName", lib.vkEnumerateInstanceLayerProperties)
            if VALIDATION_LAYER not in installed:
                raise DeviceError(
                    "no-validation-layer",
                    "EXPRC_DEBUG=validate needs Vulkan's validation layer: apt install vulkan-validationlayers, "
                    "or install the Vulkan SDK.",
                )
            os.environ.setdefault(_SEES_SHADER_ACCESSES, "1")
            layers, extensions = [VALIDATION_LAYER], [*extensions, "VK_EXT_validation_features"]
            wanted = array(
                "VkValidationFeatureEnableEXT", [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
            )
            features = struct(
                "ValidationFeaturesEXT", enabledValidationFeatureCount=1, pEnabledValidationFeatures=wanted
            )
        major, minor = self._version
        info = struct(
            "InstanceCreateInfo",
            pNext=features,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if PORTABILITY in extensions else 0,
            pApplicationInfo=struct(
                "ApplicationInfo", pEngineName=array("char", b"exprc"), apiVersion=major << 22 | minor << 12
            ),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=strings(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        handle = ffi.new("VkInstance *")
        result = lib.vkCreateInstance(info, NULL, handle)
        if result in (vk.VK_ERROR_INCOMPATIBLE_DRIVER, vk.VK_ERROR_INITIALIZATION_FAILED):
            raise DeviceError("no-device", f"Vulkan found no driver. {GET_A_DRIVER}")
        check(result)
        return handle[0]

    def _print_validation_messages(self) -> None:
        info = struct(
            "DebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
            pfnUserCallback=_message_callback(),
        )
        out("VkDebugUtilsMessengerEXT", self.function("vkCreateDebugUtilsMessengerEXT"), self.handle, info, NULL)

    def _describe(self, index: int, device: Any) -> Adapter | None:
        """Return an adapter for a physical device, or None if it cannot compute."""
        if compute_family(device) is None:
            return None
        properties = out("VkPhysicalDeviceProperties", lib.vkGetPhysicalDeviceProperties, device)
        memory = out("VkPhysicalDeviceMemoryProperties", lib.vkGetPhysicalDeviceMemoryProperties, device)
        heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
        limits = properties.limits
        version = _version(properties.apiVersion)
        page_bytes = 1 << (limits.maxStorageBufferRange.bit_length() - 1)  # A page's size is a power of two.
        bindings = min(
            limits.maxPerStageDescriptorStorageBuffers,
            limits.maxDescriptorSetStorageBuffers,
            limits.maxPerStageResources,
        )
        kind, usable = _KINDS.get(properties.deviceType, "other"), bindings - SYSTEM.vulkan.reserved_bindings
        return Adapter(
            index,
            text(properties.deviceName),
            kind,
            version,
            max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
            read_profile(self.function, device, min(version, self._version), limits.maxComputeSharedMemorySize),
            Limits(usable, min(page_bytes, LARGEST_PAGE), has_cheap_barriers=kind != "software"),
        )


def compute_family(device: Any) -> tuple[int, int] | None:
    """Return the first queue family that computes and the number of bits in its timestamps, or None if none does."""
    families = enumerated("VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, device)
    for number, family in enumerate(families):
        if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT:
            return number, family.timestampValidBits
    return None


def _enumerate_devices(*arguments: Any) -> int:
    """Where drivers are installed and none has a device, some loaders fail instead of listing nothing."""
    result: int = lib.vkEnumeratePhysicalDevices(*arguments)
    return 0 if result == vk.VK_ERROR_INITIALIZATION_FAILED else result


def _version(packed: int) -> tuple[int, int]:
    """Return the major and minor numbers of a version in Vulkan's packed form."""
    return packed >> 22 & 0x7F, packed >> 12 & 0x3FF


def _print_message(severity: int, kinds: int, data: Any, user: Any) -> int:
    """Print a message with its name, which only older layers put into the text."""
    name, message = text(data.pMessageIdName) if data.pMessageIdName else "", text(data.pMessage)
    if name != _NOT_OUR_MESSAGE:
        say("validate", message if name in message else f"{name}: {message}")
    return 0


@functools.cache
def _message_callback() -> Any:
    """This is made only for validation, because some systems refuse the executable memory that it takes."""
    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", _print_message)


_instances: dict[bool, Instance] = {}  # They last as long as the process.
_driver = DriverAccess()


def open_instance(validated: bool = False) -> Instance:
    """Return the process's instance with the validation layer, or the one without it."""
    with _driver.lock:
        if validated not in _instances:
            _driver.refuse_after_fork()  # This comes first, because another thread may fork while the driver starts.
            _instances[validated] = Instance(validated)
        return _instances[validated]
