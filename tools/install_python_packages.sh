#!/usr/bin/env bash
# Runs `pip install` in a virtual environment, which it first makes if need be.
# Usage: install_python_packages.sh PYTHON FOLDER ARGUMENT...
#
# pip takes a package for whole if it has metadata, though a full disk or a kill may have cut its files short. So an
# environment whose last install did not finish is made anew.
set -euo pipefail
python=$1 folder=$2
shift 2
fail() { echo "$1" >&2; exit 1; }

make_environment() {
  command -v "$python" >/dev/null ||
    fail "$python was not found. Install Python 3.11 or newer, or name it: make PYTHON=python3.12"
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "exprc needs Python 3.11 or newer, and $python is $("$python" --version 2>&1). Name another: make PYTHON=python3.12"
  "$python" -c 'import ensurepip, venv' 2>/dev/null ||
    fail "$python cannot create virtual environments. On Debian and Ubuntu: apt install python3-venv"
  "$python" -m venv "$folder"
}

unfinished=$folder/.unfinished
if [[ -e $unfinished ]]; then
  echo "The last install into $folder did not finish, so it starts again."
  find "$folder/" -mindepth 1 -maxdepth 1 ! -name .unfinished -exec rm -rf {} +
fi
mkdir -p "$folder"
rm -f "$folder/.installed" "$folder/.installed-dev"  # make must not take these for signs that all is well
touch "$unfinished"
[[ -e $folder/bin/pip ]] || make_environment
"$folder/bin/python" -m pip install --quiet "$@"
rm "$unfinished"
