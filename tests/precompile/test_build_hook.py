"""Wheels of a small package. tests/packaging builds exprc's own."""

import os
import subprocess
import sys
import zipfile

import pytest

from exprc.codegen_cpu.targets import host_targets
from exprc.store import entries
from exprc.store.manifest import read_manifest
from tests.precompile.registry_folders import SCALE, scanned, write_source
from tests.systems import INTERRUPTIBLE, IS_WINDOWS, press_ctrl_c

BUILD = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]


def write_project(folder, text=SCALE):
    source = write_source(folder, text).name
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


def build_wheel(folder, before_start=None, **environment):
    if not (folder / "pyproject.toml").exists():
        write_project(folder)
    options = {"cwd": folder, "env": os.environ | environment, "preexec_fn": before_start}
    return subprocess.run(BUILD, **options, capture_output=True, text=True)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def assert_ships_a_whole_registry(folder, unpacked):
    (wheel,) = folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked)
    manifest = read_manifest(unpacked / "registry")
    assert manifest.checksums and not manifest.damaged_files(unpacked / "registry")
    assert files_in(unpacked / "registry") == sorted(["manifest.json", *manifest.checksums])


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


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no limit on the size of a process's files")
def test_a_build_that_runs_out_of_room_says_so_and_leaves_nothing(tmp_path_factory, tmp_path):
    import resource

    write_project(tmp_path)
    before, temporary = files_in(tmp_path), tmp_path_factory.mktemp("temporary")
    done = build_wheel(tmp_path, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500)), TMPDIR=str(temporary))
    assert done.returncode and "[cannot-write]" in done.stderr
    assert files_in(tmp_path) == before and not files_in(temporary)
    assert build_wheel(tmp_path, TMPDIR=str(temporary)).returncode == 0
    assert_ships_a_whole_registry(tmp_path, tmp_path_factory.mktemp("unpacked"))


def test_a_build_that_is_interrupted_leaves_nothing(tmp_path_factory, tmp_path):
    waits = """
    import time
    print("scanning", flush=True)
    time.sleep(600)  # On Windows, Ctrl-C does not end the reading of a pipe.
    """
    write_project(tmp_path, SCALE + waits)
    before, temporary = files_in(tmp_path), tmp_path_factory.mktemp("temporary")
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(temporary)}, **INTERRUPTIBLE}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(BUILD, **options, **pipes) as building:
        assert building.stdout.readline().strip() == b"scanning"
        assert list(temporary.iterdir())
        press_ctrl_c(building)
        assert building.wait(120)
    assert files_in(tmp_path) == before and not list(temporary.iterdir())
