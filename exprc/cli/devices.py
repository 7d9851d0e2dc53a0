"""The command `exprc devices` lists the CPU, the GPUs, the optional parts and the registries that exprc finds."""

from importlib import metadata

from rich.table import Table

from exprc import CpuEngine, DeviceError
from exprc.cli.cache import describe_cache
from exprc.cli.output import plain_console
from exprc.codegen_cpu.targets import host_targets
from exprc.codegen_spirv.compilers.selection import BUILD_FROM_SOURCE, COMPILERS, choose_compiler
from exprc.config import read_settings
from exprc.engines.gpu import kompute
from exprc.engines.gpu.adapters import choose_adapter
from exprc.errors import RegistryError
from exprc.nn.pretrained.extra import INSTALL_COMMAND, PACKAGES
from exprc.store.manifest import read_manifest
from exprc.store.registries import Registry, registries
from exprc.system import SYSTEM

_NO_REGISTRY = "none; a wheel has one built in, and scan-exprs builds one for EXPRC_REGISTRY"


def devices() -> None:
    """Show what exprc runs on here, and how to get what is missing."""
    from llvmlite import binding  # It is slow to load, and other commands may end before they need it.

    llvm = ".".join(map(str, binding.llvm_version_info))
    rows = {
        "CPU": binding.get_host_cpu_name(),
        **_cpu(),
        "LLVM": f"{llvm} (llvmlite {metadata.version('llvmlite')})",
        **_gpus(),
        **_shader_compilers(),
        "Kompute": _optional_part("runtime", kompute.is_available(), BUILD_FROM_SOURCE),
        "Registries": "\n".join(map(_registry, registries(read_settings().registries))) or _NO_REGISTRY,
        "Disk cache": describe_cache(),
        **{package: _optional_version(package) for package in PACKAGES},
    }
    table = Table.grid("", "", padding=(0, 2))
    for name, value in rows.items():
        table.add_row(name, value)
    plain_console().print(table)


def _cpu() -> dict[str, str]:
    try:
        engine = CpuEngine()
    except DeviceError as error:
        if error.code != "unsupported-platform":
            raise
        return {"CPU target": f"none: {error.message}"}
    settings = read_settings()
    follows_openmp = settings.openmp_threads and not settings.threads
    origin = "from OMP_NUM_THREADS; override" if follows_openmp else "set"
    return {
        "CPU target": f"{engine.target} (set with EXPRC_CPU_TARGET)",
        "Runnable targets": ", ".join(target.name for target in host_targets()),
        "Threads": f"{engine.threads}, on {SYSTEM.usable_cpus()} usable CPUs ({origin} with EXPRC_NUM_THREADS)",
    }


def _gpus() -> dict[str, str]:
    rows = {}
    try:
        from exprc.engines.gpu.vulkan.instance import open_instance

        adapters = open_instance().adapters
        for adapter in adapters:
            version, limits = ".".join(map(str, adapter.version)), adapter.limits
            rows[f"GPU {adapter.index}"] = (
                f"{adapter.name}: {adapter.kind}, Vulkan {version}, {adapter.memory_bytes >> 20:,} MB\n"
                f"{adapter.profile}; {limits.bindings:,} bindings of {limits.page_bytes >> 20:,} MB"
            )
        rows["GPU in use"] = (
            f"{choose_adapter(adapters, read_settings().vulkan_device).index} (set with NN_VULKAN_DEVICE)"
        )
    except DeviceError as error:
        rows["GPU in use"] = f"none: {error.message}"
    return rows


def _shader_compilers() -> dict[str, str]:
    rows = {
        name: _optional_part("shader compiler", compiler.is_available(), compiler.how_to_get)
        for name, compiler in COMPILERS.items()
    }
    if not (chosen := choose_compiler(None)).is_available():
        rows[chosen.name] = f"missing; the GPU engine needs it for shaders that no registry has: {chosen.how_to_get}"
    return rows


def _registry(registry: Registry) -> str:
    try:
        manifest = read_manifest(registry.folder)
    except RegistryError as error:
        return error.message
    stale = f"; stale, so run: {manifest.rebuild_command(registry.folder)}" if manifest.is_stale else ""
    return f"{registry.folder}: {len(manifest.kernels) - 1} kernels{stale}"


def _optional_part(kind: str, is_available: bool, how_to_get: str) -> str:
    return f"found (a GPU {kind})" if is_available else f"missing; for this optional GPU {kind}: {how_to_get}"


def _optional_version(package: str) -> str:
    try:
        return f"{metadata.version(package)} (for pretrained models)"
    except metadata.PackageNotFoundError:
        return f"missing; for models: {INSTALL_COMMAND}"
