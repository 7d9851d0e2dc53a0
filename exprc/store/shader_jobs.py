"""The GPU's code, as the store builds and loads it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from exprc.codegen_spirv.compilers.patches import with_aliased_bindings
from exprc.codegen_spirv.compilers.selection import COMPILERS
from exprc.codegen_spirv.dispatches import Dispatch, Dispatcher
from exprc.codegen_spirv.generate import generate, profile_for
from exprc.codegen_spirv.glsl.bindings import FIRST_ARRAY_BINDING
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, Profile
from exprc.codegen_spirv.schedule import Variant
from exprc.errors import ArgumentError, InternalError
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.loop_nests import one_point
from exprc.store.entries import Artifact, entry_name


@dataclass(frozen=True, eq=False)
class LoadedShader:
    spirv: bytes
    pushed: tuple[str, ...]
    spilled: tuple[str, ...]
    needs_full_subgroups: bool


class ShaderJob(NamedTuple):
    kernel: Kernel
    variant: Variant
    profile: Profile
    compiler: str  # no part of the name: any compiler's SPIR-V serves

    @property
    def target_name(self) -> str:
        return f"SPIR-V ({self.profile})"

    @property
    def name(self) -> str:
        return entry_name(self.kernel.key, self.target_name, self.variant)

    def build(self) -> Artifact:
        text, pushed, spilled = generate(self.kernel, self.variant, self.profile)
        spirv = COMPILERS[self.compiler].required().compile(text, self.profile)
        if self.variant.general:  # it has a binding for each way that it reaches an array
            spirv = with_aliased_bindings(spirv, FIRST_ARRAY_BINDING)
        return Artifact(spirv, [pushed, spilled])

    def load(self, artifact: Artifact) -> LoadedShader:
        pushed, spilled = artifact.arguments
        return LoadedShader(artifact.code, tuple(pushed), tuple(spilled), self.profile.matrix is not None)


class SourceJob(NamedTuple):
    """A hand-written shader."""

    source: str
    profile: Profile
    compiler: str
    bindings: int  # a pipeline is made for a number of them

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
    kernel = dispatch.launch.kernel
    return ShaderJob(kernel, dispatch.variant, profile_for(kernel, dispatch.variant, device), compiler)


def general_job(kernel: Kernel, device: Profile, compiler: str) -> ShaderJob:
    (dispatch,) = Dispatcher(defaultdict(int), AMPLE_LIMITS, device, True).dispatches(one_point(kernel))
    return shader_job(dispatch, device, compiler)
