"""Whole models in transformers' `generate`, packed, beside bfloat16 and llama.cpp."""

from __future__ import annotations

import argparse
import copy
import json
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download

import mxtensor as mx
from benchmarks.timing import print_table

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"SmolLM2-135M": SMALL, "Granite MoE": "ibm-granite/granite-3.1-1b-a400m-instruct", "Dense 1B": None}
DENSE_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
HEAD = "mxint8"
SHORT_PROMPT = 32
DECODED = 32
LONG_PROMPT = 256


class Speeds(NamedTuple):
    """In tokens a second. None where it was not timed."""

    prompt: float | None
    decode: float


def folder_of(name: str, scratch: Path) -> Path:
    if source := MODELS.get(name, name):
        return Path(source if Path(source).is_dir() else snapshot_download(source, ignore_patterns=["*/*"]))
    folder = scratch / "dense-1b"
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(SMALL, **DENSE_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return folder


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # When the prompt went in, and when each token came out.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_times(model: Any, prompt: int, tokens: int) -> list[float]:
    ids = (100 + torch.arange(prompt) * 7919 % 20000).unsqueeze(0)
    clock = Clock()
    model.generation_config.eos_token_id = None
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, max_new_tokens=tokens)
    return clock.times


def in_transformers(model: Any, with_prompt: bool = True) -> Callable[[], Speeds]:
    def sample() -> Speeds:
        times = token_times(model, SHORT_PROMPT, DECODED + 1)
        decode = DECODED / (times[-1] - times[1])
        if not with_prompt:
            return Speeds(None, decode)
        start, end = token_times(model, LONG_PROMPT, 1)
        return Speeds(LONG_PROMPT / (end - start), decode)

    token_times(model, 4, 3)
    return sample


def in_llama_cpp(command: str, folder: Path, kind: str) -> Callable[[], Speeds]:
    arguments = [*shlex.split(command), str(folder), kind, str(torch.get_num_threads())]
    return lambda: Speeds(*map(float, subprocess.check_output(arguments).split()))


def contenders(folder: Path, options: argparse.Namespace) -> dict[str, Callable[[], Speeds]]:
    def dense() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    found = {}
    for format in options.formats:
        model = dense()
        mx.convert(model, format, method="rtn", head=HEAD)
        found[format] = in_transformers(model)
        start = time.perf_counter()
        found[f"{format}, compiled"] = in_transformers(mx.compile(copy.deepcopy(model)), with_prompt=False)
        print(f"{format}: the first compiled tokens took {time.perf_counter() - start:.1f} s", flush=True)
    if not options.skip_dense:
        found["bfloat16"] = in_transformers(dense())
    for kind in ("q4_0", "mxfp4") if options.llama_cpp else ():
        found[f"llama.cpp {kind}"] = in_llama_cpp(options.llama_cpp, folder, kind)
    return found


def median(values: tuple[float | None, ...]) -> Any:
    return None if None in values else statistics.median(values)  # type: ignore[type-var]


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Speeds]:
    """Medians of samples that are taken in turns."""
    samplers = contenders(folder, options)
    rounds = [{name: sample() for name, sample in samplers.items()} for _ in range(options.rounds)]
    return {name: Speeds(*map(median, zip(*(each[name] for each in rounds), strict=True))) for name in samplers}


def report(model: str, speeds: dict[str, Speeds]) -> None:
    peers = [each for name, each in speeds.items() if name.startswith("llama.cpp")]
    best = [max(column) for column in zip(*peers, strict=True)] if peers else [None, None]
    table: list[list[object]] = [["", "prompt", "over llama.cpp", "decode", "over llama.cpp"]]
    for name, each in speeds.items():
        cells = [(speed, speed and peer and speed / peer) for speed, peer in zip(each, best, strict=True)]
        table.append([name, *(cell or "" for pair in cells for cell in pair)])
    print_table(f"{model}, in tokens a second on {torch.get_num_threads()} threads", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="of the defaults, or folders or Hub ids")
    parser.add_argument("--formats", nargs="+", default=["mxfp4", "nvfp4"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-dense", action="store_true", help="leave out bfloat16, which can be slow")
    parser.add_argument(
        "--llama-cpp", metavar="COMMAND", help="given FOLDER TYPE THREADS, it prints the prompt's and decoding's speeds"
    )
    parser.add_argument("--scratch", type=Path, default=Path("build"), help="where the random model is kept")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures, for benchmarks.chart")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    results = {}
    for model in options.models:
        results[model] = measure(folder_of(model, options.scratch), options)
        report(model, results[model])
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
