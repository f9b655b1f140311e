"""What torchtitan needs to run without a card or a download: a device, an exchange, attention and a loader of bytes.

Import it before torchtitan's trainer, whose modules note the device as they load.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import spmd_types as spmd
import torch
import torch.nn.functional as F
from torch import Tensor
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    device_count=lambda: 1,
    empty_cache=lambda: None,
    get_device_name=lambda device=None: "CPU",
    get_device_properties=lambda device=None: SimpleNamespace(total_memory=1),
    memory_stats=lambda device=None: {},
    reset_peak_memory_stats=lambda: None,
    set_device=lambda device: None,
    synchronize=lambda: None,
)


def uneven_all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: Any = None) -> None:
    """gloo takes parts of different lengths only in one tensor."""
    received = torch.cat(outputs)
    lengths = [len(output) for output in outputs]
    torch.distributed.all_to_all_single(received, torch.cat(inputs), lengths, [len(each) for each in inputs], group)
    for output, part in zip(outputs, received.split(lengths), strict=True):
        output.copy_(part)


torch.distributed.all_to_all = uneven_all_to_all

from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.config import Configurable  # noqa: E402
from torchtitan.models.common.attention import InnerAttention  # noqa: E402


class CausalAttention(InnerAttention):
    """For batches of one document. torchtitan's own kernels have no backward pass on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, **unused: Any) -> Tensor:
        with spmd.no_typecheck():
            by_head = [each.transpose(0, 1).float() for each in (q, k, v)]
            out = F.scaled_dot_product_attention(*by_head, is_causal=True, scale=scale).transpose(0, 1).to(v.dtype)
        if spmd.is_type_checking():
            spmd.assert_type_like(out, v)
        return out


class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        pass


class Bytes(BaseDataLoader):
    """Windows of a file, at places that depend only on the rank."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        path: Path

    def __init__(self, config: Config, *, dp_rank: int, num_tokens_per_microbatch: int, **unused: Any) -> None:
        self.text = torch.frombuffer(bytearray(config.path.read_bytes()), dtype=torch.uint8).long()
        self.length = num_tokens_per_microbatch
        self.generator = torch.Generator().manual_seed(dp_rank)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        while True:
            start = torch.randint(len(self.text) - self.length, (), generator=self.generator)
            window = self.text[start : start + self.length + 1]
            yield TokenizedTrainingMicrobatch(
                input=window[:-1].clone(),
                labels=window[1:].clone(),
                positions=torch.arange(self.length),
                padding_mask=torch.zeros(self.length, dtype=torch.bool),
                loss_token_counts=torch.tensor(self.length),
                routing_token_counts=torch.tensor([self.length]),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
