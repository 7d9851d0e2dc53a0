"""The GPU stacks that tests run on. Each engine runs under the validation layer, and each shader through spirv-val."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from exprc import DeviceError, GpuEngine, dsl
from exprc.codegen_cpu.targets import host_targets
from exprc.codegen_spirv.compilers.selection import COMPILERS
from exprc.codegen_spirv.limits.profiles import FLOAT64_SHARED_BYTES
from exprc.codegen_spirv.matmul import cooperative
from exprc.engines.gpu import opening
from tests import sharing
from tests.systems import IS_WINE

STACKS = {
    "gpu": {"runtime": "vulkan", "compiler": "glslang"},
    "glslc": {"runtime": "vulkan", "compiler": "glslc"},
    "kompute": {"runtime": "kompute", "compiler": "pyshaderc"},
}
MISSING = ("no-loader", "no-device", "no-compiler", "no-runtime", "no-validation-layer")

# A software device takes up to a second to build each pipeline, and minutes to run a real model.
slow_on_gpus = pytest.mark.slow_on(*STACKS)
slow_on_other_stacks = pytest.mark.slow_on("glslc", "kompute")
slow_on_every_engine = pytest.mark.slow_on("cpu", *STACKS)  # unlike `slow`, it is in `make stress-stacks` too
# Each instruction set compiles every kernel again. The machine's best is the one that its user gets.
OLDER_CPUS = [target.name for target in host_targets()[:-1]]
slow_on_older_cpus = pytest.mark.slow_on(*OLDER_CPUS)
# A sweep has more cases of something that `make test` covers. CI runs them, with `make test-sweeps`.
sweep = pytest.mark.sweep
sweep_on_gpus = pytest.mark.sweep_on(*STACKS)
sweep_on_older_cpus = pytest.mark.sweep_on(*OLDER_CPUS)

validation_messages = []


def marked(mark, cases, but):
    """Parameters for the cases, each of which has the mark unless it is among those in `but`."""
    assert set(but) <= set(cases)
    return [pytest.param(case, marks=() if case in but else mark) for case in cases]


def missing(reason):
    """CI must have every stack."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _check_shared_memory(text):
    """Against the least that a device with the shader's features may have. lavapipe has more."""
    sizes = {"float16_t": 2, "double": 8, "uvec2": 8}
    declared = re.findall(r"^shared (\w+) (.*);$", text, re.MULTILINE)
    used = sum(
        sizes.get(kind, 4) * int(length or 1)
        for kind, names in declared
        for length in re.findall(r"\w+(?:\[(\d+)\])?", names)
    )
    least = FLOAT64_SHARED_BYTES if any(kind == "double" for kind, _ in declared) else 16 << 10
    assert used <= (cooperative.SHARED_BYTES if "coopmat" in text else least), declared


def _validate(spirv, environment):
    done = subprocess.run(["spirv-val", "--target-env", environment, "-"], input=spirv, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def _validated(compile_shader):
    def compile_and_validate(text, profile):
        _check_shared_memory(text)
        spirv = compile_shader(text, profile)
        sharing.once(_validate, spirv, f"vulkan1.{0 if profile.is_spirv_1_0 else 2}")
        return spirv

    return compile_and_validate


@functools.cache
def _install_checks():
    from exprc.engines.gpu.vulkan import instance

    instance.say = lambda topic, text: validation_messages.append(text)
    for compiler in COMPILERS.values():
        compiler.compile = _validated(compiler.compile)


def new_gpu_engine(stack="gpu", profile=None, limits=None, memory_bytes=None, **options):
    """`profile`, `limits` and `memory_bytes` make the device seem a lesser one."""
    open_runtime = opening._open_runtime

    def open_lesser_runtime(*arguments):
        runtime = open_runtime(*arguments)
        adapter, runtime.profile = runtime.adapter, profile or runtime.profile
        runtime.adapter = replace(
            adapter, limits=limits or adapter.limits, memory_bytes=memory_bytes or adapter.memory_bytes
        )
        return runtime

    if IS_WINE:
        pytest.skip("Windows under wine has no Vulkan driver and no shader compiler")
    if not shutil.which("spirv-val"):
        missing("spirv-val is not installed: apt install spirv-tools")
    with pytest.MonkeyPatch.context() as patch:
        # `mock.patch.dict` would end by rebuilding the whole environment, which the driver's threads may be reading.
        patch.setenv("EXPRC_DEBUG", f"validate,{os.environ.get('EXPRC_DEBUG', '')}")
        patch.setattr(opening, "_open_runtime", open_lesser_runtime)
        try:
            _install_checks()
            return GpuEngine(**STACKS[stack] | options)
        except DeviceError as error:
            if error.code not in MISSING:
                raise
            reason = error.message
    missing(reason)


def has_float64(engine):
    return not isinstance(engine, GpuEngine) or engine._gpu.profile.float64


def flushes_subnormals(engine):
    tiny = np.full(1, 1e-40, np.float32)
    return isinstance(engine, GpuEngine) and not np.asarray(dsl.compute(engine, dsl.leaf(tiny) + tiny))[0]
