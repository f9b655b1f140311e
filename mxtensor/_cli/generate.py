"""Convert a language model, or load a packed one, and stream its answer to a prompt."""

import argparse
import time
from collections import Counter
from itertools import pairwise
from typing import Any

import torch

import mxtensor
from mxtensor._checkpoint.entries import Form
from mxtensor._cli.options import add_shared, choose_device, format_argument, load_language_model, positive_integer
from mxtensor._extras import require
from mxtensor._quantization.report import format_bytes, model_bytes
from mxtensor._tensor import BlockScaledTensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model's folder, or its id on the Hugging Face Hub")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--format", type=format_argument, help="the weights' format (default: nvfp4, or as packed)")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=128, metavar="N")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample at this temperature (default: greedy)")
    parser.add_argument("--compile", action="store_true", help="decode in compiled steps, kept for later runs")
    add_shared(parser, "--activations", "--head", "--seed", "--dtype", "--device")


def run(options: argparse.Namespace) -> None:
    if not options.prompt.strip():
        raise ValueError("the prompt is empty; pass some text with --prompt")
    if not options.temperature >= 0:
        raise ValueError("--temperature must be 0, for greedy decoding, or more")
    device = choose_device(options.device)
    model, tokenizer = load_language_model(options.model, options.dtype)
    inputs = _encode(tokenizer, options.prompt).to(device)
    room = _room_to_answer(model, inputs["input_ids"].shape[1], options.max_new_tokens)
    summary = _pack(model, options)
    model.to(device)
    if options.compile:
        mxtensor.compile(model)

    streamer = _timed_streamer(tokenizer)
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    torch.manual_seed(options.seed)
    with torch.inference_mode():
        model.generate(**inputs, **sampling, max_new_tokens=room, pad_token_id=padding, streamer=streamer)
    print(f"\n{summary}\n{_describe_kernels(model)}\n{_describe_speed(streamer.times)}")


def _pack(model: torch.nn.Module, options: argparse.Namespace) -> str:
    """Converts a dense model; a packed one runs as its checkpoint says. Returns a line about its weights."""
    packed = [weight for weight in model.parameters() if isinstance(weight, BlockScaledTensor)]
    if not packed:
        return mxtensor.convert(model, options.format or "nvfp4", options.activations, head=options.head).summary()
    recipes = " and ".join(dict.fromkeys(Form.of(weight).recipe for weight in packed))
    for asked, field in ((options.format, "format"), (options.activations, "activations")):
        if asked is not None and any(getattr(weight, field) != asked for weight in packed):
            raise ValueError(
                f"{options.model} is already packed as {recipes}; leave out --{field}, "
                "or make another checkpoint with mxtensor quantize"
            )
    if options.head is not None:
        mxtensor.convert(model, {}, head=options.head)
    return f"{len(packed)} weights loaded as {recipes}: {format_bytes(model_bytes(model))}"


def _encode(tokenizer: Any, prompt: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def _room_to_answer(model: Any, prompt_tokens: int, wanted: int) -> int:
    if prompt_tokens == 0:
        raise ValueError("the tokenizer gave no tokens for the prompt; check that the model has its tokenizer files")
    context = getattr(model.config, "max_position_embeddings", None) or prompt_tokens + wanted
    if prompt_tokens >= context:
        raise ValueError(f"the prompt has {prompt_tokens} tokens, and the model reads at most {context}; shorten it")
    return min(wanted, context - prompt_tokens)


def _timed_streamer(tokenizer: Any) -> Any:
    class TimedStreamer(require("transformers", "transformers").TextStreamer):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.times: list[float] = []  # When the prompt arrived, and then each token.

        def put(self, value: torch.Tensor) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

    return TimedStreamer()


def _describe_kernels(model: torch.nn.Module) -> str:
    kernels = Counter(
        mxtensor.explain(
            torch.empty(1, weight.shape[weight.axis], dtype=weight.dtype, device=weight.device), weight
        ).kernel
        for weight in model.parameters()
        if isinstance(weight, BlockScaledTensor)
    )
    return "kernels: " + (", ".join(f"{count} on {kernel}" for kernel, count in kernels.items()) or "none")


def _describe_speed(times: list[float]) -> str:
    tokens, first = len(times) - 1, times[1] - times[0]
    steps = [later - earlier for earlier, later in pairwise(times)]
    steady = steps[2:] or steps[-1:]  # The first step reads the prompt, and the second may compile.
    return f"{tokens} tokens at {len(steady) / sum(steady):.1f} tokens/s, the first after {first:.2f} s"
