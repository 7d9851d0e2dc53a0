import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, ExprcError, RegistryMissError, dsl
from exprc.store import entries, registries
from exprc.store.manifest import read_manifest
from tests.helpers import assert_equal, refused, run_python, value, whole
from tests.precompile.registry_folders import SCALE, scanned

pytestmark = pytest.mark.usefixtures("new_process")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return scanned(tmp_path_factory.mktemp("scale"), SCALE)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my registry")


def scale(engine):
    assert_equal(value(engine, dsl.leaf(whole(64)) * 0.5), whole(64) / 2)
    return engine.stats()


def edit_manifest(folder, change):
    fields = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(change(fields) or fields))


def test_the_variable_lists_folders_and_sets_strict_mode(new_engine, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NN_STRICT_CLOSED_WORLD", "1")
    with refused(RegistryMissError, "registry-miss", "scan-exprs .*--out DIR"):
        scale(new_engine())
    monkeypatch.setenv("EXPRC_REGISTRY", os.pathsep.join([str(tmp_path / "nowhere"), str(folder), ""]))
    with pytest.warns(UserWarning, match="nowhere is not a registry"):
        stats = scale(new_engine())
    assert (stats.compiles, stats.registry_hits, stats.disk_hits) == (0, 1, 0)
    assert dsl.compute(new_engine(strict=False), dsl.tan(whole(3))).shape == (3,)


def test_an_installed_package_names_its_registry_without_being_imported(folder, tmp_path):
    (tmp_path / "shipped").mkdir()
    (tmp_path / "shipped/__init__.py").write_text("raise SystemExit('imported')")
    folder.rename(tmp_path / "shipped/kernels")
    (info := tmp_path / "shipped-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shipped\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[exprc.registries]\na = shipped:kernels\nb = uninstalled:kernels\n")
    program = "import numpy as np, exprc; print(exprc.jit(lambda x: x * 0.5)(np.ones(2, np.float32)))"
    assert run_python(program, PYTHONPATH=str(tmp_path), NN_STRICT_CLOSED_WORLD="1").stdout == "[0.5 0.5]\n"


def test_a_run_from_a_registry_loads_no_compiler_and_no_generator(vulkan, folder):
    program = """
        import sys, numpy as np, exprc
        for engine in (exprc.CpuEngine(), exprc.GpuEngine()):
            assert exprc.jit(lambda x: x * 0.5, engine=engine)(np.ones(64, np.float32)).sum() == 32
        print("libglslang" in open("/proc/self/maps").read(), "exprc.codegen_cpu.math" in sys.modules)
    """
    assert run_python(program, EXPRC_REGISTRY=str(folder)).stdout == "False False\n"
    assert run_python(program).stdout == "True True\n"


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) * 2 // 3] ^= 4
    path.write_bytes(contents)


def link_out(path):
    path.symlink_to(path.rename(path.parent.parent / path.name))


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "bit flipped": flip_a_bit,
    "missing": Path.unlink,
    "another kernel's": lambda path: shutil.copy(next(path.parent.glob("runtime-*")), path),
    "another format": lambda path: path.write_bytes(path.read_bytes().replace(b"kernel 1", b"kernel 2", 1)),
    "a link out": link_out,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_load_registry_takes_none(new_engine, folder, monkeypatch, damage):
    for path in list(folder.glob("[0-9a-f]*.kernel")):
        DAMAGE[damage](path)
    with refused(ExprcError, "damaged-registry", """Run: scan-exprs .*['"].*my registry['"]"""):
        exprc.load_registry(folder)
    assert not list(registries.registries(()))
    monkeypatch.setenv("EXPRC_REGISTRY", str(folder))
    with refused(RegistryMissError, "registry-miss"):
        scale(new_engine(strict=True))
    assert scale(new_engine()).compiles == 1


def test_code_for_another_cpu_is_a_miss(folder):
    exprc.load_registry(folder)
    assert scale(CpuEngine(strict=True)).registry_hits == 1
    if CpuEngine().target in ("x86-64-v3", "x86-64-v4"):
        with refused(RegistryMissError, "registry-miss", "scan-exprs .* --target x86-64-v2"):
            scale(CpuEngine(target="x86-64-v2", strict=True))


def test_a_stale_registry_opens_and_says_how_to_rebuild(folder, monkeypatch):
    monkeypatch.setattr(entries, "generator_fingerprint", lambda: "a later exprc")
    with pytest.warns(UserWarning, match="another version of exprc. Run: scan-exprs layers_"):
        exprc.load_registry(folder)
    stats = scale(CpuEngine())
    assert (stats.compiles, stats.registry_hits) == (1, 0)


def test_the_fingerprint_follows_the_generator(tmp_path):
    package = shutil.copytree(
        Path(exprc.__file__).parent, tmp_path / "exprc", ignore=shutil.ignore_patterns("__pycache__")
    )
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from exprc.store import entries
        print(entries.generator_fingerprint())
    """
    assert run_python(program).stdout.strip() == entries.generator_fingerprint()
    with (package / "codegen_spirv/glsl/reals.glsl").open("a") as file:
        file.write("// changed\n")
    assert run_python(program).stdout.strip() != entries.generator_fingerprint()


@pytest.mark.parametrize("version", range(1, entries.FORMAT + 1))
def test_every_released_format_opens(version):
    folder = Path(__file__).parent / "formats" / str(version)
    with pytest.warns(UserWarning, match="Run: scan-exprs layers --dtype float32 --out"):
        exprc.load_registry(folder)
    (path,) = folder.glob("*.kernel")
    assert entries.read(folder, path.name) == (b"stands in for code", [["offset", 0]])


def with_file_named(name):
    return lambda fields: fields["kernels"]["runtime"]["files"].update({name: {"target": "", "sha256": ""}})


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda fields: fields.update(format=2), "registry-format", "Upgrade exprc"),
        (lambda fields: [1], "damaged-registry", "no format version"),
        (lambda fields: fields.update(kernels=[1]), "damaged-registry", "wrong kind"),
        (lambda fields: fields.update(scan=[7]), "damaged-registry", "must be text"),
        (with_file_named("../0-0123456789abcdef.kernel"), "damaged-registry", "inside the folder"),
        (with_file_named("/0-0123456789abcdef.kernel"), "damaged-registry", "inside the folder"),
    ],
)
def test_a_bad_manifest(folder, change, code, message):
    edit_manifest(folder, change)
    with refused(ExprcError, code, message):
        exprc.load_registry(folder)


def test_a_manifest_that_is_cut_short_or_absent(folder):
    (folder / "manifest.json").write_text('{"format": 1, "gen')
    with refused(ExprcError, "damaged-registry"):
        exprc.load_registry(folder)
    with refused(ExprcError, "no-registry"):
        exprc.load_registry(folder / "nothing")
    with refused(TypeError, "not-a-path"):
        exprc.load_registry(np.ones(1))


def test_a_manifest_that_windows_has_saved_opens(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    exprc.load_registry(str(folder))
    assert scale(CpuEngine(strict=True)).registry_hits == 1


def test_a_deep_product_keeps_its_tiles_where_the_registry_lacks_its_stages(vulkan, tmp_path, monkeypatch):
    text = """
        @exprc.anchor(exprc.Spec((4, 8)), exprc.Spec((8, 6)))
        def product(a, b):
            return a @ b
    """
    folder = scanned(tmp_path, text)
    found_keys = read_manifest(folder).kernels
    for stage in [path for path in folder.glob("*.kernel") if path.name.partition("-")[0] not in found_keys]:
        stage.unlink()
    monkeypatch.setenv("EXPRC_REGISTRY", str(folder))
    engine, a, b, used = exprc.GpuEngine(strict=True), whole(40, 2048), whole(2048, 40), []
    get = engine._gpu.store.get
    monkeypatch.setattr(engine._gpu.store, "get", lambda job, key: used.append(job.variant) or get(job, key))
    assert_equal(value(engine, dsl.leaf(a) @ b), a @ b)
    assert [type(variant.traversal).__name__ for variant in used] == ["GemmTraversal"]
    a, b = whole(40, 9000), whole(9000, 40)
    assert_equal(value(CpuEngine(strict=True), dsl.leaf(a) @ b), a @ b)
