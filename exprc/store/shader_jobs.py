"""These jobs tell the kernel store how to name, build and load the GPU's shaders."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from exprc.codegen_spirv.compilers.patches import with_aliased_bindings, with_arguments_read_first, without_unrolling
from exprc.codegen_spirv.compilers.selection import COMPILERS
from exprc.codegen_spirv.dispatches import Dispatch, DispatchPlanner
from exprc.codegen_spirv.generate import generate, profile_for
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, FIRST_ARRAY_BINDING, Profile
from exprc.codegen_spirv.variant import Variant
from exprc.errors import ArgumentError, InternalError
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.loop_nests import one_point
from exprc.store.entries import Artifact, entry_name
from exprc.support.caches import cached_property


@dataclass(frozen=True, eq=False)
class LoadedShader:
    """A loaded shader is what a runtime makes a pipeline from. It is compared by identity, which is fast."""

    spirv: bytes
    pushed: tuple[str, ...]  # These arguments of a dispatch are its push constants, in order.
    spilled: tuple[str, ...]  # It reads these arguments from the plan's parameters, after its scalars.
    needs_full_subgroups: bool  # Cooperative matrices need every invocation of a subgroup to be active.

    @cached_property
    def for_software(self) -> "LoadedShader":
        """This is a generated shader as a software device should get it: with as few loads and stores as it can have.

        lavapipe 22.3 takes about a millisecond to compile each, and an unrolled loop runs no faster there. A schedule's
        `loop_steps` counts every loop as rolled, except those over cooperative matrices, which are left as they are.
        """
        if self.needs_full_subgroups:
            return self
        return replace(self, spirv=with_arguments_read_first(without_unrolling(self.spirv)))


class ShaderJob(NamedTuple):
    """This job builds the shader for one variant of a kernel."""

    kernel: Kernel
    variant: Variant
    profile: Profile
    compiler: str  # This is no part of the name, because any compiler's SPIR-V serves.

    @property
    def target_name(self) -> str:
        return f"SPIR-V ({self.profile})"

    @property
    def name(self) -> str:
        return entry_name(self.kernel.key, self.target_name, self.variant)

    def source(self) -> str:
        return generate(self.kernel, self.variant, self.profile).text

    def build(self) -> Artifact:
        text, pushed, spilled = generate(self.kernel, self.variant, self.profile)
        spirv = COMPILERS[self.compiler].required().compile(text, self.profile)
        if self.variant.general:  # It binds an array once for each of the kernel's buffers that stands for it.
            spirv = with_aliased_bindings(spirv, FIRST_ARRAY_BINDING)
        return Artifact(spirv, [pushed, spilled])

    def load(self, artifact: Artifact) -> LoadedShader:
        pushed, spilled = artifact.arguments
        return LoadedShader(artifact.code, tuple(pushed), tuple(spilled), self.profile.matrix is not None)


class SourceJob(NamedTuple):
    """This job builds a shader that a user has written in GLSL."""

    source: str
    profile: Profile
    compiler: str
    bindings: int  # A pipeline is made for one number of bindings, so each number needs a loaded shader of its own.

    @property
    def target_name(self) -> str:
        return f"SPIR-V ({self.profile})"

    @property
    def name(self) -> str:
        return entry_name("glsl", self.target_name, self.source)

    def build(self) -> Artifact:
        try:
            return Artifact(COMPILERS[self.compiler].required().compile(self.source, self.profile), None)
        except InternalError as error:
            log = error.message.partition("\n")[2]
            raise ArgumentError("bad-kernel", f"a hand-written shader did not compile:\n{log}") from None

    def load(self, artifact: Artifact) -> LoadedShader:
        return LoadedShader(artifact.code, (), (), False)


def shader_job(dispatch: Dispatch, device: Profile, compiler: str) -> ShaderJob:
    """Return the job for the shader that runs this dispatch on a device with this profile."""
    kernel = dispatch.launch.kernel
    return ShaderJob(kernel, dispatch.variant, profile_for(kernel, dispatch.variant, device), compiler)


def general_job(kernel: Kernel, device: Profile, compiler: str) -> ShaderJob:
    """Return the job for the kernel's general variant, which serves any launch of it."""
    (dispatch,) = DispatchPlanner(defaultdict(int), AMPLE_LIMITS, device, general=True).dispatches(one_point(kernel))
    return shader_job(dispatch, device, compiler)
