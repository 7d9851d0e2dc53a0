"""Wheels of a small package. tests/packaging builds exprc's own."""

import os
import subprocess
import sys
import zipfile

import pytest

from exprc.codegen_cpu.targets import host_targets
from exprc.store import entries
from tests.precompile.registry_folders import SCALE, scanned, write_source


def build_wheel(folder, **environment):
    source = write_source(folder, SCALE).name
    (folder / "pyproject.toml").write_text(f"""
        project = {{name = "layers", version = "1"}}
        [tool.hatch.build.targets.wheel]
        include = ["{source}"]
        [tool.hatch.build.targets.wheel.hooks.exprc]
        sources = ["{source}"]
        targets = ["{host_targets()[-1].name}"]
        dtypes = ["float32"]
        out = "registry"
    """)
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_a_build_takes_from_an_earlier_registry_only_what_is_whole_and_needed(tmp_path_factory, tmp_path):
    earlier = scanned(tmp_path_factory.mktemp("earlier"), SCALE)
    expected = {path.name: path.read_bytes() for path in sorted(earlier.glob("*.kernel"))}
    marked, damaged, *_ = expected
    expected[marked] = entries.encode(marked, entries.Artifact(b"no compiler wrote this", None))
    (earlier / marked).write_bytes(expected[marked])
    (earlier / damaged).write_bytes(expected[damaged][:-1])
    unneeded = "old-0123456789abcdef.kernel"
    (earlier / unneeded).write_bytes(entries.encode(unneeded, entries.Artifact(b"", None)))

    done = build_wheel(tmp_path, EXPRC_BUILD_FROM=str(earlier))
    assert done.returncode == 0, done.stderr
    shipped = zipfile.Path(next(tmp_path.glob("dist/*.whl")), "registry/")
    assert {path.name: path.read_bytes() for path in shipped.iterdir() if path.suffix == ".kernel"} == expected
    assert (earlier / unneeded).exists()


@pytest.mark.parametrize("folder", [".", os.path.abspath("/no such folder")])
def test_an_earlier_registry_that_is_relative_or_missing_is_refused(tmp_path, folder):
    done = build_wheel(tmp_path, EXPRC_BUILD_FROM=folder)
    assert done.returncode and "EXPRC_BUILD_FROM must be the absolute path" in done.stderr
