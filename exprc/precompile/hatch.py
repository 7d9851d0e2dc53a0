"""This Hatch build hook runs `scan-exprs` on a package, and ships the registry in its wheel.

docs/registry.md lists its options. The file imports nothing of exprc, because exprc's own build loads it too.
"""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl
from packaging.tags import sys_tags


class RegistryHook(BuildHookInterface[Any]):
    PLUGIN_NAME = "exprc"

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel" or version == "editable":
            return
        if not isinstance(self.config.get("out"), str):
            raise ValueError(
                'The exprc build hook needs `out`, the registry\'s place in the wheel: out = "pkg/registry"'
            )
        recipe = {name: self._list(name) for name in ("sources", "targets", "dtypes")}
        earlier = _earlier_kernels()
        # Each build has a new folder, so none can meet what an interrupted one has left.
        folder = tempfile.mkdtemp(prefix="exprc-registry-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)  # Hatch calls no hook after a build that fails.
        for path in earlier:  # The scan keeps those that it would build, and removes the rest.
            shutil.copy(path, folder)
        self._scan(folder, recipe | {"spirv": str(self.config.get("spirv", ""))})
        build_data["force_include"][folder] = self.config["out"]
        build_data |= {"pure_python": False, "tag": f"py3-none-{self.platform_tag()}"}

    def platform_tag(self) -> str:
        """The kernels suit any Python, and one system. Whether the rest of a package suits every Linux is unknown."""
        return next(tag.platform for tag in sys_tags() if not tag.platform.startswith(("manylinux", "musllinux")))

    def _scan(self, folder: str, recipe: Mapping[str, object]) -> None:
        """The scan gets a process of its own, because it imports and runs the package."""
        search_path = [self.root, str(Path(self.root, "src")), *filter(None, [os.environ.get("PYTHONPATH")])]
        # On a full disk, Python can leave half a bytecode file in the project, which every later import would fail on.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONDONTWRITEBYTECODE": "1"}
        # With -P, the files beside the script cannot hide the package's modules.
        command = [sys.executable, "-P", str(Path(__file__).with_name("hatch_scan.py")), folder, json.dumps(recipe)]
        if subprocess.run(command, cwd=self.root, env=environment).returncode:
            raise RuntimeError("exprc could not build the registry. Its message is above.")

    def _list(self, name: str) -> list[str]:
        values = self.config.get(name, [])
        if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
            raise ValueError(f"The exprc build hook's `{name}` must be a list of strings, not {values!r}.")
        return values


def _earlier_kernels() -> list[Path]:
    """List the files of the registry in EXPRC_BUILD_FROM, which need not be compiled again."""
    if not (folder := os.environ.get("EXPRC_BUILD_FROM")):
        return []
    if not (os.path.isabs(folder) and os.path.isdir(folder)):  # A build may run in a copy of the project.
        raise ValueError(f"EXPRC_BUILD_FROM must be the absolute path of a registry's folder, not {folder!r}.")
    return list(Path(folder).glob("*.kernel"))


@hookimpl
def hatch_register_build_hook() -> type[RegistryHook]:
    return RegistryHook
