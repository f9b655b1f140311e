"""Decoding speed in one transformers loop, packed against bf16 and float32, and conversion's peak memory."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import mxtensor as mx
from benchmarks.timing import Timer, print_table, side_by_side


def resident_megabytes(field: str) -> float:
    return float(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def converted(name: str, format: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.max()  # The file is mapped, and only counts as loaded once it has been read.
    loaded = resident_megabytes("VmRSS")
    print(mx.convert(model, format).summary())
    peak = resident_megabytes("VmHWM")
    print(f"resident: {loaded:.0f} MB loaded, {peak:.0f} MB at conversion's peak ({peak / loaded:.2f}x)")
    return model


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_timer(model: Any, inputs: Any, tokens: int, compiled: bool) -> Timer:
    options: dict[str, Any] = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    if compiled:
        config = transformers.CompileConfig(fullgraph=True, mode="default")
        config._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": config}

    @torch.no_grad()
    def sample() -> float:
        clock = Clock()
        model.generate(**inputs, **options, streamer=clock)
        return (clock.times[-1] - clock.times[1]) / (tokens - 1) * 1e3

    sample()
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    models = {options.format: converted(options.model, options.format)}
    answer = models[options.format].generate(**inputs, do_sample=False, max_new_tokens=options.tokens)
    print(tokenizer.decode(answer[0, inputs["input_ids"].shape[1] :]))
    for dtype in ("bfloat16", "float32"):
        models[dtype] = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    ms = side_by_side({name: token_timer(m, inputs, options.tokens, options.compile) for name, m in models.items()}, 5)
    rows: list[list[object]] = [[name, 1e3 / time, time / ms[options.format]] for name, time in ms.items()]
    print_table(options.model, [["weights", "tokens/s", f"{options.format}'s speed over it"], *rows])


if __name__ == "__main__":
    main()
