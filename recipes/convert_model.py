"""Converts a language model, mixture of experts or not, and compares its predictions before and after.

python recipes/convert_model.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxtensor as mx

TEXT = "The sky looks blue because air scatters short wavelengths of sunlight more than long ones."


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    before = model(ids).logits.argmax(-1)

    report = mx.convert(model, options.format)
    print(report)

    weight = model.get_parameter(next(iter(report.converted)))
    print(weight, mx.explain(torch.ones(1, weight.shape[weight.axis], dtype=weight.dtype), weight), sep="\n")
    agreeing = (model(ids).logits.argmax(-1) == before).sum()
    print(f"{agreeing} of {ids.numel()} next-token predictions are unchanged")


if __name__ == "__main__":
    main()
