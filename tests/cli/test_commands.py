import os
import re
import subprocess
import sys

import numpy as np
import pytest

import exprc
from exprc.cli import demo, demo_layers, devices
from exprc.codegen_spirv.compilers.selection import COMPILERS
from exprc.serving import Generator
from tests.nn.pretrained.checkpoints import Checkpoint
from tests.systems import INTERRUPTIBLE, press_ctrl_c

pytestmark = pytest.mark.usefixtures("warm_programs")

COMMAND = [sys.executable, "-m", "exprc"]
WITHOUT_EXTRAS = [
    sys.executable,
    "-c",
    "import sys; sys.modules.update(dict.fromkeys(['tokenizers', 'huggingface_hub'])); "
    "from exprc.cli import main; main()",
]


def run(*arguments, command=COMMAND, **environment):
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"} | environment
    result = subprocess.run([*command, *arguments], capture_output=True, env=environment, timeout=120)
    return result.returncode, *(data.decode().replace(os.linesep, "\n") for data in (result.stdout, result.stderr))


def text_of(tokens):
    merged = {256: b"he", 257: b"ll", 258: b"<|endoftext|>"}
    return b"".join(merged.get(token) or bytes([token]) for token in tokens).decode(errors="replace")


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path, tie_word_embeddings=False)


def test_generate_prints_only_the_continuation(checkpoint):
    expected = text_of(checkpoint.greedy(b"[/b]", 12))
    status, output, notes = run("generate", checkpoint.folder, "[/b]", "--max-new-tokens", "12")
    assert (status, output) == (0, expected + "\n") and re.fullmatch(
        r"12 tokens in .* tokens/s, planning included\n", notes
    )


@pytest.mark.sweep
def test_generate_quantises_and_names_a_kind_that_it_lacks(checkpoint):
    generate = "generate", checkpoint.folder, "hello", "--max-new-tokens", "4", "--quantize"
    assert run(*generate, "int8")[1] == Generator(checkpoint.folder, quantize="int8").generate("hello", 4) + "\n"
    status, _, notes = run(*generate, "int3")
    assert status == 1 and "quantize must be 'int8', 'int4' or None, not 'int3'" in notes


def test_generate_says_when_the_context_fills_and_copes_with_an_ascii_terminal(checkpoint):
    status, output, notes = run("generate", checkpoint.folder, "a" * 15, PYTHONIOENCODING="ascii", NN_MEM_STATS="1")
    assert (status, output) == (0, text_of(checkpoint.greedy(b"a" * 15, 10)).encode("ascii", "replace").decode() + "\n")
    assert "Stopped after 10 of 50 tokens" in notes
    assert "[mem] model-built" in notes


@pytest.mark.parametrize(
    ("prompt", "start"), [("", "ExprcError [empty-prompt]: "), ("a" * 25, "LimitError [context-limit]: ")]
)
def test_an_error_is_one_line_under_a_public_name(checkpoint, prompt, start):
    status, output, errors = run("generate", checkpoint.folder, prompt)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert errors.startswith(start)


def test_users_text_is_not_markup():
    assert run("generate", "./[bold]x[/red]", "a")[2].endswith("there is no folder ./[bold]x[/red].\n")


def test_generate_without_the_extra_says_what_to_install(checkpoint):
    status, _, errors = run("generate", checkpoint.folder, "a", command=WITHOUT_EXTRAS)
    assert (status, errors.count("\n")) == (1, 1)
    assert re.search(r"""pip install ['"]exprc\[models\]['"]""", errors)


@pytest.mark.parametrize("name", ["generate", "devices"])
def test_a_closed_pipe_is_quiet(checkpoint, name):
    arguments = [checkpoint.folder, "a"] if name == "generate" else []
    with subprocess.Popen([*COMMAND, name, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.usefixtures("usual_collection")
def test_ctrl_c_is_quiet(tmp_path):
    folder = Checkpoint(tmp_path, n_positions=50_000, tie_word_embeddings=False).folder
    # A shell's background jobs inherit an ignored SIGINT, and Python then installs no handler.
    script = "import signal, exprc.cli; signal.signal(signal.SIGINT, signal.default_int_handler); exprc.cli.main()"
    command = [sys.executable, "-c", script, "generate", folder, "a", "--max-new-tokens", "50000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **INTERRUPTIBLE) as process:
        process.stdout.read(1)
        press_ctrl_c(process)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_devices_shows_the_settings_in_force():
    status, output, _ = run("devices", EXPRC_NUM_THREADS="3")
    assert status == 0
    for fact in (exprc.CpuEngine().target, "3, on", "LLVM", "glslang", "Kompute", "tokenizers"):
        assert fact in output


@pytest.mark.parametrize("installed", [[], ["glslc"]])
def test_devices_asks_for_a_shader_compiler_only_if_there_is_none(monkeypatch, capsys, installed):
    for name, compiler in COMPILERS.items():
        monkeypatch.setattr(compiler, "is_available", lambda name=name: name in installed)
    monkeypatch.setenv("COLUMNS", "400")
    devices.devices()
    assert capsys.readouterr().out.count("the GPU engine needs it") == (0 if installed else 1)


def test_devices_lists_the_gpus_or_says_how_to_get_one(vulkan, tmp_path):
    adapter, nothing = vulkan._gpu.runtime.adapter, str(tmp_path / "none.json")
    assert f"{adapter.name}: {adapter.kind}" in run("devices", COLUMNS="300")[1]
    status, output, _ = run("devices", VK_ICD_FILENAMES=nothing, VK_DRIVER_FILES=nothing, COLUMNS="300")
    assert status == 0 and "apt install libvulkan1" in output


def test_generate_takes_a_gpu(vulkan, checkpoint):
    expected = text_of(checkpoint.greedy(b"ab", 5)) + "\n"
    for options in (["--gpu"], ["--device", str(vulkan._gpu.runtime.adapter.index)]):
        status, output, notes = run(
            "generate", checkpoint.folder, "ab", "--max-new-tokens", "5", *options, NN_MEM_STATS="1"
        )
        assert (status, output) == (0, expected) and "persist{" in notes and "direct{" not in notes
    status, _, errors = run("generate", checkpoint.folder, "ab", "--device", "abacus")
    assert status == 1 and errors.splitlines()[-1].startswith("DeviceError [unknown-device]")


@pytest.mark.usefixtures("usual_collection")
def test_demo_covers_the_gpu(vulkan):
    status, output, errors = run("demo", EXPRC_DEBUG="validate")
    assert (status, output.count("softmax")) == (0, 2) and "GpuEngine" in output and "[validate]" not in errors


def test_demo_needs_no_extras_and_no_gpu(tmp_path):
    nothing = str(tmp_path / "none.json")
    status, output, errors = run("demo", command=WITHOUT_EXTRAS, VK_ICD_FILENAMES=nothing, VK_DRIVER_FILES=nothing)
    assert (status, errors) == (0, "")
    for fact in ("softmax", "LayerNorm", "speed-up", "matches NumPy", "GPU engine is left out"):
        assert fact in output


@pytest.mark.parametrize("fault", [1.001, np.nan])
def test_demo_fails_on_a_wrong_result(monkeypatch, fault):
    def formula(x):
        return x, x * (fault if isinstance(x, exprc.dsl.Expr) else 1.0)

    monkeypatch.setattr(demo_layers, "layers", lambda: [demo_layers.Layer("copy", formula, (np.ones(9, np.float32),))])
    with pytest.raises(exprc.InternalError, match="wrong-result"):
        demo.demo()
