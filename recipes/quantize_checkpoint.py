"""Quantizes a checkpoint from files to files, loads the result still packed, and continues a prompt with it.

python recipes/quantize_checkpoint.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
"""

import argparse

from transformers import AutoTokenizer

import mxtensor as mx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a model's folder or Hub id")
    parser.add_argument("target", help="a new or empty folder")
    parser.add_argument("--format", default="nvfp4")
    options = parser.parse_args()

    report = mx.quantize_checkpoint(options.source, options.target, options.format, progress=True)
    print(report)
    worst = max(report.converted, key=lambda name: report.converted[name].error or 0)
    print(f"the largest error is in {worst}")

    model, tokenizer = mx.load(options.target), AutoTokenizer.from_pretrained(options.target)
    prompt = tokenizer("The capital of France is", return_tensors="pt", return_token_type_ids=False)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))


if __name__ == "__main__":
    main()
