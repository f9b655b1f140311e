"""A transformers mixture of experts in training: what one block saves for backward, and a whole step's time on the CPU.

python -m benchmarks.training_model
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeDecoderLayer

import mxtensor as mx
from benchmarks.timing import print_table, side_by_side, timer
from mxtensor.training import Recipe

QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
SMALL = {
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "vocab_size": 256,
}
BATCH = (8, 128)


def block_bytes(recipe: Recipe | None, tokens: int = 4096) -> int:
    """What the graph of one bfloat16 block keeps alive, apart from its parameters. No value is computed."""
    config = Qwen3MoeConfig(**QWEN3_30B_A3B, attn_implementation="sdpa", experts_implementation="grouped_mm")
    storages = set()
    with FakeTensorMode():
        block = Qwen3MoeDecoderLayer(config, 0)
        for module in block.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(parameter.bfloat16()))
        if recipe is not None:
            mx.training.convert(block, recipe)
        x = torch.empty(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        rotations = tuple(x.new_empty(1, tokens, config.head_dim) for _ in range(2))
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: storages.add(saved.untyped_storage()), id):
            block(x, position_embeddings=rotations)
    return sum(each.nbytes() for each in storages - {parameter.untyped_storage() for parameter in block.parameters()})


def print_saved_bytes(tokens: int) -> None:
    recipes = [Recipe(name, recast_weights=recast) for name in ("mxfp8", "nvfp4") for recast in (True, False)]
    sizes = {str(recipe or "bfloat16"): block_bytes(recipe, tokens) for recipe in (None, *recipes)}
    rows: list[list[object]] = [[name, size / 1e6, size / sizes["bfloat16"]] for name, size in sizes.items()]
    print_table(f"Saved by one block of Qwen3-30B-A3B, {tokens} tokens", [["recipe", "MB", "of bfloat16"], *rows])


def stepper(model: nn.Module, recipe: Recipe | None, microbatches: int) -> Callable[[], None]:
    """Forward and backward over one batch, and AdamW."""
    model = copy.deepcopy(model)
    if recipe is not None:
        mx.training.convert(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batch = torch.randint(SMALL["vocab_size"], BATCH, generator=torch.Generator().manual_seed(0))

    def step() -> None:
        for tokens in batch.chunk(microbatches):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def print_times(microbatches: int, rounds: int) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SMALL))
    recipes = [None, Recipe(), Recipe(recast_weights=True), Recipe(cache_weights=True), Recipe("nvfp4")]
    timers = {str(recipe or "float32"): timer(stepper(model, recipe, microbatches)) for recipe in recipes}
    times = side_by_side(timers, rounds)
    rows: list[list[object]] = [[name, time, time / times["float32"]] for name, time in times.items()]
    title = f"A step on {BATCH[0] * BATCH[1]} tokens in {microbatches} microbatches, {torch.get_num_threads()} threads"
    print_table(title, [["recipe", "ms", "of float32"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes-only", action="store_true", help="time nothing")
    parser.add_argument("--tokens", type=int, default=4096, help="in the block whose bytes are counted")
    parser.add_argument("--microbatches", type=int, default=1, help="that a timed step's batch is cut into")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print_saved_bytes(options.tokens)
    if not options.bytes_only:
        print_times(options.microbatches, options.rounds)


if __name__ == "__main__":
    main()
