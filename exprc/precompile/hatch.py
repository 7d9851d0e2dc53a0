"""This Hatch build hook runs `scan-exprs` on a package, and ships the registry in its wheel.

docs/registry.md lists its options. The file imports nothing of exprc, because exprc's own build loads it too.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl
from packaging.tags import sys_tags


class RegistryHook(BuildHookInterface[Any]):
    PLUGIN_NAME = "exprc"

    _built: str | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel" or version == "editable":
            return
        if not isinstance(self.config.get("out"), str):
            raise ValueError(
                'The exprc build hook needs `out`, the registry\'s place in the wheel: out = "pkg/registry"'
            )
        options = [f"--target={target}" for target in self._list("targets")]
        options += [f"--dtype={dtype}" for dtype in self._list("dtypes")]
        earlier = _earlier_kernels()
        self._built = tempfile.mkdtemp()
        for path in earlier:  # scan-exprs keeps those that it would build, and removes the rest.
            shutil.copy(path, self._built)
        # The command gets a process of its own, because it imports and runs the package.
        folders = [self.root, str(Path(self.root, "src")), *filter(None, [os.environ.get("PYTHONPATH")])]
        command = [
            sys.executable,
            "-m",
            "exprc",
            "scan-exprs",
            "--out",
            self._built,
            *options,
            "--",
            *self._list("sources"),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "PYTHONDONTWRITEBYTECODE": "1"}
        if subprocess.run(command, cwd=self.root, env=environment).returncode:
            shutil.rmtree(self._built)
            raise RuntimeError("scan-exprs failed; its message is above.")
        build_data["force_include"][self._built] = self.config["out"]
        # The kernels suit any Python, and one system.
        platform = next(tag.platform for tag in sys_tags() if not tag.platform.startswith(("manylinux", "musllinux")))
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def _list(self, name: str) -> list[str]:
        values = self.config.get(name, [])
        if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
            raise ValueError(f"The exprc build hook's `{name}` must be a list of strings, not {values!r}.")
        return values

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._built:
            shutil.rmtree(self._built)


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
