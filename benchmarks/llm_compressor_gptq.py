"""llm-compressor's GPTQ, for `benchmarks.accuracy`. Its pins conflict with ours, so it runs in another environment.

OTHER_VENV/bin/python benchmarks/llm_compressor_gptq.py MODEL BATCHES.pt FOLDER FORMAT [OBSERVER]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

# Its automatic choice is one matrix at a time on a CPU, which only makes experts slower.
MATRICES_AT_ONCE = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("batches", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("format", choices=("nvfp4", "mxfp4"))
    parser.add_argument("observer", nargs="?")
    options = parser.parse_args()

    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    batches = torch.load(options.batches, weights_only=True)
    scheme = preset_name_to_scheme(f"{options.format.upper()}A16", ["Linear"])
    if options.observer:
        scheme.weights.observer = options.observer
    recipe = GPTQModifier(
        config_groups={"weights": scheme}, ignore=["lm_head", "re:.*router.*"], batched_quantization=MATRICES_AT_ONCE
    )
    samples = [{"input_ids": batch, "attention_mask": torch.ones_like(batch)} for batch in batches]
    oneshot(
        model,
        tokenizer=AutoTokenizer.from_pretrained(options.model),
        recipe=recipe,
        dataset=DataLoader(samples, batch_size=None),
    )
    with torch.no_grad():
        loss = model(input_ids=batches[0], labels=batches[0]).loss
    model.save_pretrained(options.folder, save_compressed=True)
    (options.folder / "loss.txt").write_text(str(loss.item()))


if __name__ == "__main__":
    main()
