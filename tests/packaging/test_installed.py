"""exprc as users get it, from the wheel or a git URL: installed outside the checkout, and run strictly."""

import functools
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from exprc.codegen_cpu.targets import TARGETS, host_targets, is_native
from exprc.precompile import catalogue
from exprc.store.manifest import read_manifest
from tests.stacks import missing

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).resolve().parents[2]
ENGINES = {"cpu": [], "gpu": ["--gpu"], "kompute": ["--runtime", "kompute"]}
PROMPTS = {1: "The", 200: "The" + " the" * 199}
LLAMA_TEXTS = {
    2: " the capital\n",
    20: " the capital of the country.\n\nThe capital of France is the capital of the country.\n\n",
}


class Installation:
    def __init__(self, folder, source, extras="models"):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        for requirement in (source, f"exprc[{extras}]"):  # an old pip takes no extra beside a local git URL
            self.run("pip", "install", "--quiet", requirement)
        if (kompute := importlib.util.find_spec("kp")) is None:
            missing("Kompute is not built: make kompute")
        shutil.copy(kompute.origin, next(folder.glob("venv/lib/*/site-packages")))

    @property
    def registry(self):
        (registry,) = self.folder.glob("venv/lib/*/site-packages/exprc/_registry")
        return registry

    def run(self, program, *arguments, succeeds=True, **environment):
        clean = {
            name: value for name, value in os.environ.items() if not name.startswith(("EXPRC", "NN_", "PYTHONPATH"))
        }
        environment = clean | {"EXPRC_CACHE_DIR": str(self.folder / "cache")} | environment
        command = [self.folder / "venv/bin" / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stderr[-3000:]
        return done

    def strictly(self, *arguments, **options):
        return self.run(*arguments, NN_STRICT_CLOSED_WORLD="1", **options)

    def strict_outputs(self, commands):
        """They run side by side, since a driver builds its pipelines on one core."""
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda command: self.strictly(*command).stdout, commands))


@functools.cache
def output_of_the_checkout(*arguments):
    return subprocess.check_output([sys.executable, "-m", "exprc", *arguments], text=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(["make", "wheel", f"DIST={folder}"], cwd=ROOT, check=True)
    return next(folder.iterdir())


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("from_wheel"), wheel, "models,examples")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """This installs the last commit, with the core registry."""
    return Installation(tmp_path_factory.mktemp("from_git"), f"git+{ROOT.as_uri()}")


def contents_of(registry):
    """The places that its kernels were found in, its CPU targets, its GPU profiles and the dtypes of its arrays."""
    kernels = read_manifest(registry).kernels.values()
    targets = {file["target"] for kernel in kernels for file in kernel["files"].values()}
    profiles = {target for target in targets if target.startswith("SPIR-V")}
    return (
        {place for kernel in kernels for place in kernel["found_in"]},
        {target.rpartition("-")[0] for target in targets - profiles},
        profiles,
        {dtype for kernel in kernels for dtype in kernel["arrays"].split()},
    )


def test_the_wheel_is_for_any_linux_of_this_architecture_and_leaves_the_checkout_alone(wheel, from_wheel):
    assert wheel.name.endswith(f"-py3-none-manylinux_2_17_{platform.machine()}.whl")
    assert not (ROOT / "exprc/_registry").exists()
    from_wheel.run("scan-exprs", "--check", "--out", from_wheel.registry)


def test_the_wheel_has_the_whole_catalogue_for_every_target(from_wheel):
    places, targets, profiles, dtypes = contents_of(from_wheel.registry)
    assert places >= {entry.place for entry in catalogue.entries()}
    assert targets == {name for name, target in TARGETS.items() if is_native(target)}
    assert {"SPIR-V (baseline)", "SPIR-V (subgroups, float controls, 16-bit storage)"} <= profiles
    assert dtypes >= {"float32", "float16", "bfloat16"}


def test_an_install_from_source_has_the_core_for_this_machine(from_git):
    places, targets, profiles, _ = contents_of(from_git.registry)
    assert places >= {"engine.matmul", "engine.scan_prefix_outer", "nn.Linear", "nn.LayerNorm", "GPT-2", "Llama"}
    assert "gradients of nn.Linear" not in places
    (record,) = from_git.folder.glob("venv/lib/*/site-packages/exprc-*.dist-info/WHEEL")
    assert f"Tag: py3-none-linux_{platform.machine()}" in record.read_text()
    assert targets == {host_targets()[-1].name, host_targets()[0].name}  # The runtime is built for the oldest.
    assert profiles == {"SPIR-V (baseline)", "SPIR-V (float64)"}


def test_a_miss_on_what_only_the_wheel_has_says_how_to_get_it(from_git, from_wheel):
    program = "import numpy as np, exprc; exprc.jit(exprc.nn.Conv2d(4, 8, 3))(np.ones((2, 4, 8, 8), np.float32))"
    errors = from_git.strictly("python", "-c", program, succeeds=False, EXPRC_JIT="always").stderr
    assert "RegistryMissError" in errors and "`make wheel`" in errors and "scan-exprs --out NEW_DIR" in errors
    from_wheel.strictly("python", "-c", program, EXPRC_JIT="always")
    from_git.strictly("python", "-c", program, EXPRC_JIT="always", EXPRC_REGISTRY=str(from_wheel.registry))


@pytest.mark.parametrize(
    ("source", "tokens", "engines"),
    [
        ("from_wheel", 1, [*ENGINES]),
        ("from_wheel", 200, ["cpu"]),
        pytest.param("from_wheel", 200, ["gpu", "kompute"], marks=pytest.mark.slow),
        ("from_git", 1, [*ENGINES]),
        ("from_git", 200, ["cpu"]),
        pytest.param("from_git", 200, ["gpu", "kompute"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_generation_compiles_nothing_on_any_engine(request, source, tokens, engines):
    installed = request.getfixturevalue(source)
    arguments = ["generate", "distilbert/distilgpt2", PROMPTS[tokens], "--max-new-tokens", "3"]
    expected = output_of_the_checkout(*arguments)
    commands = [["exprc", *arguments, *ENGINES[engine]] for engine in engines]
    assert installed.strict_outputs(commands) == [expected] * len(commands)
    assert not list(installed.folder.glob("cache/*"))


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_the_core_has_the_fast_variants_that_generation_takes_on_the_cpu(from_git, tmp_path, model):
    """Outside strict mode, a variant that the registry lacks would be compiled into the cache."""
    for prompt in ("The capital of France is", PROMPTS[200]):
        from_git.run("exprc", "generate", model, prompt, "--max-new-tokens", "3", EXPRC_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_float16_generation_takes_the_storage_tier(from_wheel):
    arguments = ["generate", "distilbert/distilgpt2", "The capital of France is", "--max-new-tokens", "4", "--f16"]
    done = from_wheel.strictly("exprc", *arguments, NN_PREC_TRACE="1")
    assert done.stdout == " the capital of the\n"
    assert "tier=#x source=registry" in done.stderr and "[miss]" not in done.stderr


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        *(("from_wheel", engine) for engine in ("CpuEngine()", "GpuEngine()")),
        pytest.param("from_wheel", "GpuEngine(runtime='kompute')", marks=pytest.mark.slow),
        *(("from_git", engine) for engine in ("CpuEngine()", "GpuEngine()", "GpuEngine(runtime='kompute')")),
    ],
)
def test_every_layer_and_primitive_runs_from_the_registry(request, source, engine):
    """Both dtypes run in one process, which builds the pipelines that they share once."""
    program = f"""
import exprc
from exprc.precompile import catalogue
catalogue.WIDTH = 24  # not the scan's
engine = exprc.{engine}
for dtype in {("float32", "float16") if source == "from_wheel" else ("float32",)}:  # the core has entries for float16
    for entry in catalogue.{"entries" if source == "from_wheel" else "core_entries"}():
        entry.run(engine, dtype)
    print(engine.stats().compiles, engine.stats().disk_hits, engine.stats().registry_hits > 50)
"""
    assert set(request.getfixturevalue(source).strictly("python", "-c", program).stdout.splitlines()) == {"0 0 True"}


def test_the_example_package_ships_its_layer(wheel, from_wheel):
    source = shutil.copytree(ROOT / "examples/shipped_layer", from_wheel.folder / "example")
    from_wheel.run("pip", "install", "--quiet", "--find-links", wheel.parent, source)
    for options in ([], ["--gpu"]):
        assert "compiles=0" in from_wheel.run("python", "-m", "gated_norm", *options).stdout
    (layer,) = from_wheel.folder.glob("venv/lib/*/site-packages/gated_norm/__init__.py")
    layer.write_text(layer.read_text().replace("dsl.sigmoid(gate)", "dsl.tanh(gate)"))
    errors = from_wheel.run("python", "-m", "gated_norm", succeeds=False).stderr
    assert (
        "RegistryMissError" in errors and "key=" in errors and f"scan-exprs gated_norm --out {layer.parent}" in errors
    )
    assert "make wheel" not in errors


@pytest.mark.parametrize(
    ("engine", "tokens"), [("cpu", 20), ("gpu", 2), pytest.param("gpu", 20, marks=pytest.mark.slow)]
)
def test_llama_runs_strictly_in_its_stored_type(from_wheel, engine, tokens):
    arguments = ["generate", "HuggingFaceTB/SmolLM2-135M", "The capital of France is", "--max-new-tokens", str(tokens)]
    done = from_wheel.strictly("exprc", *arguments, *ENGINES[engine], NN_PREC_TRACE="1")
    assert done.stdout == LLAMA_TEXTS[tokens]
    assert "bf16" in done.stderr and "[miss]" not in done.stderr


@pytest.mark.parametrize("options", [[], ["--model", "vit", "--f16"], ["--model", "mlp", "--gpu"]], ids=str)
def test_the_examples_train_strictly(from_wheel, options):
    assert "accuracy" in from_wheel.strictly("python", ROOT / "examples/digits.py", "--steps", "3", *options).stdout


@pytest.mark.parametrize(
    "options", [["--f16"], pytest.param(["--linear", "--gpu", "--batch", "2"], marks=pytest.mark.slow)], ids=str
)
def test_the_character_models_train_strictly(from_wheel, options):
    arguments = [ROOT / "examples/char_gpt.py", ROOT / "README.md", "--steps", "2", "--sample", "2", *options]
    assert from_wheel.strictly("python", *arguments).stdout.startswith("# exprc")
