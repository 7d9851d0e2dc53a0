import subprocess
import sys
from pathlib import Path

import pytest

from bench import layer_bench
from bench.operations import OPERATIONS

SMALL = {"size": 67, "batch": 2, "rows": 5, "inner": 33, "cols": 34, "heads": 3, "dk": 5, "steps": 19}


def output(capsys: pytest.CaptureFixture[str], arguments: str) -> str:
    assert layer_bench.main(["--warmup", "0", "--iter", "1", *arguments.split()]) == 0
    return capsys.readouterr().out


def digest(capsys: pytest.CaptureFixture[str], arguments: str) -> str:
    return output(capsys, f"{arguments} --hash").split("hash: ")[1]


def test_it_runs_as_a_script_from_any_folder(tmp_path: Path) -> None:
    command = [sys.executable, layer_bench.__file__, "--op", "gelu", "--size", "100", "--iter", "1"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith("gelu 100: median")


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_agrees_with_float64(capsys: pytest.CaptureFixture[str], name: str) -> None:
    sizes = " ".join(f"--{size} {SMALL[size]}" for size in OPERATIONS[name].sizes)
    assert "GB/s" in output(capsys, f"--op {name} {sizes}")


@pytest.mark.parametrize("arguments", ["--op dot --size 1000003", "--op softmax --rows 1021 --cols 515"])
def test_the_hash_does_not_depend_on_threads(capsys: pytest.CaptureFixture[str], arguments: str) -> None:
    assert digest(capsys, f"{arguments} --threads 1") == digest(capsys, f"{arguments} --threads 2")


def test_the_hash_of_an_update_depends_on_its_size_and_not_on_iterations(
    capsys: pytest.CaptureFixture[str],
) -> None:
    once = digest(capsys, "--op adamw --size 100")
    assert digest(capsys, "--op adamw --size 100 --iter 3") == once
    assert digest(capsys, "--op adamw --size 101") != once


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op softmin", "invalid choice: 'softmin'"),
        ("--op gelu --rows 4", "gelu has no --rows; it takes --size"),
        ("--op gelu --size 0", "from 1 up, got '0'"),
        ("--op rope --cols 7", "--cols must be even"),
    ],
)
def test_bad_arguments_are_named(capsys: pytest.CaptureFixture[str], arguments: str, message: str) -> None:
    with pytest.raises(SystemExit):
        layer_bench.main(arguments.split())
    assert message in capsys.readouterr().err
