"""exprc's own use of its build hook. The package is not installed yet, so the hook is loaded from its file."""

import runpy
import tomllib
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def get_build_hook() -> Any:
    hook = runpy.run_path(str(_HERE.parent / "exprc/precompile/hatch.py"))["RegistryHook"]
    return type(
        "BuiltInRegistryHook", (hook,), {"config": tomllib.loads((_HERE / "scan_list.toml").read_text("utf-8"))}
    )
