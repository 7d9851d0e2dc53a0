#!/usr/bin/env bash
# Sets up a Windows Python under wine in the named folder, with pip. FOLDER/python runs it.
set -euo pipefail
for program in wine micromamba x86_64-w64-mingw32-ld; do
  command -v $program >/dev/null || { echo "The tests on Windows need $program, which was not found." >&2; exit 1; }
done
rm -rf "$1" # An earlier set-up may have been cut short.
mkdir -p "$1"
folder=$(cd "$1" && pwd)

micromamba create --quiet --yes --prefix "$folder/conda" --platform win-64 --channel conda-forge --override-channels python=3.11
rm -rf "$folder/conda/lib" # Here micromamba puts pip as if for Linux, and Windows would confuse the folder with Lib.

# Rust's extension modules import a library that wine 8 lacks. Its one function has an older twin.
printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/random.def"
x86_64-w64-mingw32-as -o "$folder/empty.o" </dev/null
x86_64-w64-mingw32-ld --shared --entry 0 -o "$folder/conda/bcryptprimitives.dll" "$folder/empty.o" "$folder/random.def"

# Python, and so exprc, live in a folder whose name has a space, and letters from outside any one code page.
mv "$folder/conda" "$folder/Pythön 蟒"

cat >"$folder/python" <<'END'
#!/usr/bin/env bash
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
export LC_ALL=C.UTF-8 WINEPREFIX=$here/prefix WINEDEBUG=-all WINEPATH="Z:$here/Pythön 蟒/Library/bin;Z:$here/Pythön 蟒/Scripts"
unset PYTHONDONTWRITEBYTECODE # Each process would compile all that it imports.
# NumPy needs Microsoft's C library, and not wine's. No installer or debugger may open a window and wait. Without Vulkan,
# this is a machine that has no graphics driver. The drivers of devices would only poll.
export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml=;winedbg.exe,winemenubuilder.exe,vulkan-1,winedevice.exe=d'
# Under wine, Python cannot start with a file as its standard stream, so it gets pipes.
true | wine "${WINDOWS_PROGRAM:-$here/Pythön 蟒/python.exe}" "$@" 2>&1 | cat
END
chmod +x "$folder/python"
WINDOWS_PROGRAM=winecfg "$folder/python" -v win10
"$folder/python" -m ensurepip --default-pip >/dev/null
