#!/usr/bin/env bash
# Builds Kompute and pyshaderc from source and installs them for a Python. Plain `pip install` fails for both.
# Usage: build_kompute.sh PYTHON. Needs cmake, a C++ compiler, and the headers of Vulkan and fmt.
set -euo pipefail
python=$("$1" -c 'import sys; print(sys.executable)')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
pip() { "$python" -m pip --quiet "$@"; }

build_kompute() {
  # With its own copy of pybind11, Kompute silently gives wrong data under NumPy 2.
  pip install --target pybind pybind11
  export KOMPUTE_OPT_USE_BUILT_IN_{FMT,PYBIND11,VULKAN_HEADER}=OFF KOMPUTE_OPT_INSTALL=OFF
  export KOMPUTE_OPT_DISABLE_{VULKAN_VERSION_CHECK,VK_DEBUG_LAYERS}=ON KOMPUTE_PYTHON_NUM_PARALLEL_THREADS=2
  # Its setup.py fails to pass the interpreter on, and CMake would take any that it finds.
  echo "set(PYTHON_EXECUTABLE [[$python]] CACHE FILEPATH {})" > python.cmake
  export CMAKE_TOOLCHAIN_FILE=$work/python.cmake
  CMAKE_PREFIX_PATH=$(PYTHONPATH=pybind "$python" -m pybind11 --cmakedir) \
    pip wheel --no-deps --no-cache-dir --use-pep517 --wheel-dir wheels kp==0.9.0
}

build_pyshaderc() {
  pip download --no-deps --use-pep517 pyshaderc==1.1.3
  tar xf pyshaderc-1.1.3.tar.gz
  cd pyshaderc-1.1.3
  "$python" -m zipfile -e _cffi_build/shaderc-*.zip _cffi_build
  # Python 3.11 has no 'rU' mode, and newer compilers no longer include <limits> by the way.
  sed -i.old "s/'rU'/'r'/" _cffi_build/shaderc/third_party/spirv-tools/utils/update_build_version.py
  CXXFLAGS='-w -include limits' pip wheel --no-deps --use-pep517 --wheel-dir ../wheels .
}

echo "Building Kompute and pyshaderc, which takes a few minutes."
build_kompute &
kompute=$!
build_pyshaderc &
wait $!
wait $kompute
pip install --ignore-installed --no-deps wheels/*.whl
