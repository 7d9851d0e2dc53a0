"""`profile` times the kernels that `explain` lists, finds their lines, and changes nothing."""

import html
import linecache
import subprocess
import sys

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, ExprcError, dsl, nn
from exprc.engines.profiling import timing
from exprc.engines.profiling.timing import StepProfile
from exprc.engines.runner import runner_of
from exprc.tracing.profiling.profile import Profile
from tests.helpers import floats, refused
from tests.stacks import sweep, sweep_on_gpus


@pytest.fixture(autouse=True)
def two_runs(monkeypatch):
    monkeypatch.setattr(timing, "MOST_RUNS", 2)


def tags(step):
    """Return the comments at the ends of the step's lines."""
    places = [line.rpartition(":") for line in step.lines]
    return "".join(linecache.getline(file, int(number)).rpartition("# ")[2].strip() for file, _, number in places)


def profiled(function, *args):
    """Return the profile, after checking that it has the kernels of `explain`."""
    profile = function.profile(*args)
    assert [x.key for x in profile.kernels] == [x.key for x in function.explain(*args).kernels]
    return profile


def two_layers(x, first, second):
    hidden = x @ first  # a
    hidden = np.maximum(hidden, 0)  # b
    return hidden @ second  # c


def test_a_kernel_has_its_time_its_work_its_shares_and_its_lines(engine):
    profile = profiled(exprc.jit(two_layers, engine=engine), floats(64, 32), floats(32, 48), floats(48, 16))
    first, second = profile.steps
    assert (first.form, tags(first), tags(second)) == ("matmul", "ab", "c")
    assert (first.flops, first.bytes) == (2 * 64 * 32 * 48 + 64 * 48, 4 * (64 * 32 + 32 * 48 + 64 * 48))
    assert first.runs == 1 and first.seconds > 0 and profile.seconds == first.seconds + second.seconds
    assert first.share == max(first.memory_share, first.fma_share) and min(first.memory_share, first.fma_share) > 0
    assert (profile.level, profile.is_complete) == ("replay", True)


def test_attention_has_the_lines_of_all_its_parts():
    @exprc.jit
    def attention(q, k, v):
        scores = q @ k.T  # a
        weights = np.exp(scores - scores.max(-1, keepdims=True))  # b
        weights = weights / weights.sum(-1, keepdims=True)  # c
        return weights @ v  # d

    (kernel,) = profiled(attention, floats(40, 8), floats(50, 8), floats(50, 4)).steps
    assert (kernel.form, tags(kernel)) == ("attention", "abcd")


def test_a_gradients_kernel_has_the_forward_lines():
    def loss(weight, x, scale):
        hidden = x @ weight  # a
        return (hidden * scale).sum()  # b

    profile = profiled(exprc.grad(loss), floats(32, 48), floats(64, 32), floats(64, 48))
    assert [tags(x) for x in profile.steps if x.form == "matmul"] == ["ab"]


class Network(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.first(x)  # a
        return self.second(x)  # b

    @exprc.jit
    def predict(self, x):
        return self(x)


def test_a_layer_has_the_line_that_called_it_in_a_method_and_when_frozen():
    model, x = Network(), floats(20, 8)
    frozen = exprc.jit(nn.freeze(model))
    for function in (model.predict, frozen):
        assert [*map(tags, profiled(function, x).steps)] == ["a", "b"]
    np.testing.assert_allclose(frozen(x), model.predict(x), rtol=1e-5, atol=1e-6)


@sweep
def test_a_training_step_trains_nothing():
    model = Network()
    step = nn.train_step(model, nn.mse_loss, nn.SGD(model.parameters(), 0.1))
    before = {name: np.array(tensor) for name, tensor in model.state_dict().items()}
    assert {"a", "b"} <= set(map(tags, step.profile(floats(20, 8), floats(20, 4)).steps))
    np.testing.assert_equal({name: np.array(tensor) for name, tensor in model.state_dict().items()}, before)


def test_writes_stores_and_draws_are_timed_and_not_made(engine):
    state, rng = {"calls": 0}, np.random.default_rng(0)

    @exprc.jit(engine=engine)
    def update(table, row):
        state["calls"] += 1
        table[3] = row * 2  # a
        ordered = np.sort(row + table[3])  # b
        table[4] = ordered + rng.random(40, np.float32)  # c

    table = np.zeros((500, 80), np.float32)[::-1, ::2]
    profile = update.profile(table, floats(40))
    assert (table.any(), state, rng.random()) == (False, {"calls": 0}, np.random.default_rng(0).random())
    assert [(tags(x), x.seconds > 0) for x in profile.host_steps] == [("b", True), ("c", True)]
    assert max(x.bytes for x in profile.kernels) <= 4 * 4 * 40  # No write has become a copy of the table.


def test_a_tensor_is_not_written(engine):
    @exprc.jit
    def double(x):
        x *= 2

    tensor = engine.from_matrix(floats(40))
    assert double.profile(tensor).kernels[0].bytes == 2 * 4 * 40
    np.testing.assert_array_equal(tensor, floats(40))


def halve_until(x, matrix, limit):
    while abs(x).max() > limit:  # a
        x = matrix @ x  # b
        x = np.sort(x)  # c
    return x


@sweep_on_gpus
def test_the_steps_of_a_loop_have_the_sums_over_its_trips(engine):
    function = exprc.jit(halve_until, engine=engine, fullgraph=True)
    arguments = [*map(engine.from_matrix, (np.full(300, 64, np.float32), np.eye(300, dtype=np.float32) / 2)), 1.5]
    profile = profiled(function, *arguments)
    (product,), (host,) = [x for x in profile.steps if x.form == "matmul" and x.runs > 1], profile.host_steps[-1:]
    assert product.runs == host.runs and sum(x.runs for x in profile.host_steps) == 6
    assert (tags(product), tags(host), product.flops) == ("b", "c", product.runs * 2 * 300 * 300)
    assert host.seconds > 0 and " runs " in repr(profile)


def test_equal_loops_keep_their_own_lines_whatever_was_traced_before():
    @exprc.jit
    def twice(x, matrix, rows):
        x, _ = dsl.scan(lambda h, row: (matrix @ h + row, None), x, rows)  # a
        x, _ = dsl.scan(lambda h, row: (matrix @ h + row, None), x, rows)  # b
        return x

    arguments = floats(20), floats(20, 20), floats(5, 20)
    twice(*arguments)
    for _ in range(2):
        assert [(tags(x), x.runs) for x in twice.profile(*arguments).steps if x.form == "matmul"] == [
            ("a", 5),
            ("b", 5),
        ]


def test_a_serial_kernel_is_timed_on_copies():
    @exprc.jit
    def smooth(x, rng):
        for place in range(1, len(x)):
            if x[place] > 0:
                x[place] = x[place - 1] + rng.random()

    x, rng = np.ones(5000), np.random.default_rng(0)
    (kernel,) = profiled(smooth, x, rng).steps
    assert (kernel.form, kernel.flops, kernel.share) == ("serial", None, None) and kernel.seconds > 0
    assert (x == 1).all() and rng.random() == np.random.default_rng(0).random()


@sweep
def test_a_serial_kernel_that_prints_or_fails_is_not_timed(capsys):
    @exprc.jit
    def announce(x):
        for place in range(len(x)):
            if x[place] > 1:
                print(place)

    @exprc.jit
    def follow(links):
        place = 0
        for _ in range(len(links)):
            place = links[place]
        return place

    for function, cause in ((announce, "it prints"), (follow, "Python takes over")):
        profile = function.profile(np.arange(5000) + 2)
        assert [x.seconds for x in profile.steps] == [None] and f"not timed, because {cause}" in repr(profile)
    assert capsys.readouterr().out == ""


@sweep_on_gpus
def test_a_plan_that_fails_is_not_timed(engine):
    pick = exprc.jit(lambda x, places: dsl.leaf(x)[places], engine=engine)
    (kernel,) = pick.profile(floats(5), np.array([7], np.int32)).steps
    assert (kernel.seconds, kernel.note) == (None, "the call fails on these arguments")


def test_unseen_code_is_not_run_and_the_profile_says_so(capsys, monkeypatch):
    monkeypatch.delenv("EXPRC_JIT")

    @exprc.jit
    def report(x):
        print(np.tanh(x * x + 1).sum())

    large, small = report.profile(floats(1 << 20)), report.profile(floats(3))
    assert (large.level, len(large.kernels), large.is_complete) == ("rerun", 1, False)
    assert "The profile ends at" in repr(large)
    assert (small.level, small.steps) == ("plain", ()) and "runs no kernel" in repr(small)
    assert capsys.readouterr().out == ""


def test_a_strict_engine_compiles_no_loops_to_measure_the_limits():
    assert timing._limits_of(runner_of(CpuEngine(strict=True)).backend) is None


def test_an_engine_with_kernels_of_its_own_is_refused():
    class Own(exprc.CustomEngine):
        upload = download = staticmethod(np.array)
        compile = None

    with refused(ExprcError, "cannot-profile"):
        exprc.jit(lambda x: x + 1, engine=Own()).profile(floats(3))


def test_the_table_and_the_notebooks_bars(tmp_path):
    (file := tmp_path / "a&b.py").write_text("y = x < '<script>'\n")
    lines = f"{file}:1", f"{file}:20"
    kernel = StepProfile("map", "<less>", lines, "key", "8", 1, 3e-6, 999_600, 1234, memory_share=0.5, fma_share=0.25)
    profile = Profile((kernel, StepProfile("host", "np.sort", (), seconds=1e-6)), "rerun", "it calls <f>", "", True)
    assert [line.split() for line in repr(profile).splitlines()[1:3]] == [
        ["1", "map", "8", "<less>", "3.0", "75.0%", "1M", "1.23k", "50%", "of", "memory", "a&b.py:1,20"],
        ["2", "host", "np.sort", "1.0", "25.0%", "-", "-", "-"],
    ]
    page = profile._repr_html_()
    for text in ("<less>", "x < '<script>'", "<f>", "a&b.py"):
        assert text not in page and html.escape(text) in page
    assert all(f"width:{width}%" in page for width in (100.0, 50.0, 33.3))


@sweep
def test_a_call_imports_none_of_it():
    program = (
        "import sys, exprc, numpy; exprc.jit(lambda x: x + 1, fullgraph=True)(numpy.ones(9));"
        "print([name.rpartition('.')[2] for name in sys.modules if '.profiling.' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['stopwatch']"
