"""The packages of the `models` extra, which are imported only when a checkpoint needs them."""

import importlib
from typing import Any

from exprc.errors import ExprcError

PACKAGES = ("chardet", "huggingface_hub", "tokenizers")
INSTALL_COMMAND = "pip install 'exprc[models]'"


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ExprcError(
            "missing-extra", f"pretrained models need {module.partition('.')[0]} ({error}). Run: {INSTALL_COMMAND}"
        ) from error
