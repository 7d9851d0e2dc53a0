"""A template has what transformers gives it, and nothing else: no Python, no files, and only so much time."""

import datetime
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from exprc import ExprcError
from exprc.nn.pretrained.chat import renderer
from exprc.nn.pretrained.chat.renderer import Renderer
from tests.helpers import refused
from tests.stacks import sweep

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits its memory, and forks")


def render(template, **variables):
    return Renderer(template, "the test").render(variables)


def test_a_template_has_the_settings_and_the_globals_of_transformers():
    template = """
        {%- set seen = namespace(count=0) %}
        {% for number in range(9) %}
            {% if number == 2 %}{% break %}{% endif %}
            {% set seen.count = seen.count + 1 %}
        {% endfor %}
        {% generation %}{{ seen.count }}{% endgeneration %}
        {{- {"b": text, "a": None} | tojson }}{{ missing }}{{ strftime_now("%Y") }}"""
    years = [datetime.date.today().year]
    text = render(template, text="<é>")
    assert text in [f'2{{"b": "<é>", "a": null}}{year}' for year in (*years, datetime.date.today().year)]


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
FAILURES = [
    ("a\n{% if %}", "bad-chat-template", "is broken: at its line 2"),
    ("{{ ''.__class__ }}", "unsafe-chat-template", "__class__"),
    (LOOPS, "chat-template-limit", "runs for over 0.5 s"),
    ("{{ raise_exception('no \x1b[2Jway') }}", "chat-refused", r"refuses these messages: no  \[2Jway\.$"),
    ("{{ 1 / 0 }}", "bad-chat-template", "ZeroDivisionError"),
    ("{{ missing.name }}", "bad-chat-template", "'missing' is undefined"),
    ("{{ 1 | no_such }}", "bad-chat-template", "no_such"),
    ("{{ '%c' % 55296 }}", "bad-chat-template", "surrogates"),
    ("{{ raise_exception.__globals__ }}", "unsafe-chat-template", "__globals__"),
    ("{{ '{0.__class__}'.format(1) }}", "unsafe-chat-template", "__class__"),
    ("{{ messages.append(1) }}", "unsafe-chat-template", "append"),
    ("{{ namespace(__html__=1) }}", "unsafe-chat-template", "__html__"),
    ("{% include 'config.json' %}", "unsafe-chat-template", "another file"),
    ("{{ 9 ** (9 ** 9) }}", "chat-template-limit", "runs for over"),
    ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "chat-template-limit", "too deeply"),
    ("{{ 'a' * (messages | length + 2000000) }}", "chat-template-limit", "characters"),
]


@pytest.mark.parametrize(
    ("template", "code", "cause"), [*FAILURES[:3], *(pytest.param(*x, marks=sweep) for x in FAILURES[3:])]
)
def test_a_failure_has_a_code_and_names_its_cause(monkeypatch, template, code, cause):
    if "runs for over" in cause:
        monkeypatch.setattr(renderer, "MOST_SECONDS", 0.5)
    with refused(ExprcError, code, f"the chat template in the test .*{cause}"):
        render(template, messages=[])


@sweep
@on_linux
def test_a_template_cannot_fill_the_memory():
    with refused(ExprcError, "chat-template-limit", "too much memory"):
        render("{{ 'a'.ljust(size) }}", size=2 * renderer.MOST_BYTES)


@sweep
def test_one_process_serves_all_threads_is_replaced_if_it_ends_and_goes_with_its_renderer():
    before = set(psutil.Process().children())
    echo = Renderer("{{ number }}", "the test")
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda x: echo.render({"number": x}), range(40))] == [*map(str, range(40))]
    (first,) = set(psutil.Process().children()) - before
    first.kill()
    first.wait()
    assert echo.render({"number": 7}) == "7"
    echo = None
    gc.collect()
    assert set(psutil.Process().children()) <= before


@sweep
@on_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_process_of_its_own():
    echo = Renderer("{{ number }}", "the test")
    echo.render({"number": 1})
    if not (child := os.fork()):
        try:
            os._exit(int(echo.render({"number": 2})) + len(psutil.Process().children()))
        finally:
            os._exit(9)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert echo.render({"number": 4}) == "4"


def test_a_python_that_cannot_be_started_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "none"))
    with refused(ExprcError, "no-sandbox", "none"):
        render("a")
