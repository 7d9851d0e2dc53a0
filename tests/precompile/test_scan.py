import inspect
import json
import os
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import exprc
from exprc import ComputeEngine, ExprcError, RegistryMissError, dsl, nn
from exprc.precompile import catalogue
from exprc.precompile.building import build, check
from exprc.precompile.dry_engine import DryEngine
from exprc.precompile.recipe import Recipe
from exprc.precompile.sources import find_launches
from exprc.store.manifest import read_manifest
from exprc.system import SYSTEM
from tests.helpers import assert_close, floats, layer_norm, refused, softmax, value
from tests.precompile.registry_folders import SCALE, quick_scan, scanned, scanned_once, write_source
from tests.stacks import sweep

BLOCK = """
    from tests.helpers import softmax

    @exprc.anchor(exprc.Spec((6, 8)), exprc.Spec((8, 12)))
    def block(x, weight):
        return softmax(x @ weight)
"""


def command(*arguments, **environment):
    arguments = [sys.executable, "-m", "exprc", "scan-exprs", *map(str, arguments)]
    done = subprocess.run(arguments, capture_output=True, encoding="utf-8", env=os.environ | environment, timeout=200)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture(scope="module")
def block_registry(tmp_path_factory):
    return scanned(tmp_path_factory.mktemp("block"), BLOCK)


def test_a_scan_at_one_size_serves_all_others_with_the_jits_bits(new_process, new_engine, block_registry):
    shapes = [(1, 1, 1), (1, 64, 300), (67, 1, 5), (5, 5, 5), (130, 70, 1), (0, 4, 4), (3, 0, 4), (128, 64, 256)]
    operands = [(floats(rows, depth), floats(columns, depth).T) for rows, depth, columns in shapes]
    compiled = [value(new_engine(), softmax(dsl.leaf(x) @ weight)) for x, weight in operands]
    new_process()
    exprc.load_registry(block_registry)
    strict = new_engine(strict=True)
    for x, weight in operands:
        assert_close(value(strict, softmax(dsl.leaf(x) @ weight)), softmax(x.astype("d") @ weight), 1e-4)
    assert strict.stats().compiles == 0 < strict.stats().registry_hits
    for (x, weight), expected in zip(operands, compiled, strict=True):
        assert value(new_engine(), softmax(dsl.leaf(x) @ weight)).tobytes() == expected.tobytes()


def test_usual_sizes_get_their_fast_variants(new_process, new_engine, block_registry):
    exprc.load_registry(block_registry)
    engine = new_engine()
    for rows, depth, columns in ((1, 256, 512), (128, 64, 256), (67, 33, 301)):
        dsl.compute(engine, softmax(dsl.leaf(floats(rows, depth)) @ floats(depth, columns)))
    assert engine.stats().compiles == 0


def test_a_miss_names_the_key_the_formula_and_the_command(new_process, new_engine, block_registry):
    exprc.load_registry(block_registry)
    edited = dsl.tanh(dsl.leaf(floats(6, 8)) @ floats(8, 12))
    dsl.compute(new_engine(), edited)  # what the process has compiled does not count
    strict = new_engine(strict=True)
    key = dsl.explain(strict, edited).kernels[0].key
    out = re.escape(SYSTEM.command_line(["--out", str(block_registry)]))
    pattern = rf"(?s)key={key}.*x2 = tanh\(\(x0 @ x1\)\).*scan-exprs layers_\d+.py .*{out}"
    with refused(RegistryMissError, "registry-miss", pattern):
        dsl.compute(strict, edited)


def test_anchors_on_classes_methods_instances_and_branches(new_process, tmp_path):
    source = """
        from tests.helpers import layer_norm

        @exprc.anchor(exprc.Spec((4, 8)), True)
        @exprc.anchor(exprc.Spec((4, 8)), negate=False)
        @exprc.jit
        def branch(x, negate):
            return -x if negate else abs(x)

        @exprc.anchor(exprc.Spec((4, 8)))
        class Norm(nn.Module):
            def __init__(self):
                self.gain = nn.Parameter(np.ones(8, np.float32))
                assert not isinstance(self.gain.data._storage, np.ndarray), "a dry run has no data"

            def forward(self, x):
                return layer_norm(x, self.gain, 0.5)

        class Shift(nn.Module):
            @exprc.anchor({"x": exprc.Spec(4, np.int32)})
            def forward(self, inputs):
                return inputs["x"] >> 1

        linear = exprc.anchor(exprc.Spec((4, 8)))(nn.Linear(8, 4))
    """
    folder = scanned(tmp_path, source)
    places = {place.split(".")[-1] for kernel in read_manifest(folder).kernels.values() for place in kernel["found_in"]}
    assert places >= {"branch", "Norm", "forward", "Linear"}
    new_process()
    exprc.load_registry(folder)
    engine, x = exprc.CpuEngine(strict=True), dsl.leaf(floats(3, 50))
    for expr in (-x, abs(x), layer_norm(x, floats(50), 0.1), dsl.leaf(np.arange(9, dtype="i4")) >> 2):
        dsl.compute(engine, expr)
    dsl.compute(engine, nn.Linear(50, 7, engine=engine)(x))


def test_a_function_is_run_and_what_it_computes_is_recorded(new_process, tmp_path, monkeypatch):
    text = """
        def main():
            engine = exprc.CpuEngine(strict=True)
            x = engine.from_matrix(np.arange(6, dtype=np.float32))
            if np.asarray(dsl.compute(engine, dsl.leaf(x).max())) == 5:
                dsl.compute(engine, dsl.cos(x))
    """
    monkeypatch.syspath_prepend(tmp_path)
    build(quick_scan(f"{write_source(tmp_path, text).stem}:main", dtypes=["bfloat16"]), tmp_path / "registry")
    new_process()
    exprc.load_registry(tmp_path / "registry")
    engine = exprc.CpuEngine(strict=True)
    assert_close(value(engine, dsl.cos(floats(99))), np.cos(floats(99)))
    dsl.compute(engine, dsl.cos(floats(99).astype("bfloat16")))
    assert engine.stats().launches == 2


def test_the_bytes_are_the_same_in_any_process_and_need_no_gpu(tmp_path):
    source, folders = write_source(tmp_path, SCALE), [tmp_path / "one", tmp_path / "two"]
    for seed, folder in enumerate(folders):
        options = ["--target", "aarch64", "--target", "x86-64-v2", "--out", folder]
        status, output, errors = command(source, *options, PYTHONHASHSEED=str(seed + 1), VK_ICD_FILENAMES="none")
        assert status == 0 and output.startswith(f"Wrote {folder}: "), errors
    first, second = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders)
    assert first == second and str(tmp_path).encode() not in first["manifest.json"]
    manifest = json.loads(first["manifest.json"])
    (scale,) = [x for x in manifest["kernels"].values() if x["computes"] == "x1 = (x0 * s0)" and "16" in x["arrays"]][
        :1
    ]
    assert manifest["format"] == 1 and scale["found_in"] == [f"{source.stem}.scale"]
    targets = {file["target"] for kernel in manifest["kernels"].values() for file in kernel["files"].values()}
    assert targets >= {"aarch64-linux", "x86-64-v2-linux", "SPIR-V (baseline)"} and "x86-64-v3-linux" not in targets


def test_check_fails_once_the_source_or_a_file_has_changed(tmp_path, warm_programs):
    source, folder = write_source(tmp_path, SCALE), tmp_path / "registry"
    scan = quick_scan(source)
    arguments = [*scan.sources, *scan.arguments[1:], "--out", folder, "--check"]
    build(scan, folder)
    assert command(*arguments)[:2] == (
        0,
        f"{folder} is up to date: 7 kernels in {len(list(folder.iterdir())) - 1} files\n",
    )
    next(folder.glob("runtime-*")).unlink()
    with refused(ExprcError, "stale-registry", "missing or damaged"):
        check(scan, folder)
    build(scan, folder)
    source.write_text(source.read_text().replace("x * factor", "x + factor"))
    before = sorted(folder.iterdir())
    status, _, errors = command(*arguments)
    assert status == 1 and "[stale-registry]" in errors and "key=" in errors and "Run: scan-exprs" in errors
    assert sorted(folder.iterdir()) == before
    (folder / "notes.txt").write_text("mine")
    assert command(*arguments[:-1])[0] == command(*arguments)[0] == 0
    assert len(list(folder.iterdir())) == len(before) + 1


@pytest.mark.parametrize(
    ("text", "suffix", "code", "message"),
    [
        ("", "", "nothing-to-scan", "exprc.anchor"),
        ("", ":main", "bad-source", "no function called 'main'"),
        ("1 / 0", "", "source-failed", r"\.py:4: ZeroDivisionError"),
        ("def f(:", "", "source-failed", "SyntaxError"),
        ("@exprc.anchor(exprc.Spec(3))\ndef f(x):\n    return x[7]", "", "source-failed", r"\.py:6: BoundsError"),
        ("@exprc.anchor\ndef f(x): ...", "", "source-failed", "bad-anchor"),
    ],
)
def test_a_bad_source_is_named_and_nothing_is_written(tmp_path, text, suffix, code, message):
    with refused(ExprcError, code, message):
        build(quick_scan(f"{write_source(tmp_path, text)}{suffix}"), tmp_path / "registry")
    assert not (tmp_path / "registry").exists()


def test_bad_arguments(tmp_path):
    for scan, code in [
        (Recipe(["no_such_module"]), "bad-source"),
        (Recipe(["gone.py"]), "bad-source"),
        (Recipe(["a b/c"]), "bad-source"),
        (Recipe(targets=["z80"]), "unknown-target"),
        (Recipe(dtypes=["int8"]), "unsupported-dtype"),
    ]:
        with refused(ExprcError, code):
            build(scan, tmp_path / "registry")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    for folder in (tmp_path, tmp_path / "manifest.json"):
        with refused(ExprcError, "cannot-write"):
            build(Recipe(), folder)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "a web app"}'


def test_the_catalogue_has_every_layer_and_primitive():
    """`make test-wheel` then runs the catalogue strictly, from the wheel's registry."""
    layers = {name for name in nn.__all__ if inspect.isclass(x := getattr(nn, name)) and issubclass(x, nn.Module)}
    assert {*catalogue.LAYERS, *catalogue.MODELS} == layers - {"Module", "Decoder"}
    without_kernels = {
        "borrow",
        "call",
        "read",
        "write",
        "read_pieces",
        "check_writable",
        "report_memory",
        "get_index",
        "device",
        "stats",
        "pool_stats",
        "release_idle_pool_blocks",
    }
    methods = {name for name in dir(ComputeEngine) if not name.startswith("_") and not name.endswith("batch")}
    assert set(catalogue.PRIMITIVES) == methods - without_kernels


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=sweep)])
def test_each_entry_of_the_catalogue_launches_kernels(monkeypatch, step):
    entries = list(catalogue.entries())[step - 1 :: step]
    monkeypatch.setattr(catalogue, "entries", lambda: entries)
    found = {found.place for found in find_launches(["exprc"], ["float32"]) if found.launches}
    assert found == {entry.place for entry in entries}


def test_strict_mode_takes_long_sweeps_and_narrow_floats_that_round_midway(new_process, new_engine):
    source = """
        @exprc.anchor(exprc.Spec((8, 64)))
        def columns(x):
            return x.sum(0)

        @exprc.anchor(exprc.Spec(8))
        def shifted(x):
            x[1:] = x[:-1] * 2
    """
    exprc.load_registry(scanned_once(source))
    engine = new_engine(strict=True)
    assert value(engine, dsl.leaf(np.ones((1_000_000, 3), np.float32)).sum(0)).tolist() == [1_000_000] * 3

    def shifted(x):
        x[1:] = x[:-1] * 2

    for dtype in ("float16", "bfloat16"):
        x = value(exprc.CpuEngine(), dsl.arange(4), dtype=dtype)
        exprc.jit(shifted, engine=engine)(x)
        assert x.tolist() == [0, 0, 2, 4]


def test_an_anchor_can_declare_gradients(new_process, new_engine):
    source = """
        @exprc.anchor(exprc.Spec((8, 4)), exprc.Spec((16, 8)), grad=True)
        def loss(weight, x):
            return (exprc.dsl.tanh(x @ weight) ** 2).sum()
    """
    exprc.load_registry(scanned_once(source))
    weight, x = np.full((3, 5), 0.1, np.float32), np.ones((7, 3), np.float32)
    gradient = exprc.jit(
        exprc.grad(lambda weight, x: (dsl.tanh(x @ weight) ** 2).sum()), engine=new_engine(strict=True)
    )
    np.testing.assert_allclose(gradient(weight, x), np.full((3, 5), 14 * np.tanh(0.3) / np.cosh(0.3) ** 2), rtol=1e-5)


@pytest.mark.parametrize(("first", "dtype"), [(0, "bfloat16"), (2, "float8_e4m3fn")])
@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_catalogue_can_be_scanned_in_the_other_narrow_types(first, dtype, step):
    plans = []
    with mock.patch("exprc.engines.runner.plan_collectors", [plans]):
        for entry in list(catalogue.entries())[first % step :: step]:
            entry.run(DryEngine(), dtype)
    assert any(x.name == dtype for plan in plans for launch in plan.launches for x in launch.kernel.buffers)
