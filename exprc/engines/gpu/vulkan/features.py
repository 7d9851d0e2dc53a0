"""From a device's features to a profile, and from a profile to the features that a logical device enables."""

from collections.abc import Callable
from typing import Any

from exprc.codegen_spirv.limits.profiles import FLOAT64_SHARED_BYTES, MatrixShape, Profile
from exprc.codegen_spirv.matmul import cooperative
from exprc.engines.gpu.vulkan.api import NULL, array, check, ffi, lib, names, out, struct, vk

PORTABILITY = "VK_KHR_portability_subset"  # a device that offers it needs it enabled
MATRICES = "VK_KHR_cooperative_matrix"

# Each is a struct, and the features in it.
_STORAGE16 = ("PhysicalDevice16BitStorageFeatures", "storageBuffer16BitAccess")
_FLOAT16 = ("PhysicalDeviceShaderFloat16Int8Features", "shaderFloat16")
_FOR_MATRICES = (
    ("PhysicalDeviceVulkanMemoryModelFeatures", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    ("PhysicalDeviceSubgroupSizeControlFeatures", "computeFullSubgroups"),
    ("PhysicalDeviceCooperativeMatrixFeaturesKHR", "cooperativeMatrix"),
)


def _extensions(device: Any) -> set[str]:
    return names("VkExtensionProperties", "extensionName", lib.vkEnumerateDeviceExtensionProperties, device, NULL)


def read_profile(function: Callable[[str], Any], device: Any, version: tuple[int, int], shared_bytes: int) -> Profile:
    """`function` finds one of the instance's by name."""

    def has(since: tuple[int, int], kind: str, *features: str) -> bool:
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
    has_matrices = (
        MATRICES in _extensions(device)
        and shared_bytes >= cooperative.SHARED_BYTES
        and all(has((1, 3), *feature) for feature in (_STORAGE16, _FLOAT16, *_FOR_MATRICES))
    )
    features = out("VkPhysicalDeviceFeatures", lib.vkGetPhysicalDeviceFeatures, device)
    float64 = bool(features.shaderFloat64) and shared_bytes >= FLOAT64_SHARED_BYTES
    return Profile(
        subgroups=in_compute and subgroups.supportedOperations & operations == operations,
        float64=float64,
        keeps_special_values=bool(controls.shaderSignedZeroInfNanPreserveFloat32)
        and bool(controls.shaderSignedZeroInfNanPreserveFloat64 or not float64),
        storage16=has((1, 1), *_STORAGE16),
        float16=has((1, 2), *_FLOAT16),
        matrix=_matrix_shape(function, device, subgroups.subgroupSize) if has_matrices else None,
    )


def _matrix_shape(function: Callable[[str], Any], device: Any, subgroup_size: int) -> MatrixShape | None:
    """The largest that multiplies float16 into float32."""
    enumerate_shapes, count = function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"), ffi.new("uint32_t *")
    check(enumerate_shapes(device, count, NULL))
    offered = array(
        "VkCooperativeMatrixPropertiesKHR", [(vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,)] * count[0]
    )
    check(enumerate_shapes(device, count, offered))
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    shapes = [
        MatrixShape(x.MSize, x.NSize, x.KSize, subgroup_size)
        for x in offered
        if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == (half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR)
        and not x.saturatingAccumulation
    ]
    return max(filter(cooperative.is_usable, shapes), default=None)


def enabled_features(device: Any, profile: Profile) -> tuple[Any, list[str]]:
    """The chain of structs and the extensions, for all of the profile but float64."""
    has_matrices, chain = profile.matrix is not None, NULL
    wanted = [
        *[_STORAGE16] * profile.storage16,
        *[_FLOAT16] * profile.float16,
        *_FOR_MATRICES * has_matrices,
    ]
    for kind, *features in wanted:
        chain = struct(kind, pNext=chain, **dict.fromkeys(features, True))
    return chain, [PORTABILITY] * (PORTABILITY in _extensions(device)) + [MATRICES] * has_matrices
