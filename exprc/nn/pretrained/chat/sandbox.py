"""This script renders chat templates in Jinja's sandbox, with the settings and globals that transformers gives them.

It runs in a process of its own, and imports nothing of exprc's. It writes an empty line once it is ready. Then it reads
a request in JSON from each line, and answers with a line that has the text, or a kind of failure and its cause.
"""

import datetime
import faulthandler
import functools
import json
import sys
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class _Refusal(TemplateError):
    """The template itself has turned the conversation down."""


class _Environment(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would raise only when the value is used, and would print it as empty text."""
        raise SecurityError(f"it reads the attribute {attribute!r} of a {type(obj).__name__}")


class _PublicNamespace(Namespace):
    """Python and Jinja look for hooks such as `__html__` on any object, so a template may store no such name."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"it stores {name!r} in a namespace")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """This tag marks the assistant's text for training. In a prompt, it only gives its body a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise _Refusal(str(message))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes the characters of HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=1)
def _compiled(source: str) -> Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "namespace": _PublicNamespace,
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.datetime.now().strftime(format),
    }
    if any(environment.parse(source).find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
        raise SecurityError("it reads another file")
    return environment.from_string(source)


def _answer(template: str, variables: dict[str, Any], most_characters: int) -> dict[str, str]:
    try:
        text = _compiled(template).render(variables)
        text.encode()  # This raises for half of a surrogate pair, which no tokenizer takes.
    except _Refusal as error:
        return {"failure": "refusal", "cause": str(error)}
    except SecurityError as error:
        return {"failure": "unsafe", "cause": str(error)}
    except TemplateSyntaxError as error:
        return {"failure": "broken", "cause": f"at its line {error.lineno}, {error.message}"}
    except MemoryError:
        return {"failure": "limit", "cause": "it takes too much memory"}
    except RecursionError:
        return {"failure": "limit", "cause": "it nests too deeply"}
    except Exception as error:
        return {"failure": "broken", "cause": f"{type(error).__name__}: {error}"}
    if len(text) > most_characters:
        return {"failure": "limit", "cause": f"it writes over {most_characters:,} characters"}
    return {"text": text}


def _serve() -> None:
    print(flush=True)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        # This ends the process with status 1, even within one long operation, and even if its parent has gone.
        faulthandler.dump_traceback_later(request.pop("seconds"), exit=True)
        answer = _answer(**request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
