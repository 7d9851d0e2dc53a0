#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64 into the named folder, with exprc's dependencies. FOLDER/python runs it under qemu.
set -euo pipefail
mkdir -p "$1"/{apt/lists/partial,apt/archives/partial,root}
folder=$(cd "$1" && pwd) installer=$2
touch "$folder/apt/status"
apt=(apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$folder/apt"
  -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update || true # another source may lack this architecture
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
[[ -e $folder/root/lib ]] || ln -s usr/lib "$folder/root/lib"

version=$(readlink "$folder/root/usr/bin/python3")
"$installer" -m pip install --quiet --upgrade --target "$folder/root/usr/lib/python3/dist-packages" --only-binary :all: \
  --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
  --platform manylinux2014_aarch64 \
  numpy llvmlite ml_dtypes platformdirs safetensors threadpoolctl rich typer pytest mpmath

cat >"$folder/python" <<'END'
#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
PYTHONHOME="$here/root/usr" exec qemu-aarch64 -cpu neoverse-n1 -0 "$here/python" -L "$here/root" "$here/root/usr/bin/python3" "$@"
END
chmod +x "$folder/python"
