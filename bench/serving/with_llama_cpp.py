"""Runs llama.cpp's programs on a model's GGUF files, which are made on first use."""

import json
import re
import statistics
import subprocess
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from bench.environment import worker_environment
from bench.processes import ContenderError
from exprc import nn
from exprc.serving import Generator

PROMPT = "The capital of France is"


class LlamaCpp:
    """A `kind` is one of llama.cpp's names for a type of file, such as "BF16" or "Q4_0"."""

    def __init__(self, programs: Path, files: Path, model: str, threads: int) -> None:
        self._programs, self._files, self._model, self._threads = programs, files, model, threads

    def file(self, kind: str) -> Path:
        path = self._files / f"{self._model.replace('/', '--')}-{kind}.gguf"
        if not path.exists():
            self._files.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".unfinished")
            if kind == "BF16":
                _convert(self._model, unfinished)
                text = self._run("llama-simple", "-m", unfinished, "-n", 8, PROMPT)
                if Generator(self._model).generate(PROMPT, 8) not in text:
                    raise ContenderError(f"the converted model does not continue {PROMPT!r} as exprc does")
            else:
                self._run("llama-quantize", self.file("BF16"), unfinished, kind)
            unfinished.replace(path)
        return path

    def weight_bytes(self, kind: str) -> int:
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.file(kind)).tensors)

    def seconds(self, kind: str, prompt: int, new: int) -> tuple[float, float]:
        """Return the time to read a prompt of so many tokens, and that to decode so many without choosing them."""
        options = "-p", prompt, "-n", new, "-t", self._threads, "-r", 3, "-o", "json"
        rows = json.loads(self._run("llama-bench", "-m", self.file(kind), *options, only_stdout=True))
        by_prompt = {bool(row["n_prompt"]): statistics.median(row["samples_ns"]) / 1e9 for row in rows}
        return by_prompt[True], by_prompt[False]

    def perplexity(self, kind: str, text: Path, windows: int, length: int) -> float:
        options = "-c", length, "-b", length, "--chunks", windows, "-t", self._threads, "--no-escape"
        printed = self._run("llama-perplexity", "-m", self.file(kind), "-f", text, *options)
        if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", printed)):
            raise ContenderError(f"llama-perplexity gave no estimate: {printed[-300:]}")
        return float(found[1])

    def _run(self, program: str, *arguments: object, only_stdout: bool = False) -> str:
        command, environment = (
            [str(self._programs / program), *map(str, arguments)],
            worker_environment(self._threads, None),
        )
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        if done.returncode:
            raise ContenderError(f"{program} ended with status {done.returncode}: {done.stderr[-300:]}")
        return done.stdout if only_stdout else done.stdout + done.stderr


def _convert(name: str, path: Path) -> None:
    """Write the model as a GGUF file."""
    model = nn.load_pretrained(name)
    config, is_gpt2 = model.config, "gpt2" in name
    writer = gguf.GGUFWriter(path, "gpt2" if is_gpt2 else "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.inner_width)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    (writer.add_layer_norm_eps if is_gpt2 else writer.add_layer_norm_rms_eps)(config.norm_epsilon)
    if not is_gpt2:
        writer.add_rope_freq_base(config.frequencies[1] ** (-config.head_width / 2))
    pairs = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if is_gpt2 else "smollm")
    writer.add_token_list(sorted(pairs["vocab"], key=pairs["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in pairs["merges"]])
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(min(config.stop_tokens))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2 if is_gpt2 else gguf.MODEL_ARCH.LLAMA, config.layers)
    for key, parameter in model.__exprc_parameters__().items():
        array, stored = np.asarray(parameter.data), names.get_name(key, try_suffixes=(".weight", ".bias"))
        if ".c_" in key:
            array = array.T.copy()
        if "q_proj" in key or "k_proj" in key:  # it rotates neighbouring features, and not the two halves
            array = array.reshape(-1, 2, config.head_width // 2, config.width).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 2 and array.dtype.name == "bfloat16":
            writer.add_tensor(stored, array.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored, array.astype(np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
