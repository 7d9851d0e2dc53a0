# Every target sets up what it needs. PYTHON picks the interpreter; ARGS goes to pytest or the benchmark.
PYTHON ?= python3
ARGS ?=
WORKERS ?= auto
# Where these two are set they can halve NumPy's matmul, which would flatter exprc.
FAIR = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
MESA = $(CURDIR)/build/mesa
# glslc takes a process for each shader. These tests have every op and kernel form.
GLSLC_TESTS = tests/codegen_spirv tests/ir/graph/test_ops.py::test_an_op_agrees_with_numpy tests/engines/primitives/test_scans.py \
  tests/passes/rewrites/test_attention.py::test_each_variant_is_one_attention_kernel
# Most tests run a shader once, and lavapipe compiles it soonest unoptimised and for narrow vectors. The long runs keep its defaults.
LAVAPIPE ?= GALLIVM_PERF=nopt LP_NATIVE_VECTOR_WIDTH=128
# Likewise for LLVM, in the tests of what lies above the code generator (tests/quick_llvm.py).
LLVM ?= --quick-llvm
# `make test` leaves the rest of its long tables of cases to `make test-sweeps`.
SWEEPS ?= --no-sweeps
INSTALL = bash tools/install_debian_packages.sh
# These tests reach what differs on Windows: calls, threads, memory, loading code, files, and the installed package.
WINDOWS_CORE_TESTS = tests/system --ignore tests/system/test_abi.py tests/engines/cpu/test_cpu_engine.py tests/store/test_disk_cache.py \
  tests/tracing/nests/test_interrupts.py tests/tracing/nests/test_draws.py tests/tracing/nests/test_texts.py \
  tests/nn/checkpoints/test_save_and_load.py tests/codegen_cpu/test_schedules.py::test_a_variant_is_exact_and_stays_in_its_memory \
  -k 'not (gpu or memory_is_flat or bit_for_bit or flipped_bit or never_taken)'
PIP_INSTALL = bash tools/install_python_packages.sh $(@D)
DIST ?= dist

.PHONY: help demo wheel test test-sweeps test-stacks test-torch test-wheel test-new-mesa test-versions test-aarch64 test-windows test-windows-core wine stress stress-stacks vulkan kompute lint bench bench-calls bench-loops bench-networks bench-llama-cpp bench-gpu
.DELETE_ON_ERROR:

help:
	@echo "make demo         run real layer kernels and compare them with NumPy"
	@echo "make wheel        build the wheel to publish, with the full registry, into dist/"
	@echo "make test         run the tests on the CPU and on Vulkan (ARGS goes to pytest)"
	@echo "make test-sweeps  run more cases of the same tests: other dtypes, seeds, sizes and engines"
	@echo "make test-stacks  run the quick GPU tests on Kompute with pyshaderc, and the core ones with glslc"
	@echo "make test-torch   compare layers, gradients and optimizers with PyTorch"
	@echo "make test-wheel   install the wheel, and the last commit from its git URL, and run both in strict mode"
	@echo "make test-new-mesa  run the shader tests on conda-forge's lavapipe, which has cooperative matrices"
	@echo "make test-versions  run the CPU tests on the oldest and the newest Python and NumPy that we declare"
	@echo "make test-aarch64   run the CPU's kernel tests under qemu"
	@echo "make test-windows   install exprc in a Windows Python under wine, and run the CPU tests there"
	@echo "make test-windows-core  the same for the tests of what differs by system, as CI does"
	@echo "make stress       the long runs: random programs, every float32, fuzzed files, threads and memory"
	@echo "make stress-stacks  the GPU tests with their long runs on Kompute and with glslc, and the wheel's long runs"
	@echo "make kompute      build Kompute and pyshaderc from source, into .venv"
	@echo "make lint         ruff, mypy and import-linter"
	@echo "make bench        install the peers and print the benchmark table (ARGS=--help lists the options)"
	@echo "make bench-calls  what jit adds to a call, or saves, beside plain Python (ARGS=--help lists the options)"
	@echo "make bench-loops  programs with loops, beside plain Python and Numba (ARGS=--help lists the options)"
	@echo "make bench-networks  networks and their layers, beside ONNX Runtime and PyTorch (ARGS=--help lists the options)"
	@echo "make bench-llama-cpp  serving at 16, 8 and 4 bits, beside llama.cpp built for this CPU (ARGS=--help lists the options)"
	@echo "make bench-gpu    the GPU's host cost, and its speed beside PyTorch where there is a card"

demo: .venv/.installed
	@$(FAIR) .venv/bin/exprc demo

wheel: .venv/.installed-dev
	EXPRC_BUILD_REGISTRY=full .venv/bin/python -m hatchling build --target wheel --directory '$(DIST)'

test: .venv/.installed-dev vulkan
	$(LAVAPIPE) .venv/bin/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(LLVM) $(SWEEPS) $(ARGS)

test-sweeps:
	$(MAKE) test SWEEPS= ARGS='-m "sweep and not slow" $(ARGS)'

test-stacks: kompute
	@$(INSTALL) glslc
	$(MAKE) test SWEEPS= ARGS='--engines kompute $(ARGS)'
	$(MAKE) test SWEEPS= ARGS='--engines glslc $(or $(ARGS),$(GLSLC_TESTS))'

test-torch: .venv-bench/.installed
	.venv-bench/bin/python -m pytest -m torch tests/against_torch $(ARGS)

test-wheel: kompute
	$(MAKE) test WORKERS=0 ARGS='-m "packaging and not slow" $(ARGS)'

test-new-mesa: .venv/.installed-dev build/mesa/.installed
	PATH="$(MESA)/bin:$$PATH" VK_LAYER_PATH=$(MESA)/share/vulkan/explicit_layer.d LD_LIBRARY_PATH=$(MESA)/lib \
	  VK_ICD_FILENAMES=$$(echo $(MESA)/share/vulkan/icd.d/lvp_icd.*.json) NEEDS_COOPERATIVE_MATRICES=1 \
	  .venv/bin/python -m pytest --numprocesses $(WORKERS) --engines gpu --card-shaders tests/codegen_spirv tests/engines/test_precision.py tests/ir $(ARGS)

build/mesa/.installed:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to install from conda-forge." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(MESA) --channel conda-forge \
	  mesa-lavapipe=26.2 vulkan-validation-layers=1.4.341 spirv-tools
	@touch $@

stress:
	$(MAKE) test LAVAPIPE= LLVM= SWEEPS= ARGS='--card-shaders -m "slow and not packaging" $(ARGS)'

stress-stacks: kompute
	@$(INSTALL) glslc
	$(MAKE) test LAVAPIPE= SWEEPS= ARGS='--engines kompute,glslc -m "slow_on or not slow" $(ARGS)'
	$(MAKE) test LAVAPIPE= WORKERS=0 ARGS='-m "packaging and slow" $(ARGS)'

test-versions: build/python-3.11/.installed build/python-3.14/.installed
	for folder in $(^D); do $$folder/bin/python -m pytest --numprocesses $(WORKERS) -k 'not gpu' $(or $(ARGS),tests/tracing tests/array tests/dsl tests/ir \
	  tests/engines tests/interop tests/passes --ignore tests/engines/gpu) || exit; done

build/python-3.11/.installed: NUMPY = 'numpy==2.2.5'
build/python-%/.installed: pyproject.toml
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$* pip
	$(@D)/bin/python -m pip install --quiet --editable '.[models,dask,dev]' $(NUMPY)
	@touch $@

test-aarch64: build/aarch64/python
	$< -m pytest -k 'not gpu' $(or $(ARGS),tests/codegen_cpu tests/ir tests/random_expressions tests/dsl/test_numerics.py \
	  tests/dsl/test_narrow_floats.py tests/passes/rewrites/test_attention.py tests/engines/primitives/test_scans.py)

build/aarch64/python: tools/build_aarch64_python.sh | .venv/.installed
	@$(INSTALL) qemu-user
	bash $< $(@D) .venv/bin/python

test-windows: build/windows/.installed-exprc build/windows/.installed-all
	bash tools/test_on_windows.sh build/windows --numprocesses $(WORKERS) --dist worksteal $(ARGS)

test-windows-core: build/windows/.installed-exprc
	bash tools/test_on_windows.sh build/windows $(WINDOWS_CORE_TESTS) $(ARGS)

# Each stamp is written last, and goes before its step is redone.
build/windows/.installed: tools/build_windows_python.sh tools/get_windows_packages.py pyproject.toml | .venv/.installed-dev wine
	rm -f $@
	bash $< $(@D)
	.venv/bin/python tools/get_windows_packages.py $(@D) core
	@touch $@

build/windows/.installed-all: build/windows/.installed | build/windows/.installed-exprc
	rm -f $@
	.venv/bin/python tools/get_windows_packages.py $(@D) all
	@touch $@

build/windows/.installed-exprc: build/windows/.installed $(shell find exprc aot_registry -type f -not -name '*.pyc')
	rm -f $@
	$(@D)/python -m pip install --quiet --no-index --find-links $(@D)/wheels .
	@touch $@

wine:
	@$(INSTALL) wine wine64 binutils-mingw-w64-x86-64

vulkan:
	@$(INSTALL) libvulkan1 mesa-vulkan-drivers vulkan-validationlayers spirv-tools

kompute: .venv/.installed-kompute

lint: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/mypy --platform win32 --follow-imports silent --cache-dir .mypy_cache/win32 exprc/system/win*.py
	.venv/bin/lint-imports

bench: .venv-bench/.installed
	@$(FAIR) .venv-bench/bin/python -m bench $(ARGS)

bench-calls: .venv/.installed-dev
	@$(FAIR) .venv/bin/python -m bench.calls $(ARGS)

bench-loops: .venv-bench/.installed
	@$(FAIR) .venv-bench/bin/python -m bench.loops $(ARGS)

bench-networks: .venv-bench/.installed
	@$(FAIR) .venv-bench/bin/python -m bench.networks $(ARGS)

bench-llama-cpp: .venv-bench/.installed build/llama.cpp/.built
	@$(FAIR) .venv-bench/bin/python -m bench.serving.llama_cpp $(ARGS)

build/llama.cpp/.built: tools/build_llama_cpp.sh | .venv-bench/.installed
	@$(INSTALL) cmake g++ make
	bash tools/build_llama_cpp.sh .venv-bench/bin/python $(@D)
	@touch $@

bench-gpu: .venv-bench/.installed
	@.venv-bench/bin/python -m bench.gpu $(ARGS)

.venv/.installed-kompute: tools/build_kompute.sh | .venv/.installed-dev
	@$(INSTALL) cmake g++ make libvulkan-dev libfmt-dev
	bash tools/build_kompute.sh .venv/bin/python
	@touch $@

.venv/.installed: pyproject.toml | .venv/bin/pip
	$(PIP_INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | .venv/bin/pip
	$(PIP_INSTALL) --editable '.[models,examples,dask,dev]'
	@touch $@ .venv/.installed

# The peers are large and constrain NumPy and llvmlite, so they get an environment of their own.
.venv-bench/.installed: pyproject.toml bench/requirements.txt | .venv-bench/bin/pip
	$(PIP_INSTALL) --editable '.[models]' --requirement bench/requirements.txt
	@touch $@

# pip is the last thing that venv creates, so a half-made environment is not taken for a whole one.
.venv/bin/pip .venv-bench/bin/pip:
	@command -v $(PYTHON) >/dev/null || { \
	  echo "$(PYTHON) was not found. Install Python 3.11 or newer, or name it: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "exprc needs Python 3.11 or newer, and $(PYTHON) is $$($(PYTHON) --version 2>&1). Name another: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
	  echo "$(PYTHON) cannot create virtual environments. On Debian and Ubuntu: apt install python3-venv" >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)
