"""Peak memory and time to quantize a synthetic Llama checkpoint, beside rewriting it unquantized. Linux only.

    python -m benchmarks.checkpoint [--gigabytes 1 10] [--llm-compressor OTHER_VENV/bin/python]

Each run is a process of its own, timed with its imports. A run needs free disk space of twice the size.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.timing import print_table

HIDDEN, WIDE, KEYS = 4096, 14336, 1024  # Llama 3 8B's layers; the largest tensor takes 117 MB.
LAYER = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDE, HIDDEN),
    "mlp.up_proj": (WIDE, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDE),
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
}
PROLOGUE = """
import os, sys
from pathlib import Path
source, target = map(Path, sys.argv[1:])
def resident(kind):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(kind)) * 1024
floor = 0
"""
EPILOGUE = """
for path in target.glob("*"):  # Ours are on the disk when it returns, so every contender waits for that.
    os.fsync(os.open(path, os.O_RDONLY))
print(resident("VmHWM") - floor)
"""
REWRITE = """
from safetensors.torch import load_file, save_file
target.mkdir()
for path in source.glob("*.safetensors"):
    save_file(load_file(path), target / path.name)
"""
QUANTIZE = "import mxtensor; mxtensor.quantize_checkpoint(source, target, {!r}, method={!r})"
LLM_COMPRESSOR = """
from llmcompressor import model_free_ptq
model_free_ptq(source, target, "NVFP4A16", ignore=["model.embed_tokens", "lm_head"], device="cpu")
"""
LOAD = """
import mxtensor.integrations.transformers, transformers
transformers.LlamaForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
floor = resident("VmRSS")
model = mxtensor.load(source)
"""


def write_checkpoint(folder: Path, gigabytes: float) -> None:
    """A shard for each layer, all of the same random values."""
    layer = {name: torch.randn(shape).mul(0.02).bfloat16() for name, shape in LAYER.items()}
    layers = max(round(gigabytes * 1e9 / sum(tensor.nbytes for tensor in layer.values())), 1)
    shards = [{f"model.layers.{i}.{name}.weight": tensor for name, tensor in layer.items()} for i in range(layers)]
    shards.append({"model.embed_tokens.weight": layer["mlp.up_proj"], "model.norm.weight": layer["input_layernorm"]})
    folder.mkdir()
    shard_of = {}
    for number, tensors in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        shard_of |= dict.fromkeys(tensors, file)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "vocab_size": WIDE, "num_key_value_heads": 8}
    config = {"model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": True, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    os.sync()


def run(python: str, program: str, source: Path, target: Path) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    done = subprocess.run([python, "-c", PROLOGUE + program + EPILOGUE, source, target], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 1e6


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6


def measure(root: Path, gigabytes: float, choices: list[str], llm_compressor: str | None) -> None:
    source, target = root / "source", root / "target"
    write_checkpoint(source, gigabytes)
    contenders = {"rewrite unquantized": (sys.executable, REWRITE)}
    contenders |= {choice: (sys.executable, QUANTIZE.format(*choice.split(":"))) for choice in choices}
    if llm_compressor:
        contenders["llm-compressor nvfp4"] = llm_compressor, LLM_COMPRESSOR
    rows: list[list[object]] = [["", "seconds", "x rewrite", "peak MB", "written MB", "load's peak / written"]]
    baseline = None
    for name, (python, program) in contenders.items():
        seconds, peak = run(python, program, source, target)
        baseline = baseline or seconds
        loading = run(python, LOAD, target, root / "none")[1] / megabytes(target) if name in choices else ""
        rows.append([name, seconds, seconds / baseline, peak, megabytes(target), loading])
        shutil.rmtree(target)
    print_table(f"{megabytes(source) / 1e3:.1f} GB of bfloat16, {torch.get_num_threads()} threads", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1])
    parser.add_argument(
        "--recipes", nargs="+", default=["nvfp4:search", "nvfp4:rtn", "mxfp4:rtn"], metavar="FORMAT:METHOD"
    )
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="an interpreter that has llmcompressor")
    parser.add_argument("--folder", help="where to put the files (default: the temporary folder)")
    options = parser.parse_args()
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            measure(Path(root), gigabytes, options.recipes, options.llm_compressor)


if __name__ == "__main__":
    main()
