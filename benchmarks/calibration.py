"""Peak memory of calibrating a checkpoint from disk, at several depths of one synthetic model. Linux only.

    python -m benchmarks.calibration [--layers 4 40] [--format nvfp4] [--method gptq]

The model is a Qwen3 mixture of many narrow experts, which makes a block heavy and yet quick to solve. Each run is a
process of its own.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.checkpoint import megabytes, run
from benchmarks.timing import print_table

HIDDEN = 256
WIDE = 224
EXPERTS = 60
VOCABULARY = 1024
CONFIG = {
    "model_type": "qwen3_moe",
    "dtype": "float32",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
EXPERT = {"gate_proj": (WIDE, HIDDEN), "up_proj": (WIDE, HIDDEN), "down_proj": (HIDDEN, WIDE)}
MATRICES = {
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"},
    "mlp.gate": (EXPERTS, HIDDEN),
    **{f"mlp.experts.{expert}.{name}": shape for expert in range(EXPERTS) for name, shape in EXPERT.items()},
}
NORMS = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN, "self_attn.q_norm": 64, "self_attn.k_norm": 64}
CALIBRATE = """
import json, torch, transformers, mxtensor.integrations.transformers
transformers.Qwen3MoeForCausalLM
imported = resident("VmRSS")
batches = torch.randint({vocabulary}, (2, 1, 512), generator=torch.Generator().manual_seed(0))
options = dict(activations={format!r}, method={method!r}, calibration=list(batches))
notes = mxtensor.quantize_checkpoint(source, target, {format!r}, dry_run=True, **options).notes[:1]
notes += mxtensor.quantize_checkpoint(source, target, {format!r}, **options).notes
(target / "facts").write_text(json.dumps({{"imported": imported, "notes": notes}}))
"""


def write_checkpoint(folder: Path, layers: int) -> float:
    """A shard for each block, all of the same random values. Returns a block's megabytes."""
    torch.manual_seed(0)
    # Small beside the embedding, so that tokens stay apart at any depth, and reach every expert.
    block = {name: 0.005 * torch.randn(shape) for name, shape in MATRICES.items()}
    block |= {name: torch.ones(size) for name, size in NORMS.items()}
    shards = [{f"model.layers.{i}.{name}.weight": tensor for name, tensor in block.items()} for i in range(layers)]
    shards.append(
        {"model.embed_tokens.weight": torch.randn(VOCABULARY, HIDDEN), "model.norm.weight": torch.ones(HIDDEN)}
    )
    folder.mkdir()
    shard_of = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"model-{number}.safetensors", {"format": "pt"})
        shard_of |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return sum(tensor.nbytes for tensor in block.values()) / 1e6


def measure(root: Path, layers: int, program: str) -> dict[str, float]:
    source = root / "source"
    block = write_checkpoint(source, layers)
    seconds, peak = run(sys.executable, program, source, root / "target")
    facts = json.loads((root / "target" / "facts").read_text())
    print(f"{layers} layers:", *facts["notes"], sep="\n  ")
    return {
        "layers": layers,
        "block MB": block,
        "source MB": megabytes(source),
        "seconds": seconds,
        "imports MB": facts["imported"] / 1e6,
        "peak MB": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--format", default="nvfp4", help="of weights and activations")
    parser.add_argument("--method", default="gptq")
    parser.add_argument("--folder", help="where to put the files (default: the temporary folder)")
    options = parser.parse_args()
    program = CALIBRATE.format(vocabulary=VOCABULARY, format=options.format, method=options.method)
    results = []
    for layers in options.layers:
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            results.append(measure(Path(root), layers, program))
    rows = [[*result.values(), result["peak MB"] / results[0]["peak MB"]] for result in results]
    print_table(f"{options.format}, {options.method}", [[*results[0], "peak / first"], *rows])


if __name__ == "__main__":
    main()
