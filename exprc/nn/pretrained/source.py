"""This module finds a checkpoint's files: in a folder, or on the Hugging Face Hub through its download cache."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from exprc.errors import DTypeError, ExprcError, brief, unreadable
from exprc.nn.pretrained.extra import require

CONFIG_FILE = "config.json"


class ModelFiles(ABC):
    """ModelFiles gives the files of one checkpoint by their names. `name` is the folder or the model's name."""

    name: str

    @abstractmethod
    def find(self, file: str) -> Path | None:
        """Return the file's path on this machine, or None if the checkpoint does not have it."""

    def missing(self, what: str, advice: str = "") -> ExprcError:
        """Return the error for a file that is needed, and that `find` did not find."""
        return ExprcError("missing-file", f"{self.name} has no {what}. {advice}".strip())

    def get(self, file: str) -> Path:
        """Return the path of a file that the checkpoint must have."""
        if (path := self.find(file)) is None:
            raise self.missing(file)
        return path


def locate(name_or_folder: str | os.PathLike[str]) -> ModelFiles:
    """Return the files of a folder if it exists, and otherwise those of the Hub's model of that name."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise DTypeError("bad-model-name", f"expected a model's name or folder, not {type(name_or_folder).__name__}.")
    name = os.fspath(name_or_folder)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _Folder(path)
    if os.path.exists(path):
        raise ExprcError("model-not-found", f"{name} is a file. Give the folder that holds {CONFIG_FILE}.")
    if not isinstance(name_or_folder, str) or name.startswith((".", "/", "~")):
        raise ExprcError("model-not-found", f"there is no folder {name}.")
    return _Hub(name)


class _Folder(ModelFiles):
    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        path = Path(self.name, file)
        return path if os.path.lexists(path) else None

    def missing(self, what: str, advice: str = "") -> ExprcError:
        if what.startswith("model.safetensors") and (pickle := next(Path(self.name).glob("pytorch_model*.bin"), None)):
            return ExprcError("pickled-weights", f"{self.name} has its weights only in {pickle.name}. {advice}")
        return super().missing(what, advice)


class _Hub(ModelFiles):
    """A _Hub downloads each file when it is first asked for. The client shows its progress on stderr."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._unreachable: str | None = None  # the reason, once a look-up has had no answer

    def find(self, file: str) -> Path | None:
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file, local_files_only=self._unreachable is not None))
        except errors.HFValidationError:
            raise ExprcError(
                "model-not-found", f"{self.name!r} is neither a folder nor a model name such as owner/model."
            ) from None
        except Exception as error:  # the client's transport, and so its exceptions, differ between its versions
            is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (error.__cause__ or error) if is_uncached else error
            if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
                return None
            if not is_uncached:
                raise ExprcError("download-failed", f"cannot download {file} of {self.name}: {brief(error)}") from error
            # This is not an error yet, because the cache may hold another form of what is wanted, such as shards.
            self._unreachable = self._unreachable or brief(cause)
            return None

    def missing(self, what: str, advice: str = "") -> ExprcError:
        if self._unreachable is not None:
            return ExprcError(
                "offline",
                f"{self.name} is not a folder, its {what} is not in the download cache, and the Hugging Face Hub "
                f"is out of reach: {self._unreachable}",
            )
        if what == CONFIG_FILE:
            return ExprcError(
                "model-not-found",
                f"{self.name} is neither a folder nor a model that the Hugging Face Hub will serve. "
                "Check the name; for a private or gated model, set HF_TOKEN.",
            )
        return super().missing(what, advice)


def corrupt(path: Path, problem: object) -> ExprcError:
    return ExprcError("corrupt-checkpoint", f"{path} is truncated or corrupt ({problem}). Fetch it again.")


def read_text(path: Path) -> str:
    """Read UTF-8, -16 or -32, with or without a byte-order mark, since editors save all of these."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeError as error:
        raise corrupt(path, error) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ExprcError("corrupt-checkpoint", f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ExprcError("corrupt-checkpoint", f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
