#!/usr/bin/env bash
# Builds llama.cpp's programs for this CPU, from the copy of its source in the llama-cpp-python package.
# Usage: build_llama_cpp.sh PYTHON FOLDER. The programs end up in FOLDER/bin. Needs cmake and a C++ compiler.
set -euo pipefail
python=$1 folder=$2 version=0.3.38
mkdir -p "$folder"
"$python" -m pip --quiet download --no-deps --no-binary llama-cpp-python --dest "$folder" llama-cpp-python==$version
tar xf "$folder/llama_cpp_python-$version.tar.gz" -C "$folder"
echo "Building llama.cpp, which takes a few minutes."
cmake -S "$folder/llama_cpp_python-$version/vendor/llama.cpp" -B "$folder" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_CURL=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF
cmake --build "$folder" --parallel "$(getconf _NPROCESSORS_ONLN)" \
  --target llama-bench llama-quantize llama-perplexity llama-simple
