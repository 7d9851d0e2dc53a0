"""`GpuEngine` is what users make. `import exprc` loads this module, and no other of the GPU's."""

import functools

from exprc.config import read_settings
from exprc.engines.engine import ComputeEngine, reopened


class GpuEngine(ComputeEngine):
    """A GpuEngine runs expressions as SPIR-V on a Vulkan device.

    `device` is an index or a part of a name. It defaults to NN_VULKAN_DEVICE, else the first discrete, integrated,
    virtual or software device, in that order. `runtime` is "vulkan" (the default) or "kompute". `compiler` is
    "glslang", "glslc" or "pyshaderc", and defaults to the first of them that is installed.

    A `strict` engine runs only kernels from registries; the default is NN_STRICT_CLOSED_WORLD. `precision="native"`
    allows float16 arithmetic in elementwise kernels whose arrays are all float16.
    """

    def __init__(
        self,
        device: int | str | None = None,
        runtime: str | None = None,
        compiler: str | None = None,
        *,
        strict: bool | None = None,
        precision: str | None = None,
    ) -> None:
        # A program for the CPU alone never waits for this import.
        from exprc.engines.gpu.opening import open_backend

        self._reopen = functools.partial(
            reopened, GpuEngine, device, runtime, compiler, strict=strict, precision=precision
        )
        settings = read_settings(strict, precision)
        self._gpu = open_backend(settings.vulkan_device if device is None else device, runtime, compiler, settings)
        super().__init__(self._gpu, settings)

    def __repr__(self) -> str:
        runtime, compiler = self._gpu.runtime, self._gpu.compiler
        return f"GpuEngine(device={runtime.adapter.name!r}, runtime={runtime.name!r}, compiler={compiler.name!r})"


def is_software(engine: GpuEngine) -> bool:
    """Return whether the engine's device is a program on the CPU, whose speed says nothing of a GPU's."""
    return engine._gpu.runtime.adapter.kind == "software"
