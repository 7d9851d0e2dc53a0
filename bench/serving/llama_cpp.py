"""Compares serving at 16, 8 and 4 bits with llama.cpp: `python -m bench.serving.llama_cpp`."""

import argparse
import contextlib
import math
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import exprc
from bench import report
from bench.environment import ROOT
from bench.interference import Interference
from bench.options import Options, parse_with_shared_options
from bench.processes import ContenderError, Process
from bench.rounds import Timings
from bench.serving import MODELS
from bench.serving.with_llama_cpp import LlamaCpp
from exprc import nn
from exprc.codegen_cpu.targets import choose_target

MODEL = MODELS["SmolLM2-135M"]
# Each of exprc's widths races the faster of these kinds of llama.cpp's files.
KINDS = {None: ("BF16", "F16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}
PROMPT_TOKENS, NEW_TOKENS = 128, 32
PREFILL_BAR, DECODING_BAR = 1.2, 1.05
WINDOWS, LENGTH = 16, 512  # As in llama-perplexity, the second half of each window is scored.


def _title(quantize: str | None) -> str:
    return quantize or "bfloat16"


def speed_table(peer: LlamaCpp, options: Options) -> str:
    """exprc's times are those of whole requests, which include choosing each token. llama-bench chooses none."""
    works = {"prefill": (PROMPT_TOKENS, 1), "decoding": (1, NEW_TOKENS)}
    lines: dict[str, list[list[str]]] = {work: [] for work in works}
    for quantize, kinds in KINDS.items():
        timings = Timings()
        with contextlib.ExitStack() as stack:
            processes = {work: stack.enter_context(Process(work, options, runs_operations=False)) for work in works}
            for work, process in processes.items():
                process.prepare_program("bench.serving.with_exprc", (MODEL, 1, *works[work], quantize), 2)
            for number in range(options.rounds):
                report.progress(f"{_title(quantize)}: round {number + 1} of {options.rounds}")
                for kind in kinds:
                    for work, seconds in zip(works, peer.seconds(kind, PROMPT_TOKENS, NEW_TOKENS), strict=True):
                        timings.add(f"{work} {kind}", seconds)
                for work, process in processes.items():
                    timings.add(work, process.time())
        for work, bar in (("prefill", PREFILL_BAR), ("decoding", DECODING_BAR)):
            theirs, kind = min((timings.medians[f"{work} {kind}"], kind) for kind in kinds)
            ours, tokens = timings.medians[work], max(works[work])
            rates = [f"{tokens / ours:.0f}", kind, f"{tokens / theirs:.0f}"]
            lines[work].append(
                [f"{work}, {tokens} tokens", _title(quantize), *rates, *report.verdict(theirs / ours, bar)]
            )
    headings = ["Work", "Weights", "exprc, tokens/s", "llama.cpp's file", "Its tokens/s", "Ratio", "Bar", "Met"]
    return report.table(headings, [*lines["decoding"], *lines["prefill"]], options.markdown, (0, 1, 3))


def _weight_bytes(model: nn.Decoder) -> int:
    """A tied weight counts once."""
    tensors = {id(tensor): tensor for tensor in model.state_dict().values()}
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())


def _perplexity(model: nn.Decoder, text: str) -> float:
    @exprc.jit(engine=model.engine)
    def loss(ids: np.ndarray) -> object:
        return nn.cross_entropy(model(ids[None])[0, LENGTH // 2 : -1], ids[LENGTH // 2 + 1 :])

    windows = np.reshape(model.tokenizer().encode(text)[: WINDOWS * LENGTH], (WINDOWS, LENGTH))
    return math.exp(np.mean([float(loss(ids)) for ids in windows]))  # type: ignore[arg-type]


def perplexity_table(peer: LlamaCpp, options: Options) -> str:
    """The text is the start of the language reference that `help()` shows, so it changes a little with Python."""
    text = "\n".join(topics[name] for name in sorted(topics))[: 8 * WINDOWS * LENGTH]
    perplexities, sizes = {}, {}
    for quantize in KINDS:
        report.progress(f"perplexity: {_title(quantize)}")
        model = nn.load_pretrained(MODEL, engine=exprc.CpuEngine(options.threads), quantize=quantize)
        perplexities[_title(quantize)], sizes[_title(quantize)] = _perplexity(model, text), _weight_bytes(model)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text.txt")).write_text(text, "utf-8")
        for kind in ("BF16", "Q8_0", "Q4_K_M", "Q4_0"):
            report.progress(f"perplexity: {kind}")
            perplexities[kind], sizes[kind] = peer.perplexity(kind, path, WINDOWS, LENGTH), peer.weight_bytes(kind)
    stored, weights = perplexities["bfloat16"], sizes["bfloat16"] / 2
    if abs(perplexities["BF16"] / stored - 1) > 0.005:
        raise ContenderError(f"the same weights give perplexities of {perplexities['BF16']} and {stored}")
    is_int4_good = perplexities["int4"] <= perplexities["Q4_0"] and sizes["int4"] <= sizes["Q4_K_M"]
    bars = {
        "int8": ["within 1%", report.met(abs(perplexities["int8"] / stored - 1) <= 0.01)],
        "int4": ["Q4_0's perplexity, Q4_K_M's bits", report.met(is_int4_good)],
    }
    lines = [
        [
            f"{'llama.cpp' if name.isupper() else 'exprc'}, {name}",
            f"{8 * sizes[name] / weights:.2f}",
            f"{perplexity:.3f}",
            f"{perplexity / stored - 1:+.1%}",
            *bars.get(name, [report.ABSENT] * 2),
        ]
        for name, perplexity in perplexities.items()
    ]
    return report.table(
        ["Weights", "Bits a weight", "Perplexity", "Change", "Bar", "Met"], lines, options.markdown, (0, 4)
    )


def memory_table(peer: LlamaCpp, options: Options) -> str:
    """Each peak is that of a new process, which loads the model and compiles every kernel.

    The bar is for the peak above all imports, which include LLVM, the tokenizers and the Hub's client.
    """
    lines = []
    for quantize in KINDS:
        report.progress(f"memory: {_title(quantize)}")
        weights = _weight_bytes(nn.load_pretrained(MODEL, quantize=quantize))
        with (
            tempfile.TemporaryDirectory() as kernels,
            Process("peak", options, Path(kernels), runs_operations=False) as process,
        ):
            ((cache, late_imports),) = process.prepare_program("bench.serving.peak", (MODEL, quantize), 1)
            whole, bar = process.peak_bytes(), 1.3 * weights + cache + 100e6
        figures = [f"{size / 1e6:.0f}" for size in (weights, cache, whole, whole - late_imports, bar)]
        lines.append([_title(quantize), *figures, report.met(whole - late_imports <= bar if whole else None)])
    headings = [
        "Weights",
        "Their MB",
        "Cache, MB",
        "Peak above importing exprc, MB",
        "Above all imports, MB",
        "Bar, MB",
        "Met",
    ]
    return report.table(headings, lines, options.markdown, (0,))


TABLES = {"speed": speed_table, "perplexity": perplexity_table, "memory": memory_table}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.serving.llama_cpp",
        description="Compare SmolLM2-135M in exprc and in llama.cpp. A ratio is llama.cpp's time over exprc's.",
        epilog="The exit status is 1 if a contender fails or is wrong. A missed bar does not change it.",
    )
    add, built = parser.add_argument, ROOT / "build" / "llama.cpp"
    add("rows", nargs="*", metavar="TABLE", help=f"only these tables, of {', '.join(TABLES)}")
    add(
        "--programs",
        type=Path,
        default=built / "bin",
        metavar="FOLDER",
        help="a build of llama.cpp (default: %(default)s)",
    )
    add(
        "--files",
        type=Path,
        default=built / "files",
        metavar="FOLDER",
        help="keep the GGUF files here (default: %(default)s)",
    )
    given, options = parse_with_shared_options(parser)
    if unknown := [name for name in options.rows if name not in TABLES]:
        parser.error(f"no table is called {unknown[0]!r}; choose from {', '.join(TABLES)}")
    if set(options.rows) != {"memory"} and not (given.programs / "llama-bench").exists():
        parser.error(
            f"{given.programs} has no llama-bench. Run `make bench-llama-cpp`, or name a build with --programs"
        )
    peer = LlamaCpp(given.programs, given.files, MODEL, options.threads)
    print(report.header(options, choose_target(options.target).name, {}, None))
    for name in options.rows or TABLES:
        interference = Interference()
        table = TABLES[name](peer, options)
        report.progress("")
        print(f"\n{table}", flush=True)
        # On a busy machine llama.cpp's spinning threads lose far more than exprc's, which would flatter exprc.
        if name == "speed" and (warning := interference.warning()):
            print(warning, file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (exprc.ExprcError, ContenderError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
