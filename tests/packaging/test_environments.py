"""The script that `make` installs packages with."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

SCRIPT = Path(__file__).resolve().parents[2] / "tools/install_python_packages.sh"


def test_a_package_whose_install_did_not_finish_is_installed_again(tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42\n")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    folder = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    def install(name):
        command = ["bash", SCRIPT, folder, "--no-index", "--find-links", tmp_path, name]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert install("tiny")
    (module,) = folder.glob("lib/*/site-packages/tiny.py")
    (folder / ".installed").touch()
    assert not install("absent") and not (folder / ".installed").exists()
    assert (module.parent / "tiny-1.dist-info").exists()

    # A full disk can leave the package like this, and pip alone would call it satisfied.
    module.write_text("answer = 4")
    (module.parent / "tiny-1.dist-info/INSTALLER").unlink()
    assert install("tiny") and module.read_text() == "answer = 42\n"
