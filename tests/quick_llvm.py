"""With `--quick-llvm`, the tests of what lies above the code generator get machine code that LLVM has not optimised.

Their kernels are many, and each runs once on a few numbers. The IR is the same, and it compiles four times sooner. The
tests of ops, schedules, numerics, primitives and random expressions always get the machine code that a user gets.
"""

from exprc.codegen_cpu.llvm import compiler
from exprc.codegen_cpu.writer import ENTRY
from exprc.store import kernel_store
from exprc.support.caches import BoundedCache

ABOVE_THE_GENERATOR = (
    "tests/array/",
    "tests/dsl/test_dropped_elements.py",
    "tests/dsl/test_gradients.py",
    "tests/dsl/test_layer_support.py",
    "tests/dsl/test_matrix_views.py",
    "tests/dsl/test_random_drops.py",
    "tests/dsl/test_vocabulary.py",
    "tests/engines/custom/",
    "tests/engines/test_checks_before_writes.py",
    "tests/interop/",
    "tests/nn/checkpoints/",
    "tests/nn/layers/",
    "tests/nn/members/",
    "tests/nn/optimizers/",
    "tests/nn/test_",
    "tests/passes/fusion/",
    "tests/precompile/test_building.py",
    "tests/precompile/test_jit_levels.py",
    "tests/precompile/test_modes.py",
    "tests/precompile/test_scan.py",
    "tests/random_programs/",
    "tests/serving/test_generat",
    "tests/store/test_registries.py",
    "tests/tracing/",
)

_is_on = False
_loaded_kernels = {False: kernel_store._loaded, True: BoundedCache(kernel_store.MAX_KERNELS)}


def begin_file(config, path):
    """Choose for a file's tests. Each choice has its own loaded kernels, so that neither serves the other's tests."""
    global _is_on
    _is_on = config.getoption("quick_llvm") and path.startswith(ABOVE_THE_GENERATOR)
    kernel_store._loaded = _loaded_kernels[_is_on]


def applies_to(source):
    """The runtime is loaded once for all tests, so only kernels are compiled in this way."""
    return _is_on and f"define void @{ENTRY}(" in source


def compile_object(source, target):
    abi = compiler.abi_of(target)
    with compiler.compiler_lock:
        return bytes(compiler._machine(target, abi, optimisation=0).emit_object(compiler._parse(source, target, abi)))
