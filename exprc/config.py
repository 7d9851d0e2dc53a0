"""This module reads the environment variables. An engine does so once, when it is created."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from exprc.errors import ArgumentError

DEBUG_TOPICS = ("passes", "plan", "source", "time", "values", "nan", "validate")
DEFAULT_CACHE_MB = 256

# `scan-exprs` puts a list here while it runs a user's code, and every engine appends the plans that it loads. While
# there is such a list, no new engine is strict, and no plan depends on sizes.
plan_collectors: list[list[Any]] = []
serial_collectors: list[list[Any]] = []  # These take serial kernels likewise.


class Settings(NamedTuple):
    """These are an engine's options, from its arguments and the environment. `docs/engines.md` explains each."""

    threads: int | None
    openmp_threads: int | None
    cpu_target: str | None
    vulkan_device: str | None
    debug: frozenset[str]
    memory_stats: bool
    precision_trace: bool
    no_float16_arithmetic: bool
    no_16_bit_storage: bool
    registries: tuple[Path, ...]
    cache_folder: Path | None
    cache_bytes: int
    strict: bool
    native_precision: bool


def read_settings(strict: bool | None = None, precision: str | None = None) -> Settings:
    """Check the two arguments that every engine takes, and combine them with the environment."""
    if strict is not None and not isinstance(strict, bool):
        raise ArgumentError("bad-strict", f"strict must be True, False or None, not {strict!r}.")
    if not (precision is None or (isinstance(precision, str) and precision == "native")):
        raise ArgumentError("bad-precision", f'precision must be "native" or None, not {precision!r}.')
    megabytes = _count("EXPRC_CACHE_MB", least=0)
    return Settings(
        threads=_count("EXPRC_NUM_THREADS"),
        openmp_threads=_openmp_threads(),
        cpu_target=_text("EXPRC_CPU_TARGET") or None,
        vulkan_device=_text("NN_VULKAN_DEVICE") or None,
        debug=_debug_topics(),
        memory_stats=_switch("NN_MEM_STATS"),
        precision_trace=_switch("NN_PREC_TRACE"),
        no_float16_arithmetic=_switch("NN_VULKAN_NO_16BIT_ALU"),
        no_16_bit_storage=_switch("NN_VULKAN_NO_16BIT_STORAGE"),
        registries=tuple([_path(part) for part in _text("EXPRC_REGISTRY").split(os.pathsep) if part.strip()]),
        cache_folder=_path(folder) if (folder := _text("EXPRC_CACHE_DIR")) else None,
        cache_bytes=(DEFAULT_CACHE_MB if megabytes is None else megabytes) << 20,
        strict=(_switch("NN_STRICT_CLOSED_WORLD") if strict is None else strict) and not plan_collectors,
        native_precision=precision == "native",
    )


def always_compiles() -> bool:
    """Tell whether `jit` must not choose the plain level merely because it is cheaper."""
    text = _text("EXPRC_JIT").lower()
    if text not in ("", "auto", "always"):
        raise ArgumentError("bad-environment", f"EXPRC_JIT is {text!r}; it must be auto or always.")
    return text == "always"


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text.strip())).absolute()


def _count(name: str, least: int = 1) -> int | None:
    text = _text(name)
    if text and not (text.isdecimal() and int(text) >= least):
        raise ArgumentError("bad-environment", f"{name} is {text!r}; it must be a whole number from {least} up.")
    return int(text) if text else None


def _openmp_threads() -> int | None:
    """OMP_NUM_THREADS has a count for each level of nesting. It is set for other programs too, so none is refused."""
    try:
        outermost = int(_text("OMP_NUM_THREADS").partition(",")[0])
    except ValueError:
        return None
    return outermost if outermost > 0 else None


def _switch(name: str) -> bool:
    text = _text(name).lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ArgumentError("bad-environment", f"{name} is {text!r}; it must be 0 or 1.")
    return text in ("1", "true", "yes", "on")


def _debug_topics() -> frozenset[str]:
    topics = frozenset(_text("EXPRC_DEBUG").lower().replace(",", " ").split())
    if unknown := sorted(topics.difference(DEBUG_TOPICS)):
        raise ArgumentError(
            "bad-environment", f"EXPRC_DEBUG has {unknown[0]!r}; it takes any of {','.join(DEBUG_TOPICS)}."
        )
    return topics
