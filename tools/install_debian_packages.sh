#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing, where that needs no password. Otherwise it says how,
# and still succeeds, because whatever needs a package reports its absence.
set -euo pipefail
command -v dpkg-query >/dev/null && command -v apt-get >/dev/null || exit 0

missing=()
for package in "$@"; do
  [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo --non-interactive "${as_root[@]}")
if "${as_root[@]}" true 2>/dev/null; then
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update --quiet=2 &&
    "${as_root[@]}" apt-get install --quiet=2 --no-install-recommends "${missing[@]}" >/dev/null && exit 0
fi
echo "Not installed. To get them: sudo apt-get install ${missing[*]}" >&2
