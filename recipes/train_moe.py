"""Trains a small byte-level mixture-of-experts language model on a text file.

    python recipes/train_moe.py book.txt --recipe mxfp8 --out runs/book
    torchrun --nproc-per-node 2 recipes/train_moe.py book.txt --out runs/book-parallel

Run the same command again to resume. Under torchrun the ranks share out each batch and the experts.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import time
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import mxtensor as mx

CHECKPOINT_VERSION = 1
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
HEAD_WIDTH, TOP_K = 32, 2


class Experts(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        mine = mx.training.local_experts(count)  # Every rank draws them all, so the model does not depend on RANKS.
        self.gate_up = nn.Parameter(torch.randn(count, 2 * width, width)[mine.start : mine.stop] / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, width)[mine.start : mine.stop] / width**0.5 / 4)

    def forward(self, x: Tensor, offs: Tensor) -> Tensor:
        gate, up = F.grouped_mm(x, self.gate_up.to(x.dtype).transpose(1, 2), offs=offs).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, self.down.to(x.dtype).transpose(1, 2), offs=offs)


class Block(nn.Module):
    def __init__(self, width: int, experts: int, recipe: str | None) -> None:
        super().__init__()
        self.recipe = recipe
        self.attention_norm, self.experts_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.router, self.experts = nn.Linear(width, experts, bias=False), Experts(experts, width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new residual stream, and a loss that keeps the experts' loads even."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=distance_penalty(q))
        x = x + self.out(attended.transpose(1, 2).flatten(2))

        tokens, count = self.experts_norm(x).flatten(0, 1), self.router.out_features
        scores = self.router(tokens).float().softmax(-1)
        weights, choices = scores.topk(TOP_K)
        sent = mx.training.dispatch(tokens.to(q.dtype), choices, count, recipe=self.recipe)
        results = mx.training.combine(self.experts(sent.tokens, sent.offs), sent)
        load = mean_over_ranks(F.one_hot(choices, count).float().mean((0, 1)))
        return x + (results * weights[..., None]).sum(1).view_as(x), count * load @ scores.mean(0)


def distance_penalty(q: Tensor) -> Tensor:
    """A causal mask with ALiBi's linear biases, which give each head its own reach."""
    heads, positions = torch.arange(q.shape[1], device=q.device), torch.arange(q.shape[2], device=q.device)
    distances = positions[:, None] - positions
    penalty = -distances * 2.0 ** (-4 * heads / len(heads))[:, None, None]
    return penalty.masked_fill(distances < 0, -math.inf).to(q.dtype)[None]


class Model(nn.Module):
    def __init__(self, width: int, layers: int, experts: int, recipe: str | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width, experts, recipe) for _ in range(layers))
        self.norm, self.lm_head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each byte from those before it, and the balancing loss."""
        x, imbalances = self.embedding(windows[:, :-1]), []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        logits = self.lm_head(self.norm(x)).flatten(0, 1).float()
        return F.cross_entropy(logits, windows[:, 1:].flatten()), torch.stack(imbalances).mean()


def mean_over_ranks(value: Tensor) -> Tensor:
    if RANKS > 1:
        dist.all_reduce(value)
    return value / RANKS


class Trainer:
    def __init__(self, options: argparse.Namespace, text: Tensor, held_out: Tensor) -> None:
        self.options, self.text, self.held_out = options, text, held_out
        self.device = torch.device(options.device)
        recipe = None if options.recipe == "none" else options.recipe
        torch.manual_seed(options.seed)
        self.model = Model(options.width, options.layers, options.experts, recipe).to(self.device)
        if recipe is not None:
            say(mx.training.convert(self.model, recipe, exclude=options.exclude))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        self.history: list[dict[str, float]] = []
        free = ("text", "validation", "out", "device", "every")
        self.settings = {name: value for name, value in vars(options).items() if name not in free}
        self.settings |= {"version": CHECKPOINT_VERSION, "ranks": RANKS}
        self.settings["text"] = [
            zlib.crc32(bytes(part[:: 1 + len(part) // 2**20].tolist())) for part in (text, held_out)
        ]

    def losses(self, text: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        windows = text[starts[RANK::RANKS, None] + torch.arange(self.options.context + 1)]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            return self.model(windows.to(self.device).long())

    def step(self, step: int) -> float:
        options = self.options
        # Batches and stochastic rounding follow from the step's number, so resuming needs no random state.
        torch.manual_seed(options.seed * 1_000_003 + step)
        starts = torch.randint(len(self.text) - options.context, (options.batch,))
        loss, imbalance = self.losses(self.text, starts)
        (loss + 0.01 * imbalance).backward()
        if RANKS > 1:
            for name, parameter in self.model.named_parameters():
                assert parameter.grad is not None
                # An expert's gradient holds every rank's tokens already.
                parameter.grad = parameter.grad / RANKS if ".experts." in name else mean_over_ranks(parameter.grad)
        warm_up, decay = min(20 * step / options.steps, 1), (1 + math.cos(math.pi * step / options.steps)) / 2
        self.optimizer.param_groups[0]["lr"] = options.learning_rate * warm_up * decay
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(mean_over_ranks(loss.detach()))

    @torch.no_grad()
    def validate(self, batches: int) -> float:
        """The loss in nats a byte, over evenly spaced windows, with the recipe's own forward pass."""
        last = len(self.held_out) - self.options.context - 1
        starts = torch.linspace(0, last, batches * self.options.batch, dtype=torch.float64).long().view(batches, -1)
        return float(mean_over_ranks(torch.stack([self.losses(self.held_out, each)[0] for each in starts]).mean()))

    def save(self, step: int) -> None:
        """The log names the checkpoint, and is replaced only once every rank's file is whole."""
        out = self.options.out
        folder = out / f"step-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / f"rank-{RANK}.pt")
        if RANKS > 1:
            dist.barrier()
        if RANK == 0:
            (out / "log.partial").write_text(json.dumps({"settings": self.settings, "history": self.history}, indent=1))
            (out / "log.partial").replace(out / "log.json")
            for record in self.history[:-1]:
                shutil.rmtree(out / f"step-{record['step']}", ignore_errors=True)

    def resume(self) -> int:
        path = self.options.out / "log.json"
        if not path.exists():
            return 0
        log = json.loads(path.read_text())
        if changed := [name for name, value in self.settings.items() if log["settings"].get(name) != value]:
            raise SystemExit(f"{path} is from a run with another {', '.join(changed)}; restore that, or change --out")
        self.history = log["history"]
        step = int(self.history[-1]["step"])
        model, optimizer = torch.load(self.options.out / f"step-{step}" / f"rank-{RANK}.pt", map_location=self.device)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        say(f"resuming after step {step}")
        return step

    def run(self) -> None:
        options, losses, started = self.options, [], time.monotonic()
        for step in range(self.resume() + 1, options.steps + 1):
            losses.append(self.step(step))
            if step % options.every and step < options.steps:
                continue
            speed = len(losses) * options.batch * options.context / (time.monotonic() - started)
            train, validation = sum(losses) / len(losses), self.validate(options.validation_batches)
            self.history.append({"step": step, "train": train, "validation": validation})
            self.save(step)
            say(f"step {step}/{options.steps}  train {train:.4f}  validation {validation:.4f}  {speed:,.0f} bytes/s")
            losses, started = [], time.monotonic()


def say(message: Any) -> None:
    if RANK == 0:
        print(message, flush=True)


def plot(history: list[dict[str, float]], title: str, path: Path) -> None:
    if find_spec("matplotlib") is None:
        return say("install matplotlib and run this again for a loss plot")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="step", ylabel="loss (nats a byte)")
    for name in ("train", "validation"):
        axes.plot([record["step"] for record in history], [record[name] for record in history], ".-", label=name)
    axes.legend()
    figure.savefig(path)
    say(f"wrote {path}")


def parse_options() -> tuple[argparse.Namespace, Tensor, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="any file; its bytes are the tokens")
    parser.add_argument("--validation", type=Path, help="held-out text (default: the last twentieth of the text)")
    parser.add_argument("--out", type=Path, default=Path("runs/moe"), help="folder for checkpoints, log and plot")
    parser.add_argument("--recipe", default="mxfp8", choices=["none", "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
    parser.add_argument("--exclude", nargs="+", metavar="PATTERN", help="layers to leave unquantized")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=6e-3)
    sizes = {"steps": 2000, "batch": 16, "context": 64, "width": 96, "layers": 2, "experts": 4}
    for name, default in {**sizes, "validation-batches": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--every", type=int, default=100, help="steps between validations and checkpoints")
    options = parser.parse_args()
    if min(*(getattr(options, name) for name in sizes), options.every, options.validation_batches) < 1:
        parser.error("sizes and counts must be at least 1")
    if options.width % HEAD_WIDTH or options.batch % RANKS or options.experts < TOP_K:
        parser.error(
            f"--width must divide by {HEAD_WIDTH}, --batch by the {RANKS} ranks, and --experts be {TOP_K} or more"
        )
    try:
        text = options.text.read_bytes()
        cut = len(text) if options.validation else len(text) * 19 // 20
        parts = text[:cut], options.validation.read_bytes() if options.validation else text[cut:]
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if min(map(len, parts)) <= options.context:
        parser.error(f"training and validation each need over {options.context} bytes; lower --context or add text")
    training, held_out = (torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in parts)
    return options, training, held_out


def main() -> None:
    options, text, held_out = parse_options()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if RANKS > 1:
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    trainer = Trainer(options, text, held_out)
    trainer.run()
    if RANK == 0:
        plot(trainer.history, f"{options.text.name}, recipe {options.recipe}", options.out / "loss.png")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
