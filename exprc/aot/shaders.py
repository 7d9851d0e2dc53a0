"""The shader store: one for the process, shared by all engines."""

import threading
from dataclasses import dataclass

from exprc.caches import BoundedCache
from exprc.codegen_spirv.compilers import Compiler
from exprc.codegen_spirv.generate import generate
from exprc.codegen_spirv.profiles import Profile
from exprc.codegen_spirv.schedule import Variant
from exprc.ir.kernel import Kernel

MAX_SHADERS = 2048


@dataclass(frozen=True, eq=False)
class Shader:
    spirv: bytes
    pushed: tuple[str, ...]
    spilled: tuple[str, ...]


_compiled: BoundedCache[tuple[Kernel, Variant, Profile, str], Shader] = BoundedCache(MAX_SHADERS)
_lock = threading.Lock()


def gpu_kernel(kernel: Kernel, variant: Variant, profile: Profile, compiler: Compiler) -> tuple[Shader, bool]:
    """The shader, and whether this call compiled it. Threads that need the same one wait for one compile."""
    key = (kernel, variant, profile, compiler.name)
    with _lock:
        if found := _compiled.get(key):
            return found, False
        text, pushed, spilled = generate(kernel, variant, profile)
        return _compiled.keep(key, Shader(compiler.compile(text, profile), pushed, spilled)), True
