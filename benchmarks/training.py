"""One forward and backward pass through a layer of experts on the CPU: its time, and what it saves.

python -m benchmarks.training
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import mxtensor as mx
from benchmarks.timing import print_table, side_by_side, timer

TOKENS, EXPERTS, INPUTS, OUTPUTS = 2048, 8, 512, 1024
Product = Callable[..., Tensor]


def operands(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, weights as transformers holds them, and the offsets of a random routing."""
    torch.manual_seed(0)
    x, weights = torch.randn(TOKENS, INPUTS, dtype=dtype), torch.randn(EXPERTS, OUTPUTS, INPUTS, dtype=dtype)
    offs = torch.randint(EXPERTS, (TOKENS,)).bincount(minlength=EXPERTS).cumsum(0, dtype=torch.int32)
    return x.requires_grad_(), weights.requires_grad_(), offs


def contenders() -> dict[str, Product]:
    recipes = {
        "mxfp8": "mxfp8",
        "mxfp8, recast_weights": mx.training.Recipe(recast_weights=True),
        "nvfp4": "nvfp4",
    }
    quantized = {name: partial(mx.training.grouped_mm, recipe=recipe) for name, recipe in recipes.items()}
    return {"F.grouped_mm": F.grouped_mm, **quantized}


def print_times() -> None:
    x, weights, offs = operands(torch.float32)
    grad = torch.randn(TOKENS, OUTPUTS)

    def step(product: Product) -> object:
        return torch.autograd.grad(product(x, weights.transpose(1, 2), offs=offs), (x, weights), grad)

    times = side_by_side({name: timer(partial(step, product)) for name, product in contenders().items()}, rounds=15)
    rows: list[list[object]] = [[name, time, time / times["F.grouped_mm"]] for name, time in times.items()]
    print_table(f"float32, {torch.get_num_threads()} threads", [["product", "ms", "ratio"], *rows])


def saved_bytes(product: Product, x: Tensor, weights: Tensor, offs: Tensor) -> int:
    """What the graph keeps alive, apart from the parameter itself."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        out = product(x, weights.transpose(1, 2), offs=offs)
    del out
    storages.pop(weights.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def print_saved_bytes() -> None:
    x, weights, offs = operands(torch.bfloat16)
    rows: list[list[object]] = [["product", "activations", "of bfloat16", "weight copy", "of bfloat16"]]
    for name, product in contenders().items():
        # Activations are saved for the weight's gradient, and weights for that of the activations.
        total, activations = (saved_bytes(product, tokens, weights, offs) for tokens in (x, x.detach()))
        rows.append(
            [name, activations, activations / x.nbytes, total - activations, (total - activations) / weights.nbytes]
        )
    print_table("Bytes saved for backward", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes-only", action="store_true", help="time nothing")
    options = parser.parse_args()
    print(f"{TOKENS} tokens, {EXPERTS} experts of {INPUTS}x{OUTPUTS}")
    print_saved_bytes()
    if not options.bytes_only:
        print_times()


if __name__ == "__main__":
    main()
