"""The MXFP4 experts of gpt-oss, under transformers' names."""

from typing import Any

import torch

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import Field, Fields, Layout, Modules, Stored
from mxtensor._formats import MXFP4
from mxtensor._model.families import GPT_OSS_DENSE, GPT_OSS_EXPERTS, GPT_OSS_TYPE


class GptOss(Layout):
    name = "gpt-oss"
    method = "mxfp4"
    formats = (MXFP4,)
    model_type = GPT_OSS_TYPE
    inputs_last = True
    joins_experts = True

    def fields(self, name: str, form: Form) -> Fields:
        blocks = (*form.rows, form.length // 32)
        return {
            "data": Field(f"{name}_blocks", Form((*blocks, 16), torch.uint8)),
            "scale": Field(f"{name}_scales", Form(blocks, torch.uint8)),
        }

    def read(self, stored: Stored) -> dict[str, Entry]:
        entries = {}
        for name in stored.ending("_blocks"):
            shape = stored.unclaimed[f"{name}_blocks"].form.shape
            form = Form((*shape[:-2], shape[-2] * 32), stored.dtype, MXFP4, len(shape) - 2)
            entries[name] = self.entry(stored, name, form)
        return entries

    def leaves_dense(self, name: str, is_experts: bool) -> str | None:
        return None if is_experts else "this layout packs only experts"

    def check(self, name: str, form: Form) -> None:
        super().check(name, form)
        if not name.endswith(GPT_OSS_EXPERTS) or form.activations:
            raise ValueError(
                f"gpt-oss packs only experts, with dense activations, unlike {name} ({form.recipe}); "
                "exclude it, or choose another layout"
            )

    def describe(self, modules: Modules) -> dict[str, Any]:
        experts = [name.removesuffix(".*") for name in modules.dense if name.endswith(".experts.*")]
        return {"quant_method": self.method, "modules_to_not_convert": [*GPT_OSS_DENSE, *experts]}
