"""What a scan builds for, what it shows meanwhile, and what it leaves when it is cut short."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

import exprc
from exprc import CpuEngine, ExprcError, RegistryMissError, dsl
from exprc.codegen_cpu.targets import TARGETS, host_targets
from exprc.codegen_spirv.compilers.selection import COMPILERS, choose_compiler
from exprc.precompile.building import build, check
from exprc.precompile.recipe import Recipe
from exprc.store import entries, registries
from exprc.store.manifest import read_manifest
from exprc.system import SYSTEM
from tests.helpers import floats, refused
from tests.precompile.registry_folders import SCALE, write_source
from tests.systems import IS_WINDOWS

needs_a_shader_compiler = pytest.mark.skipif(
    IS_WINDOWS and not choose_compiler(None).is_available(), reason="Windows has no wheel of a shader compiler"
)
needs_workers = pytest.mark.skipif(SYSTEM.usable_cpus() < 2, reason="with one CPU, a scan starts no workers")

PRODUCT = """
    @exprc.anchor(exprc.Spec((8, 8)), exprc.Spec((8, 8)))
    def product(a, b):
        return a @ b
"""
# With these options, that product has enough variants for a scan to start its workers.
MANY_TARGETS = [*(f"--target={name}" for name in TARGETS), "--dtype=float16", "--dtype=bfloat16", "--spirv=none"]
PAUSE = """
    import sys

    def wait():
        print("waiting", file=sys.stderr, flush=True)
        sys.stdin.readline()
"""


def recipe_for(folder, text=SCALE, spirv="none"):
    return Recipe([str(write_source(folder, text))], ["host"], ["float32"], spirv)


def targets_in(folder):
    return {file["target"] for kernel in read_manifest(folder).kernels.values() for file in kernel["files"].values()}


def scan_command(*arguments):
    return [sys.executable, "-m", "exprc", "scan-exprs", *map(str, arguments)]


def test_host_is_the_target_that_an_engine_takes(new_process, tmp_path, monkeypatch):
    for target in dict.fromkeys([host_targets()[-1].name, host_targets()[0].name]):
        build(recipe_for(tmp_path), tmp_path / target)
        new_process()
        exprc.load_registry(tmp_path / target)
        engine = CpuEngine()
        dsl.compute(engine, dsl.leaf(floats(4, 8)) * 0.5)
        assert (engine.target, engine.stats().compiles, engine.stats().registry_hits) == (target, 0, 1)
        monkeypatch.setenv("EXPRC_CPU_TARGET", host_targets()[0].name)


@needs_a_shader_compiler
def test_spirv_is_built_for_the_profiles_that_were_asked_for(tmp_path):
    found = {}
    for spirv in ("all", "baseline", "none"):
        written = build(recipe_for(tmp_path, spirv=spirv), tmp_path / "registry")
        assert written.scan[-2:] == ["--spirv", spirv]
        found[spirv] = {target for target in targets_in(tmp_path / "registry") if target.startswith("SPIR-V")}
    assert found["all"] >= {"SPIR-V (baseline)", "SPIR-V (float controls)"}
    assert (found["baseline"], found["none"]) == ({"SPIR-V (baseline)"}, set())
    with refused(ExprcError, "bad-option", "all, baseline, none"):
        build(recipe_for(tmp_path, spirv="some"), tmp_path / "registry")


def test_an_empty_name_for_the_folder_is_refused(tmp_path):
    """An unset variable gives one, which must not fill the working directory."""
    done = subprocess.run(scan_command("--out", ""), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "[cannot-write]" in done.stderr and not list(tmp_path.iterdir())


@pytest.fixture
def remove_shader_compilers(monkeypatch):
    def remove():
        for compiler in COMPILERS.values():
            monkeypatch.setattr(compiler, "is_available", lambda: False)

    return remove


def test_without_a_shader_compiler_the_shaders_are_left_out(tmp_path, remove_shader_compilers):
    remove_shader_compilers()
    recipe, folder = recipe_for(tmp_path, spirv=""), tmp_path / "registry"
    with pytest.warns(UserWarning, match=r"\d+ shaders are left out, for lack of a compiler: .*install"):
        build(recipe, folder)
    assert targets_in(folder) and not any("SPIR-V" in target for target in targets_in(folder))
    with pytest.warns(UserWarning, match="shaders are left out"):
        check(recipe, folder)


@needs_a_shader_compiler
def test_without_a_shader_compiler_a_registry_keeps_the_shaders_that_it_has(tmp_path, remove_shader_compilers):
    recipe, folder = recipe_for(tmp_path, spirv="baseline"), tmp_path / "registry"
    first = build(recipe, folder)
    remove_shader_compilers()
    assert build(recipe, folder) == first == check(recipe, folder)


def test_what_the_built_in_registry_has_whole_is_not_compiled_again(tmp_path, monkeypatch):
    recipe, built_in = recipe_for(tmp_path), tmp_path / "built in"
    marked, damaged, *_ = build(recipe, built_in).checksums
    expected = {
        marked: entries.encode(marked, entries.Artifact(b"no compiler wrote this", None)),
        damaged: (built_in / damaged).read_bytes(),
    }
    (built_in / marked).write_bytes(expected[marked])
    (built_in / damaged).write_bytes(expected[damaged][:-1])
    monkeypatch.setattr(registries, "BUILT_IN", built_in)
    build(recipe, tmp_path / "registry")
    assert {name: (tmp_path / "registry" / name).read_bytes() for name in expected} == expected


@pytest.mark.parametrize("shapes", [((8, 8), (8, 8)), ((1, 64), (64, 32)), ((6, 8), (8, 12))], ids=str)
def test_an_anchor_of_any_shape_has_the_fast_variants_for_lengths_of_1_and_for_others(new_process, tmp_path, shapes):
    text = PRODUCT.replace("(8, 8)", "{}").format(*shapes)
    build(recipe_for(tmp_path, text), tmp_path / "registry")
    exprc.load_registry(tmp_path / "registry")
    engine = CpuEngine()
    for rows, depth, columns in ((1, 256, 512), (512, 256, 1), (512, 256, 512)):
        dsl.compute(engine, dsl.leaf(floats(rows, depth)) @ floats(depth, columns))
    assert engine.stats().compiles == 0


@pytest.mark.parametrize(("scan", "is_told"), [(None, True), (["exprc:core"], True), (["exprc"], False)], ids=str)
def test_a_miss_says_how_to_get_the_full_registry_where_the_install_lacks_it(
    new_process, tmp_path, monkeypatch, scan, is_told
):
    monkeypatch.setattr(registries, "BUILT_IN", tmp_path)
    if scan:
        (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, "generator": "", "scan": scan, "kernels": {}}))
    with pytest.raises(RegistryMissError) as caught:
        dsl.compute(CpuEngine(strict=True), dsl.leaf(floats(3)) * 2)
    assert ("`make wheel`" in caught.value.message) == is_told


def test_a_miss_of_a_shader_advises_a_scan_that_builds_shaders(new_process, tmp_path, vulkan, remove_shader_compilers):
    build(recipe_for(tmp_path), tmp_path / "registry")
    exprc.load_registry(tmp_path / "registry")
    engine = exprc.GpuEngine(strict=True)

    def advice():
        with pytest.raises(RegistryMissError) as caught:
            dsl.compute(engine, dsl.leaf(floats(4, 8)) * 0.5)
        return caught.value.message

    assert "--target host --dtype float32 --out" in advice() and "shader compiler" not in advice()
    remove_shader_compilers()
    assert "shader compiler" in advice() and engine._gpu.compiler.how_to_get in advice()


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no pseudo-terminal that Python can open")
def test_a_terminal_is_shown_what_is_scanned_and_then_how_much_is_compiled(tmp_path):
    source = write_source(tmp_path, SCALE)
    pause = write_source(tmp_path, PAUSE)
    screen, terminal = os.openpty()
    command = scan_command(source, f"{pause}:wait", "--target", "host", "--spirv", "none", "--out", tmp_path / "out")
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal, "env": environment}
    with subprocess.Popen(command, **options) as scan, open(screen, "rb", buffering=0) as shown:
        os.close(terminal)

        def read_until(*words):
            text = b""
            while not all(word.encode() in text for word in words):
                text += shown.read(4096)  # This raises once the scan has ended.

        read_until("Scanning", f"{source.stem}.scale", "files to compile")
        scan.stdin.close()
        read_until("Compiling", " of ")
        assert scan.stdout.read().startswith(b"Wrote ")
    assert scan.returncode == 0


@pytest.fixture
def paused_scan(tmp_path):
    """A scan that has workers, and would replace an older registry. It finds more jobs once its stdin is closed."""
    build(recipe_for(tmp_path), tmp_path / "registry")
    first, pause, last = (write_source(tmp_path, text) for text in (PRODUCT, PAUSE, PRODUCT.replace("@ b", "@ -b")))
    sources = first, f"{pause}:wait", last
    command = scan_command(*sources, *MANY_TARGETS, "--out", tmp_path / "registry")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as scan:
        assert scan.stderr.readline() == "waiting\n"
        yield scan
        scan.kill()


def workers_of(scan):
    """A virtual environment on Windows starts each Python through a launcher, so these may be grandchildren."""
    children = psutil.Process(scan.pid).children(recursive=True)
    workers = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
    assert workers
    return workers


def is_alive(process):
    """An orphan that has exited stays a zombie where the container's first process reaps none."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_workers
def test_a_scan_that_is_killed_leaves_no_worker_and_the_older_registry_whole(new_process, paused_scan, tmp_path):
    workers = workers_of(paused_scan)
    workers[0].parent().kill()
    deadline = time.monotonic() + 120
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    exprc.load_registry(tmp_path / "registry")
    dsl.compute(CpuEngine(strict=True), dsl.leaf(floats(4, 8)) * 0.5)


@needs_workers
def test_a_worker_that_is_killed_ends_the_scan_with_a_message(paused_scan, tmp_path):
    before = read_manifest(tmp_path / "registry")
    workers_of(paused_scan)[0].kill()
    _, errors = paused_scan.communicate()
    assert paused_scan.returncode == 1 and "[worker-died]" in errors and "Traceback" not in errors
    assert read_manifest(tmp_path / "registry") == before
