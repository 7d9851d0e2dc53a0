#!/usr/bin/env bash
# Runs `pip install` in a virtual environment. Usage: install_python_packages.sh FOLDER ARGUMENT...
set -euo pipefail
shopt -s nullglob
folder=$1
shift

rm -f "$folder/.installed" "$folder/.installed-dev" # If this install fails, make must not take these for success.
# pip counts a package as installed once its metadata is unpacked, but writes INSTALLER only after all its other files.
# A kill or a full disk may come between the two. Without the metadata, pip installs such a package again.
for metadata in "$folder"/lib/*/site-packages/*.dist-info; do
  [[ -s $metadata/INSTALLER ]] || rm -r "$metadata"
done
"$folder/bin/python" -m pip install --quiet "$@"
