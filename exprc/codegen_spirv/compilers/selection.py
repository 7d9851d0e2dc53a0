"""This module describes each shader compiler and chooses one. None is loaded before it has something to compile."""

import abc
import dataclasses
import importlib.util
import shutil
import subprocess
from typing import Self

from exprc.codegen_spirv.compilers import glslang
from exprc.codegen_spirv.compilers.patches import with_float64_controls, with_ordered_barriers
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.errors import DeviceError
from exprc.system import SYSTEM

BUILD_FROM_SOURCE = "run `make kompute` in exprc's source folder"


class Compiler(abc.ABC):
    """A compiler turns GLSL into SPIR-V. To add one, write a subclass and list it in `COMPILERS`."""

    name: str
    how_to_get: str  # An error message gives this advice when the compiler is missing.

    @abc.abstractmethod
    def is_available(self) -> bool: ...

    @abc.abstractmethod
    def _compile(self, text: str, profile: Profile) -> bytes: ...

    def compile(self, text: str, profile: Profile) -> bytes:
        """Return the SPIR-V of a compute shader that uses the features of this profile."""
        spirv = self._compile(text, profile)
        return with_float64_controls(spirv) if profile.float64 else spirv

    def required(self) -> Self:
        """Return the compiler, or raise a `DeviceError` if it is not installed."""
        if not self.is_available():
            raise DeviceError("no-compiler", f"the shader compiler {self.name} is missing: {self.how_to_get}.")
        return self

    def restrict(self, profile: Profile) -> Profile:
        """Return the part of a device's profile that this compiler can use."""
        return profile


class _Glslang(Compiler):
    name = "glslang"
    how_to_get = SYSTEM.vulkan.how_to_get_glslang

    def is_available(self) -> bool:
        return bool(glslang.library_paths())

    def _compile(self, text: str, profile: Profile) -> bytes:
        if profile.is_spirv_1_0:
            return glslang.compile_shader(text, vulkan_minor=0, spirv_minor=0)
        return glslang.compile_shader(text, vulkan_minor=1, spirv_minor=3)


class _Glslc(Compiler):
    name = "glslc"
    how_to_get = SYSTEM.vulkan.how_to_get_glslc

    def is_available(self) -> bool:
        return shutil.which("glslc") is not None

    def _compile(self, text: str, profile: Profile) -> bytes:
        target = f"--target-env=vulkan1.{0 if profile.is_spirv_1_0 else 1}"
        try:
            done = subprocess.run(
                ["glslc", "-fshader-stage=compute", target, "-o", "-", "-"], input=text.encode(), capture_output=True
            )
        except OSError as error:
            raise DeviceError("no-compiler", f"glslc did not start: {error}. To get it: {self.how_to_get}.") from None
        if done.returncode:
            raise glslang.shader_error(done.stderr.decode(errors="replace"))
        return done.stdout

    def restrict(self, profile: Profile) -> Profile:
        return dataclasses.replace(profile, matrix=None)  # Debian's glslc is too old for cooperative matrices.


class _Pyshaderc(Compiler):
    name = "pyshaderc"
    how_to_get = BUILD_FROM_SOURCE

    def is_available(self) -> bool:
        return importlib.util.find_spec("pyshaderc") is not None

    def _compile(self, text: str, profile: Profile) -> bytes:
        import pyshaderc

        try:
            spirv = pyshaderc.compile_into_spirv(text.encode(), "comp", "kernel", optimization="zero")
        except pyshaderc.CompilationError as error:
            raise glslang.shader_error(str(error)) from None
        return with_ordered_barriers(bytes(spirv))

    def restrict(self, profile: Profile) -> Profile:
        return Profile()


COMPILERS = {compiler.name: compiler for compiler in (_Glslang(), _Glslc(), _Pyshaderc())}


def choose_compiler(name: str | None) -> Compiler:
    """Return the compiler called `name`, or without a name the first that is installed.

    If none is, return the easiest to install. That is no error yet, because registries may hold every shader needed.
    """
    if name is None:
        easiest = COMPILERS[SYSTEM.vulkan.easiest_compiler]
        return next((compiler for compiler in COMPILERS.values() if compiler.is_available()), easiest)
    if not (isinstance(name, str) and name in COMPILERS):
        known = ", ".join(COMPILERS)
        raise DeviceError("unknown-compiler", f"no shader compiler is called {name!r}. Use one of {known}.")
    return COMPILERS[name].required()
