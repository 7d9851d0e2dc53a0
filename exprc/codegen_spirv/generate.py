"""This module writes the GLSL for a variant of a kernel, and says which features of a device that GLSL uses."""

from exprc.codegen_spirv.glsl.writer import ShaderWriter, Source
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.codegen_spirv.scalars import host_values
from exprc.codegen_spirv.variant import Variant
from exprc.ir.graph.dtypes import FLOAT64
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.verify import verify


def profile_for(kernel: Kernel, variant: Variant, device: Profile) -> Profile:
    """Return the part of a device's profile that the shader uses. Devices that agree in that part share the shader."""
    on_device = kernel.reached(kernel.roots, host_values(kernel).__contains__)
    has_float64 = FLOAT64 in (*kernel.buffers, *(kernel.body[number].dtype for number in on_device))
    has_single_16_bit_accesses = any(
        kernel.buffers[binding.accesses[0].buffer].size == 2 and not binding.vector for binding in variant.bindings
    )
    matrix = variant.traversal.cooperative_shape
    return Profile(
        subgroups=device.subgroups and variant.traversal.can_use_subgroups,
        float64=device.float64 and has_float64,
        keeps_special_values=device.keeps_special_values,
        storage16=device.storage16 and has_single_16_bit_accesses,
        float16=kernel.native or matrix is not None,
        matrix=matrix,
    )


def generate(kernel: Kernel, variant: Variant, profile: Profile) -> Source:
    """Verify a kernel and write the GLSL for one of its variants."""
    verify(kernel)
    writer = ShaderWriter(kernel, variant, profile)
    variant.traversal.write(writer)
    return writer.finish()
