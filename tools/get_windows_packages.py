"""Fetch packages for the Windows Python under wine, with this Python's pip.

    get_windows_packages.py FOLDER core   the wheels that installing exprc needs, and pytest
    get_windows_packages.py FOLDER all    what the rest of the tests import

pip judges a requirement's markers by the system that it runs on, whatever `--platform` says. So this judges those of
our own requirements, and names the few packages that others need on Windows alone.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from pip._vendor.packaging.requirements import Requirement

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
FOR_WINDOWS = ("--quiet", "--platform", "win_amd64", "--python-version", "3.11", "--only-binary", ":all:")
LINTERS = ("import-linter", "mypy", "ruff")


def needed_on_windows(lines):
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate({"sys_platform": "win32"}):
            requirement.marker = None
            yield str(requirement)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, *FOR_WINDOWS], check=True)


def main(folder, which):
    if which == "core":
        ours = needed_on_windows([*PYPROJECT["build-system"]["requires"], *PYPROJECT["project"]["dependencies"]])
        pip("download", "--dest", folder / "wheels", *ours, "colorama")
        packages = ["pytest", "pytest-xdist", "mpmath", "psutil", "colorama"]
    else:
        extras = PYPROJECT["project"]["optional-dependencies"].values()
        packages = [*needed_on_windows(line for extra in extras for line in extra if line not in LINTERS), "tzdata"]
    # The tests' packages come last on the path, so those that Windows' pip installs take precedence.
    pip("install", "--no-compile", "--no-warn-conflicts", "--upgrade", "--target", folder / which, *packages)
    (site_packages,) = folder.glob("*/Lib/site-packages")
    (site_packages / f"{which}.pth").write_text(f"../../../{which}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
