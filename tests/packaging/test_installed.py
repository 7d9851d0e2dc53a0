"""exprc as users get it: built, installed outside the checkout, and run strictly with an empty cache."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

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
    def __init__(self, folder, source, extras="models", **environment):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        for requirement in (source, f"exprc[{extras}]"):  # an old pip takes no extra beside a local git URL
            self.run("pip", "install", "--quiet", requirement, **environment)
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
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT], check=True
    )
    return next(folder.iterdir())


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("from_wheel"), wheel, "models,examples")


@pytest.fixture(scope="module")
def from_git(from_wheel, tmp_path_factory):
    """Of the last commit. Its build scans again, but need not compile what the wheel's did."""
    folder = tmp_path_factory.mktemp("from_git")
    return Installation(folder, f"git+{ROOT.as_uri()}", EXPRC_BUILD_FROM=str(from_wheel.registry))


def test_the_wheel_is_for_this_platform_and_leaves_the_checkout_alone(wheel, from_wheel):
    assert wheel.name.endswith(f"-py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}.whl")
    assert not (ROOT / "exprc/_registry").exists()
    from_wheel.run("scan-exprs", "--check", "--out", from_wheel.registry)


@pytest.mark.parametrize(
    ("source", "tokens", "engines"),
    [
        ("from_wheel", 1, [*ENGINES]),
        ("from_wheel", 200, ["cpu"]),
        pytest.param("from_wheel", 200, ["gpu", "kompute"], marks=pytest.mark.slow),
        *(pytest.param("from_git", tokens, [*ENGINES], marks=pytest.mark.slow) for tokens in PROMPTS),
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


def test_float16_generation_takes_the_storage_tier(from_wheel):
    arguments = ["generate", "distilbert/distilgpt2", "The capital of France is", "--max-new-tokens", "4", "--f16"]
    done = from_wheel.strictly("exprc", *arguments, NN_PREC_TRACE="1")
    assert done.stdout == " the capital of the\n"
    assert "tier=#x source=registry" in done.stderr and "[miss]" not in done.stderr


@pytest.mark.parametrize("engine", ["CpuEngine()", "GpuEngine()", "GpuEngine(runtime='kompute')"])
def test_every_layer_and_primitive_runs_from_the_registry(from_wheel, engine):
    """Both dtypes run in one process, which builds the pipelines that they share once."""
    program = f"""
import exprc
from exprc.precompile import catalogue
catalogue.WIDTH = 24  # not the scan's
engine = exprc.{engine}
for dtype in ("float32", "float16"):
    for place, run, _ in catalogue.entries():
        run(engine, dtype)
    print(engine.stats().compiles, engine.stats().disk_hits, engine.stats().registry_hits > 50)
"""
    assert from_wheel.strictly("python", "-c", program).stdout == "0 0 True\n" * 2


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
