"""The GPU stacks that tests run on. Each engine runs under the validation layer."""

import functools
import os
from unittest import mock

import pytest

from exprc import DeviceError, GpuEngine

STACKS = {
    "gpu": {"runtime": "vulkan", "compiler": "glslang"},
    "glslc": {"runtime": "vulkan", "compiler": "glslc"},
    "kompute": {"runtime": "kompute", "compiler": "pyshaderc"},
}
MISSING = ("no-loader", "no-device", "no-compiler", "no-runtime", "no-validation-layer")

validation_messages = []


def missing(reason):
    """CI must have every stack."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@functools.cache
def _collect_messages():
    from exprc.engines.gpu.vulkan import instance

    instance.say = lambda topic, text: validation_messages.append(text)


def new_gpu_engine(stack="gpu", **options):
    with mock.patch.dict(os.environ, EXPRC_DEBUG=f"validate,{os.environ.get('EXPRC_DEBUG', '')}"):
        try:
            _collect_messages()
            return GpuEngine(**STACKS[stack] | options)
        except DeviceError as error:
            if error.code not in MISSING:
                raise
            reason = error.message
    missing(reason)
