"""This module reads a device's features into a profile, and says which features a profile needs enabled."""

from collections.abc import Callable
from typing import Any

from exprc.codegen_spirv.limits.profiles import FLOAT64_SHARED_BYTES, MatrixShape, Profile
from exprc.codegen_spirv.matmul import cooperative
from exprc.engines.gpu.vulkan.api import NULL, array, check, enumerated_names, ffi, lib, out, struct, vk

PORTABILITY = "VK_KHR_portability_subset"  # A device that offers this needs it enabled.
MATRICES = "VK_KHR_cooperative_matrix"

# Each of these is the name of a struct, followed by the features in it that we need.
_STORAGE16 = ("PhysicalDevice16BitStorageFeatures", "storageBuffer16BitAccess")
_FLOAT16 = ("PhysicalDeviceShaderFloat16Int8Features", "shaderFloat16")
_FOR_MATRICES = (
    ("PhysicalDeviceVulkanMemoryModelFeatures", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    ("PhysicalDeviceSubgroupSizeControlFeatures", "computeFullSubgroups"),
    ("PhysicalDeviceCooperativeMatrixFeaturesKHR", "cooperativeMatrix"),
)


def _extensions(device: Any) -> set[str]:
    return enumerated_names(
        "VkExtensionProperties", "extensionName", lib.vkEnumerateDeviceExtensionProperties, device, NULL
    )


def read_profile(function: Callable[[str], Any], device: Any, version: tuple[int, int], shared_bytes: int) -> Profile:
    """Return what shaders may use on a physical device. `function` finds one of the instance's functions by name."""

    def has(since: tuple[int, int], kind: str, *features: str) -> bool:
        """Return whether the device has these features, which can be asked for from Vulkan version `since` on."""
        asked = struct(kind)
        if version >= since:
            function("vkGetPhysicalDeviceFeatures2")(device, struct("PhysicalDeviceFeatures2", pNext=asked))
        return all(getattr(asked, feature) for feature in features)

    controls = struct("PhysicalDeviceFloatControlsProperties")
    subgroups = struct("PhysicalDeviceSubgroupProperties", pNext=controls if version >= (1, 2) else NULL)
    if version >= (1, 1):
        function("vkGetPhysicalDeviceProperties2")(device, struct("PhysicalDeviceProperties2", pNext=subgroups))
    operations = vk.VK_SUBGROUP_FEATURE_BASIC_BIT | vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    in_compute = bool(subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
    has_subgroups = in_compute and subgroups.supportedOperations & operations == operations
    has_matrices = (
        MATRICES in _extensions(device)
        and shared_bytes >= cooperative.SHARED_BYTES
        and all(has((1, 3), *feature) for feature in (_STORAGE16, _FLOAT16, *_FOR_MATRICES))
    )
    features = out("VkPhysicalDeviceFeatures", lib.vkGetPhysicalDeviceFeatures, device)
    float64 = bool(features.shaderFloat64) and shared_bytes >= FLOAT64_SHARED_BYTES
    keeps_in_float32 = bool(controls.shaderSignedZeroInfNanPreserveFloat32)
    keeps_in_float64 = bool(controls.shaderSignedZeroInfNanPreserveFloat64)
    return Profile(
        subgroups=has_subgroups,
        float64=float64,
        keeps_special_values=keeps_in_float32 and (keeps_in_float64 or not float64),
        storage16=has((1, 1), *_STORAGE16),
        float16=has((1, 2), *_FLOAT16),
        matrix=_matrix_shape(function, device, subgroups.subgroupSize) if has_matrices else None,
    )


def _matrix_shape(function: Callable[[str], Any], device: Any, subgroup_size: int) -> MatrixShape | None:
    """Return the largest usable shape of cooperative matrix that multiplies float16 into float32."""
    # `enumerated` does not serve here, because each item needs its sType set beforehand.
    enumerate_shapes = function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    count = ffi.new("uint32_t *")
    check(enumerate_shapes(device, count, NULL))
    offered = array(
        "VkCooperativeMatrixPropertiesKHR", [(vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,)] * count[0]
    )
    check(enumerate_shapes(device, count, offered))
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    wanted = half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR
    shapes = [
        MatrixShape(x.MSize, x.NSize, x.KSize, subgroup_size)
        for x in offered
        if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == wanted and not x.saturatingAccumulation
    ]
    return max(filter(cooperative.is_usable, shapes), default=None)


def enabled_features(device: Any, profile: Profile) -> tuple[Any, list[str]]:
    """Return the chain of feature structs and the extensions that a logical device must enable for a profile.

    They cover all of it but float64, which is one of Vulkan's core features.
    """
    wanted: list[tuple[str, ...]] = []
    extensions = [PORTABILITY] if PORTABILITY in _extensions(device) else []
    if profile.storage16:
        wanted.append(_STORAGE16)
    if profile.float16:
        wanted.append(_FLOAT16)
    if profile.matrix is not None:
        wanted += _FOR_MATRICES
        extensions.append(MATRICES)
    chain = NULL
    for kind, *features in wanted:
        chain = struct(kind, pNext=chain, **dict.fromkeys(features, True))
    return chain, extensions
