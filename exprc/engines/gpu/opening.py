"""This module makes a backend from `GpuEngine`'s arguments. A runtime is imported only when it is asked for."""

from exprc.codegen_spirv.compilers.selection import choose_compiler
from exprc.config import Settings
from exprc.engines.gpu.adapters import choose_adapter
from exprc.engines.gpu.backend import GpuBackend
from exprc.engines.gpu.runtime import Runtime
from exprc.errors import DeviceError

RUNTIMES = ("vulkan", "kompute")


def open_backend(device: int | str | None, runtime: str | None, compiler: str | None, settings: Settings) -> GpuBackend:
    if runtime is not None and runtime not in RUNTIMES:
        raise DeviceError("unknown-runtime", f"no GPU runtime is called {runtime!r}. Use one of {', '.join(RUNTIMES)}.")
    chosen_compiler = choose_compiler(compiler)  # A bad name is refused before any device is opened.
    return GpuBackend(_open_runtime(device, runtime, "validate" in settings.debug), chosen_compiler, settings)


def _open_runtime(device: int | str | None, name: str | None, validated: bool) -> Runtime:
    """Both runtimes find the device through our own Vulkan instance, so they agree on its index and limits."""
    from exprc.engines.gpu.vulkan.instance import open_instance

    instance = open_instance(validated)
    adapter = choose_adapter(instance.adapters, device)
    if name == "kompute":
        from exprc.engines.gpu.kompute import KomputeRuntime

        return KomputeRuntime(adapter)
    from exprc.engines.gpu.vulkan.device import open_device
    from exprc.engines.gpu.vulkan.runtime import VulkanRuntime

    return VulkanRuntime(open_device(instance, adapter))
