"""This module imports the packages of the `models` extra, when a checkpoint first needs them."""

import importlib
from typing import Any

from exprc.errors import ExprcError
from exprc.system import SYSTEM

PACKAGES = ("chardet", "huggingface_hub", "jinja2", "tokenizers")
INSTALL_COMMAND = SYSTEM.command_line(["pip", "install", "exprc[models]"])


def require(module: str) -> Any:
    """Import and return a module of one of these packages, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ExprcError(
            "missing-extra", f"pretrained models need {module.partition('.')[0]} ({error}). Run: {INSTALL_COMMAND}"
        ) from error
