"""Times llama.cpp on the same weights and types: python -m bench.serving.llama_cpp FOLDER_WITH_ITS_PROGRAMS

conda-forge's build has no converter, so this writes the GGUF files, and checks their greedy text against exprc's.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from bench.serving import MODELS
from exprc import nn
from exprc.serving import Generator
from exprc.system import SYSTEM

PROMPT = "The capital of France is"


def convert(name: str, path: Path) -> None:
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


def main(programs: Path) -> None:
    for title, name in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            convert(name, path := Path(folder, "model.gguf"))

            def run(program: str, *arguments: str, path: Path = path) -> str:
                return subprocess.run(
                    [programs / program, "-m", path, *arguments], capture_output=True, text=True, check=True
                ).stdout

            if Generator(name).generate(PROMPT, 8) not in (text := run("llama-simple", "-n", "8", PROMPT)):
                sys.exit(f"error: the converted {title} writes {text!r}")
            for row in json.loads(
                run("llama-bench", "-p", "128", "-n", "32", "-t", str(SYSTEM.usable_cpus()), "-o", "json")
            ):
                what = "prefill of 128 tokens" if row["n_prompt"] else "decoding 32 tokens"
                print(f"{what}, {title}: {np.median(row['samples_ns']) / 1e6:.0f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
