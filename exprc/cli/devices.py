"""`exprc devices`."""

from importlib import metadata

from rich.table import Table

from exprc import CpuEngine
from exprc.cli.output import plain_console
from exprc.codegen_cpu.targets import host_targets
from exprc.config import usable_cpus
from exprc.nn.pretrained.extra import INSTALL_COMMAND, PACKAGES


def devices() -> None:
    """Show what exprc runs on here, and how to get what is missing."""
    from llvmlite import binding  # slow to load, and other commands may end before they need it

    engine = CpuEngine()
    llvm = ".".join(map(str, binding.llvm_version_info))
    rows = {
        "CPU": binding.get_host_cpu_name(),
        "CPU target": f"{engine.target} (set with EXPRC_CPU_TARGET)",
        "Runnable targets": ", ".join(target.name for target in host_targets()),
        "Threads": f"{engine.threads}, on {usable_cpus()} usable CPUs (set with EXPRC_NUM_THREADS)",
        "LLVM": f"{llvm} (llvmlite {metadata.version('llvmlite')})",
        "GPU": "not supported: this version has only a CPU engine",
        **{package: _optional_version(package) for package in PACKAGES},
    }
    table = Table.grid("", "", padding=(0, 2))
    for name, value in rows.items():
        table.add_row(name, value)
    plain_console().print(table)


def _optional_version(package: str) -> str:
    try:
        return f"{metadata.version(package)} (for pretrained models)"
    except metadata.PackageNotFoundError:
        return f"missing; for models: {INSTALL_COMMAND}"
