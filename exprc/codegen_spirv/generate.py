"""From a kernel and a variant to GLSL."""

from exprc.codegen_spirv.profiles import Profile
from exprc.codegen_spirv.schedule import Variant
from exprc.codegen_spirv.writer import ShaderWriter, Source
from exprc.ir.kernel import Kernel
from exprc.ir.verify import verify


def generate(kernel: Kernel, variant: Variant, profile: Profile) -> Source:
    verify(kernel)
    writer = ShaderWriter(kernel, variant, profile)
    variant.traversal.write(writer)
    return writer.finish()
