"""What the `search` scale rule costs beside each format's default rule."""

from __future__ import annotations

from functools import partial

import torch

import mxtensor as mx
from benchmarks.timing import print_table, side_by_side, timer


def quantize(x: torch.Tensor, format: str, rule: str | None) -> None:
    mx.quantize(x, format, scale_rule=rule)
    if x.is_cuda:
        torch.cuda.synchronize()


def main() -> None:
    for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
        rows: list[list[object]] = [["format", "source", "default ms", "search ms", "ratio"]]
        for format in ("nvfp4", "mxfp4", "mxfp8"):
            for dtype in (torch.float32, torch.bfloat16):
                x = torch.randn(4096, 4096, dtype=dtype, device=device)
                times = side_by_side(
                    {str(rule): timer(partial(quantize, x, format, rule)) for rule in (None, "search")}
                )
                plain, searched = times.values()
                rows.append([format, str(dtype).removeprefix("torch."), plain, searched, searched / plain])
        print_table(f"Quantizing 4096 x 4096 on {device}, with {torch.get_num_threads()} threads", rows)


if __name__ == "__main__":
    main()
