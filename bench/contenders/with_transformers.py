"""transformers, which takes part only in the language models' rows."""

from importlib import metadata

from bench.contenders import Contender


class Transformers(Contender):
    def describe(self) -> str:
        return metadata.version("transformers")

    def build(self, name: str) -> None:
        return None
