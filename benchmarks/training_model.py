"""A transformers mixture of experts in training: what one block saves for backward, a whole step's time on the CPU,
and the loss that it reaches.

    python -m benchmarks.training_model
    python -m benchmarks.training_model --learn train.txt validation.txt --widths 128
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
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
SMALL = {"num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2, "vocab_size": 256, "head_dim": 64}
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


def small_model(width: int, recipe: Recipe | None, seed: int = 0, **options: str) -> nn.Module:
    torch.manual_seed(seed)
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    config = Qwen3MoeConfig(hidden_size=width, moe_intermediate_size=width, **heads, **SMALL)
    model = AutoModelForCausalLM.from_config(config, **options)
    if recipe is not None:
        mx.training.convert(model, recipe, strict=True)
    return model


def stepper(model: nn.Module, microbatches: int) -> Callable[[], None]:
    """Forward and backward over one batch, and AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batch = torch.randint(SMALL["vocab_size"], BATCH, generator=torch.Generator().manual_seed(0))

    def step() -> None:
        for tokens in batch.chunk(microbatches):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def print_times(width: int, microbatches: int, rounds: int) -> None:
    """float32 runs with each of transformers' implementations of experts that suits it, and the faster counts."""
    plain = {f"float32, {way}": small_model(width, None, experts_implementation=way) for way in ("grouped_mm", "eager")}
    recipes = [Recipe(), Recipe(recast_weights=True), Recipe("nvfp4")]
    recipes += [Recipe(cache_weights=True)] if microbatches > 1 else []
    models = plain | {str(recipe): small_model(width, recipe) for recipe in recipes}
    times = side_by_side({name: timer(stepper(model, microbatches)) for name, model in models.items()}, rounds)
    best = min(times[name] for name in plain)
    rows: list[list[object]] = [[name, time, time / best] for name, time in times.items()]
    title = f"A step at width {width}, in {microbatches} microbatches, on {torch.get_num_threads()} threads"
    print_table(title, [["recipe", "ms", "of float32"], *rows])


def final_loss(model: nn.Module, text: Tensor, validation: Tensor, steps: int) -> float:
    """Every run meets the same batches."""
    generator = torch.Generator().manual_seed(0)

    def loss_on(source: Tensor) -> Tensor:
        starts = torch.randint(len(source) - BATCH[1], (BATCH[0], 1), generator=generator)
        tokens = source[starts + torch.arange(BATCH[1])].long()
        return model(tokens, labels=tokens, use_cache=False).loss

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        loss_on(text).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return statistics.mean(float(loss_on(validation)) for _ in range(max(steps // 10, 1)))


def print_losses(width: int, files: list[Path], steps: int, seeds: int) -> None:
    text, validation = (torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) for file in files)
    rows: list[list[object]] = [["seed", "float32", "mxfp8", "above float32"]]
    for seed in range(seeds):
        plain, ours = (final_loss(small_model(width, each, seed), text, validation, steps) for each in (None, Recipe()))
        rows.append([seed, f"{plain:.4f}", f"{ours:.4f}", f"{ours / plain - 1:+.2%}"])
    print_table(f"Validation loss at width {width}, after {steps} steps", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bytes-only", action="store_true", help="time nothing")
    parser.add_argument("--tokens", type=int, default=4096, help="in the block whose bytes are counted")
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 256, 512], help="multiples of 128")
    parser.add_argument("--microbatches", type=int, default=1, help="that a timed step's batch is cut into")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--learn", type=Path, nargs=2, metavar="FILE", help="compare losses instead")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.learn is None:
        print_saved_bytes(options.tokens)
    for width in () if options.bytes_only else options.widths:
        if options.learn is None:
            print_times(width, options.microbatches, options.rounds)
        else:
            print_losses(width, options.learn, options.steps, options.seeds)


if __name__ == "__main__":
    main()
