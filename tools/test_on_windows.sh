#!/usr/bin/env bash
# Runs pytest, with the remaining arguments, on the exprc that is installed in the Windows Python of the named folder.
set -euo pipefail
folder=$(cd "$1" && pwd)
shift
trap 'WINEPREFIX=$folder/prefix wineserver --kill || true' EXIT

# The tests get a checkout of their own, and temporary folders, whose names are as awkward as that of Python's folder.
checkout="$folder/chèckout 蟒"
rm -rf "$checkout"
mkdir "$checkout"
cp -r ./*.md pyproject.toml aot_registry bench docs examples tests tools "$checkout"
# Its package is the installed one. Most tests count what is compiled, so here it comes without its built-in registry,
# as in an editable install. tests/system/test_installed_on_windows.py runs it in its place, with that registry.
cp -rp "$folder"/*/Lib/site-packages/exprc "$checkout"
rm -r "$checkout/exprc/_registry"

cd "$checkout"
export HF_HUB_ETAG_TIMEOUT=600 HF_HUB_DOWNLOAD_TIMEOUT=600 # Windows' sockets refuse the very long ones that suit Linux.
export HF_HUB_DISABLE_SYMLINKS=1 # Wine 8 says that it has made a link, and makes none.
PYTHONPATH="Z:$checkout" "$folder/python" -m pytest -k 'not gpu' --basetemp "Z:$folder/témp 蟒" -rfEs "$@"
