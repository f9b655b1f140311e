"""Distils a language model into its quantized copy, on a UTF-8 text file, and writes the packed checkpoint.

python recipes/distill.py book.txt --out runs/distilled

The copy learns to predict as the original does, so the text needs no labels and teaches it nothing new. Only the
quantized weights change. OUT opens with mxtensor.load, and is served like any other export.
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import mxtensor as mx

CALIBRATION_WINDOWS = 32


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", type=mx.Format.named, default="nvfp4")
    parser.add_argument("--activations", type=mx.Format.named, help="quantize each layer's input too")
    parser.add_argument("--held-out", type=Path, help="the text to measure on; by default the end of the other")
    parser.add_argument("--held-out-windows", type=positive, default=8)
    parser.add_argument("--steps", type=positive, default=32)
    parser.add_argument("--batch-size", type=positive, default=1)
    parser.add_argument("--length", type=positive, default=512, help="tokens in each window")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="as a share of each weight's RMS")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser, parser.parse_args()


def read_windows(path: Path, tokenizer: PreTrainedTokenizerBase, length: int) -> Tensor:
    ids = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids, dtype=torch.long)
    return ids[: len(ids) // length * length].view(-1, length)


def split_text(options: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> tuple[Tensor, Tensor]:
    """Shuffled windows to train on, and others to measure on."""
    windows = read_windows(options.text, tokenizer, options.length)
    if options.held_out is None:
        count = max(min(options.held_out_windows, len(windows) // 4), 1)
        windows, held_out = windows[:-count], windows[-count:]
    else:
        held_out = read_windows(options.held_out, tokenizer, options.length)[: options.held_out_windows]
    return windows[torch.randperm(len(windows))].to(options.device), held_out.to(options.device)


def divergence(student: PreTrainedModel, teacher: PreTrainedModel, ids: Tensor) -> Tensor:
    """The mean KL divergence of the student's predictions from the teacher's."""
    with torch.no_grad():
        wanted = teacher(ids, use_cache=False).logits.softmax(-1).flatten(0, 1)
    predicted = student(ids, use_cache=False).logits.log_softmax(-1).flatten(0, 1)
    return F.kl_div(predicted, wanted, reduction="batchmean")


@torch.no_grad()
def measure(student: PreTrainedModel, teacher: PreTrainedModel, windows: Tensor) -> float:
    return float(torch.stack([divergence(student, teacher, window[None]) for window in windows]).mean())


def quantized_copy(teacher: PreTrainedModel, windows: Tensor, options: argparse.Namespace) -> PreTrainedModel:
    student = copy.deepcopy(teacher)
    needs_input_scales = options.activations is not None and options.activations.has_outer_scale
    batches = list(windows[:CALIBRATION_WINDOWS, None]) if needs_input_scales else None
    method = options.format.default_method
    print(mx.convert(student, options.format, options.activations, method=method, calibration=batches).summary())
    return student


def distill(student: PreTrainedModel, teacher: PreTrainedModel, windows: Tensor, options: argparse.Namespace) -> None:
    mx.training.convert(student, mx.training.Recipe(quantization_aware=True))
    # The original values round to the same codes, and those that lie near a boundary can cross it at little cost.
    student.load_state_dict(teacher.state_dict())
    weights = [weight for weight in student.parameters() if weight.requires_grad]
    rates = [options.learning_rate * float(weight.detach().square().mean().sqrt()) for weight in weights]
    groups = [{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates, strict=True)]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / options.steps)
    order = torch.arange(options.steps * options.batch_size).view(options.steps, -1) % len(windows)
    for step, chosen in enumerate(order, 1):
        loss = divergence(student, teacher, windows[chosen])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step}: KL divergence {loss.item():.4f}", flush=True)
    mx.training.pack(student)


def main() -> None:
    parser, options = parse_options()
    if options.out.exists() and (not options.out.is_dir() or any(options.out.iterdir())):
        parser.error(f"{options.out} is in use; choose a new or empty folder")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    try:
        windows, held_out = split_text(options, tokenizer)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the text as UTF-8: {error}")
    if not len(windows) or not len(held_out):
        parser.error("there is too little text for a window to train on and one to measure on; lower --length")

    teacher = AutoModelForCausalLM.from_pretrained(options.model)
    stored = {name: weight.dtype for name, weight in teacher.named_parameters()}
    # Small steps are lost on narrower weights.
    teacher.to(options.device, torch.float32).requires_grad_(False)
    student = quantized_copy(teacher, windows, options)
    before = measure(student, teacher, held_out)
    distill(student, teacher, windows, options)
    print(f"held-out KL divergence: {before:.4f} before, {measure(student, teacher, held_out):.4f} after")
    for name, weight in student.named_parameters():
        weight.data = weight.data.to(stored[name])  # The dense ones did not train, and a packed one's dtype is a label.
    mx.save(student, options.out)
    tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
