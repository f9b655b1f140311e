"""One rank's part of the run."""

import argparse
import json
import os
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from benchmarks.torchtitan_moe import on_cpu

# isort: split
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.linear import Linear
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

import mxtensor as mx
from mxtensor.integrations.torchtitan import MXTensorConverter

PLAIN_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_grouped_mm")


def trainer_config(options: argparse.Namespace, folder: Path) -> Trainer.Config:
    parallelism = ParallelismConfig(expert_parallel_degree=2, tensor_parallel_degree=options.tensor_parallel)
    config = deepseek_v3_debugmodel(options.tokens, parallelism=parallelism)
    config.model.layers = config.model.layers[: options.layers]
    for _, kernel, parent, field in list(config.model.traverse(VarlenInnerAttention.Config)):
        setattr(parent, field, on_cpu.CausalAttention.Config(sharding_config=kernel.sharding_config))
    for _, layer, _, _ in config.model.traverse(Linear.Config):
        layer.inplace_wgrad_accum = False  # The CPU has no kernel for it.
    config.model.local_compile_regions = []
    config.tokenizer = on_cpu.NoTokenizer.Config()
    config.dataloader = on_cpu.Bytes.Config(path=options.text)
    config.dump_folder = str(folder)
    config.training.steps = options.steps
    config.training.num_tokens_per_microbatch_per_dp_rank = options.tokens
    config.debug.seed = 0
    config.debug.spmd_typechecking = options.typecheck
    if options.compile:
        config.activation_remat = None  # A graph break inside its checkpoint would leave the whole block uncompiled.
    if options.recipe == "none":
        config.training.mixed_precision_param = "float32"  # Most processors only emulate products in bfloat16.
    else:
        config.model = MXTensorConverter.Config(recipe=options.recipe, strict=True).build().convert(config.model)
    return config


def counted_step(trainer: Trainer, batches: Any) -> dict[str, int]:
    """How many of our operators and of torch's products one step runs."""
    with torch.autograd.profiler.profile() as profile:
        trainer.train_step(batches)
    names = Counter(event.name for event in profile.function_events)
    return {name: count for name, count in names.items() if name.startswith("mxtensor::") or name in PLAIN_PRODUCTS}


def main(rank: int, options: argparse.Namespace, folder: Path) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    trainer = trainer_config(options, folder).build()
    (model,) = trainer.engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum.
    losses: list[float] = []
    trainer.metrics_processor.log = lambda step, loss, *others, **extras: losses.append(float(loss))
    batches = trainer.microbatch_generator(trainer.dataloader)
    with nullcontext() if options.recipe == "none" else mx.training.monitor(model) as readings:
        trainer.train_step(batches)
    if options.compile:
        for block in model.layers.values():
            block.compile(backend=options.compile)
    for _ in range(options.steps - 2):
        trainer.train_step(batches)
    operators = counted_step(trainer, batches)
    layers = {} if readings is None else readings.layers
    rounded = [name for name, layer in layers.items() if layer.keys() == {"input", "weight", "gradient"}]
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.dim() > 1}
    result = {"losses": losses, "operators": operators, "rounded": rounded, "sizes": sizes}
    (folder / f"{rank}.json").write_text(json.dumps(result))
    trainer.close()
    dist.destroy_process_group()
