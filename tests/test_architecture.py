"""The walk in `docs/architecture.md` shows real output, and the page names real files."""

import re
import textwrap
from pathlib import Path

import pytest

from exprc import config
from exprc.codegen_cpu import generate as cpu_generator
from exprc.codegen_cpu.targets import TARGETS
from exprc.codegen_spirv import generate as gpu_generator
from exprc.codegen_spirv.dispatches import DispatchPlanner, array_sizes
from exprc.codegen_spirv.limits.profiles import AMPLE_LIMITS, Profile
from exprc.store.cpu_jobs import cpu_job
from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert found
    return found


def assert_quoted(block, output):
    """The block's lines must follow each other in the output, where they may be indented."""
    lines, count = output.splitlines(keepends=True), block.count("\n")
    excerpts = [textwrap.dedent("".join(lines[start : start + count])) for start in range(len(lines))]
    assert block in excerpts, f"The page has\n{block}\nbut the output is\n{output}"


@pytest.fixture
def plan(monkeypatch):
    """The plan that a call of the walk's function loads on a new engine."""
    program = blocks("python")[0].replace("@exprc.jit", "@exprc.jit(engine=exprc.CpuEngine(), fullgraph=True)")
    monkeypatch.setattr("exprc.engines.runner.plan_collectors", [plans := [], *config.plan_collectors])
    exec(program, {})
    return plans[0]


def test_the_graph_and_the_plan_are_those_that_the_passes_print():
    done = run_python(blocks("python")[0] + "print(scaled_sums.explain(x))", EXPRC_DEBUG="passes")
    for block in blocks("text"):
        assert_quoted(block, done.stderr + done.stdout)


def test_the_llvm_ir_is_that_of_the_first_launch(plan):
    target = TARGETS["x86-64-v3"]
    job, _, _ = cpu_job(plan.launches[0], target, threads=2, general=False)
    assert_quoted(*blocks("llvm"), cpu_generator.generate(job.kernel, job.variant, target).text)


def test_the_glsl_is_that_of_the_first_launch(plan):
    (dispatch,) = DispatchPlanner(array_sizes(plan), AMPLE_LIMITS, Profile()).dispatches(plan.launches[0])
    assert_quoted(*blocks("glsl"), gpu_generator.generate(dispatch.launch.kernel, dispatch.variant, Profile()).text)


def test_every_path_on_the_page_exists():
    paths = set(re.findall(r"`([\w/]+(?:\.py|\.md|/))`", PAGE))
    folders = [ROOT, ROOT / "exprc", ROOT / "exprc/passes", ROOT / "exprc/codegen_cpu"]
    assert len(paths) > 50
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
