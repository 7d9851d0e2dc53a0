"""exprc as a user of Windows gets it from `pip install`, run outside the checkout. `make test-windows` installs it."""

import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tests.systems import IS_WINE

pytestmark = pytest.mark.skipif(not IS_WINE, reason="needs the install that `make test-windows` makes under wine")

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(sysconfig.get_path("scripts"))
STRICT = {"NN_STRICT_CLOSED_WORLD": "1"}


@pytest.fixture
def run(tmp_path):
    """Runs a command, or else a program's text, in a folder of its own with an empty cache."""
    (folder := tmp_path / "Мои документы (é & 蟒)").mkdir()

    def run(*command, status=0, **variables):
        if len(command) == 1:
            (folder / "program.py").write_text(textwrap.dedent(command[0]), "utf-8", newline="\r\n")
            command = sys.executable, "program.py"
        clean = {name: text for name, text in os.environ.items() if not name.startswith(("EXPRC", "NN_", "PYTHONPATH"))}
        environment = clean | {"EXPRC_CACHE_DIR": str(folder / "cache")} | variables
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=600)
        output = (done.stdout + done.stderr).decode(errors="replace").replace("\r\n", "\n")
        assert done.returncode == status, output
        return output

    run.folder = folder
    return run


def test_the_readmes_example_runs_and_its_kernel_is_found_again_on_the_disk(run):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    program = example.partition("gpu = ")[0] + textwrap.dedent("""
        assert "site-packages" in exprc.__file__
        x = np.random.default_rng(0).standard_normal(x.shape, np.float32)
        assert np.allclose(layer_norm(x, gain * 2, bias + 1), layer_norm.__wrapped__(x, 2, 1), atol=1e-5)
        report = layer_norm.explain(x, gain, bias)
        from exprc.engines.cpu.engine import shared_engine
        print(report.level, len(report.kernels), shared_engine().stats().compiles, shared_engine().stats().disk_hits)
    """)
    assert [run(program), run(program)] == ["replay 1 1 0\n", "replay 1 0 1\n"]
    assert f"{run.folder / 'cache'}: 1 files" in run(SCRIPTS / "exprc.exe", "cache", "info")


def test_the_built_in_registry_runs_layers_in_strict_mode_and_holds_no_shader(run):
    program = """
        import json, pathlib, numpy as np, exprc
        from exprc import nn
        engine, x = exprc.CpuEngine(3), np.random.default_rng(0).standard_normal((700, 96), np.float32)
        norm, linear = nn.LayerNorm(96, engine=engine), nn.Linear(96, 40, engine=engine)
        normed = exprc.jit(norm, engine=engine)(x)
        assert np.allclose(normed, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), atol=1e-3)
        assert exprc.jit(linear, engine=engine)(normed).shape == (700, 40)
        assert engine.stats().compiles == 0 < engine.stats().registry_hits
        kernels = json.loads((pathlib.Path(exprc.__file__).parent / "_registry/manifest.json").read_bytes())["kernels"]
        print(*{file["target"].rpartition("-")[2] for kernel in kernels.values() for file in kernel["files"].values()})
    """
    assert run(program, **STRICT) == "win32\n" and not (run.folder / "cache").exists()


def test_a_scanned_registry_serves_strict_mode_and_its_rebuild_command_works_in_the_shell(run):
    source = """
        import numpy as np, exprc

        @exprc.anchor(exprc.Spec((64, 64)))
        @exprc.jit
        def wobble(x):  # é 蟒
            return np.sin(x) * np.cbrt(x)
    """
    (run.folder / "layer.py").write_text(textwrap.dedent(source), "utf-8", newline="\r\n")
    program = """
        import numpy as np
        from layer import wobble
        x = np.linspace(0, 9, 6000, dtype=np.float32).reshape(60, 100)
        print(np.allclose(wobble(x), np.sin(x) * np.cbrt(x), atol=1e-6))
    """
    registry = run.folder / "my kernels"
    assert "registry-miss" in run(program, status=1, **STRICT)
    run(SCRIPTS / "scan-exprs.exe", run.folder / "layer.py", "--out", registry)
    assert run(program, EXPRC_REGISTRY=f"{registry};", **STRICT) == "True\n"
    for path in registry.glob("*.kernel"):
        path.unlink()
    rebuild = f"""
        import subprocess, exprc
        try:
            exprc.load_registry({str(registry)!r})
        except exprc.ExprcError as error:
            subprocess.run(error.message.partition("Run: ")[2], shell=True, check=True)
    """
    run(rebuild)
    assert run(program, EXPRC_REGISTRY=str(registry), **STRICT) == "True\n"


def test_gradients_train_a_model_on_threads_and_a_checkpoint_resumes_it(run):
    program = """
        import numpy as np, exprc
        from exprc import nn
        x = np.random.default_rng(0).standard_normal((20_000, 16), np.float32)
        y = x @ np.ones((16, 4), np.float32)
        assert np.allclose(exprc.jit(exprc.grad(lambda x: np.tanh(x).sum()))(x), 1 - np.tanh(x) ** 2, atol=1e-6)

        def new_run(threads):
            model = nn.Linear(16, 4, engine=exprc.CpuEngine(threads))
            optimizer = nn.AdamW(model.parameters(), lr=0.1)
            return model, optimizer, nn.train_step(model, nn.mse_loss, optimizer)

        (*first, step), (*second, resumed_step) = new_run(4), new_run(1)
        losses = []
        for _ in range(10):
            losses.append(float(step(x, y)))
            nn.save("модель 蟒.safetensors", *first)
        nn.load("модель 蟒.safetensors", *second)
        assert [float(step(x, y)) for _ in range(3)] == [float(resumed_step(x, y)) for _ in range(3)]
        print(losses[-1] < losses[0] / 4)
    """
    assert run(program) == "True\n"


def test_devices_says_what_the_engine_for_graphics_cards_lacks(run):
    output = run(SCRIPTS / "exprc.exe", "devices", COLUMNS="400", PATH="")
    assert "x86-64-v" in output and "winget install KhronosGroup.VulkanSDK" in output
