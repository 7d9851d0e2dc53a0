"""From a kernel and a variant to GLSL."""

from exprc.codegen_spirv.glsl.writer import ShaderWriter, Source
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.codegen_spirv.matmul.cooperative import CooperativeTraversal
from exprc.codegen_spirv.reduce import ReduceTraversal
from exprc.codegen_spirv.scalars import prepared_values
from exprc.codegen_spirv.schedule import Variant
from exprc.ir.graph.dtypes import FLOAT64
from exprc.ir.kernel.kernel import Kernel, operands_of
from exprc.ir.kernel.verify import verify


def profile_for(kernel: Kernel, variant: Variant, device: Profile) -> Profile:
    """What the shader uses of a device's profile. Devices that differ in nothing else share the shader."""
    arrays = [(kernel.buffers[binding.accesses[0].buffer], binding.vector) for binding in variant.bindings]
    on_device = kernel.reached(operands_of(kernel.stores), prepared_values(kernel).__contains__)
    traversal = variant.traversal
    matrix = traversal.shape if isinstance(traversal, CooperativeTraversal) else None
    return Profile(
        subgroups=device.subgroups and isinstance(traversal, ReduceTraversal) and traversal.whole_group,
        float64=device.float64 and FLOAT64 in (*kernel.buffers, *(kernel.body[number].dtype for number in on_device)),
        keeps_special_values=device.keeps_special_values,
        storage16=device.storage16 and any(dtype.size == 2 and not vector for dtype, vector in arrays),
        float16=kernel.native or matrix is not None,
        matrix=matrix,
    )


def generate(kernel: Kernel, variant: Variant, profile: Profile) -> Source:
    verify(kernel)
    writer = ShaderWriter(kernel, variant, profile)
    variant.traversal.write(writer)
    return writer.finish()
