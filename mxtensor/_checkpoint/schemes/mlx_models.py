"""Undoes what mlx-lm does to a transformers model as it converts it. Its tensors are otherwise named alike."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.raw import changed, decoded
from mxtensor._model.families import EXPERT_LAYERS

TEXT = "language_model."
STACK = re.compile(
    r"(?P<block>.*?)\.(experts\.switch_glu|switch_mlp|experts)\.(?P<layer>(gate|up|down)_proj|fc[12])\.(?P<kind>weight|bias)"
)
USUAL_LAYERS = {"fc1": "up_proj", "fc2": "down_proj"}
# These families' own checkpoints have Mixtral's names: for experts, and in LFM2's for every MLP.
NUMBERED_EXPERTS = {"mixtral", "phimoe", "minimax_m2", "lfm2_moe"}
NUMBERED_LAYERS = {
    usual: numbered for spellings in EXPERT_LAYERS.values() for usual, numbered in zip(*spellings, strict=True)
}
RENAMED = {
    "exaone_moe": {".mlp.gate.e_score_correction_bias": ".mlp.e_score_correction_bias"},
    "lfm2_moe": {f".feed_forward.{usual}.": f".feed_forward.{own}." for usual, own in NUMBERED_LAYERS.items()},
}
# transformers stores these families' norms less one, and MLX does not.
CENTRED_FAMILIES = re.compile(r"qwen3_next|qwen3_5\w*")
CENTRED_NORM = re.compile(r".*(\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|model\.norm)\.weight")
RESCALED_FAMILIES = {"falcon_h1"}


def as_transformers(
    path: Path, config: Mapping[str, Any], entries: Mapping[str, Entry], notes: list[str]
) -> tuple[dict[str, Any], dict[str, Entry]]:
    family = str(config.get("model_type"))
    if family in RESCALED_FAMILIES:
        raise ValueError(
            f"MLX folded the multipliers of {family} into the weights of {path}, which cannot be undone without "
            "rounding; start from the original model"
        )
    if isinstance(config.get("text_config"), dict) and all(name.startswith(TEXT) for name in entries):
        notes.append("MLX kept only the language model, so it is read as one")
        config = _text_config(config)
        entries = {name.removeprefix(TEXT): entry for name, entry in entries.items()}
    restored: dict[str, Entry] = {}
    for name, entry in _with_latent_projections(entries, notes).items():
        for theirs, ours in RENAMED.get(family, {}).items():
            name = name.replace(theirs, ours)
        if stack := STACK.fullmatch(name):
            restored |= dict(_experts(stack, entry, family))
        else:
            restored[name] = _restored(name, entry, family)
    return dict(config), restored


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    shared = ("dtype", "torch_dtype", "tie_word_embeddings", "vocab_size", "bos_token_id", "eos_token_id")
    return {key: config[key] for key in shared if key in config} | config["text_config"]


def _restored(name: str, entry: Entry, family: str) -> Entry:
    shape = entry.form.shape
    is_convolution = len(shape) >= 4 or (len(shape) == 3 and "conv" in name)
    if is_convolution and name.endswith(".weight") and entry.form.format is None:  # MLX puts channels last.
        form = entry.form._replace(shape=(shape[0], shape[-1], *shape[1:-1]))
        return changed(entry, form, lambda weight: weight.movedim(-1, 1).contiguous())
    if CENTRED_FAMILIES.fullmatch(family) and CENTRED_NORM.fullmatch(name):
        return changed(entry, entry.form, lambda weight: weight - 1)
    return entry


def _experts(stack: re.Match[str], entry: Entry, family: str) -> Iterator[tuple[str, Entry]]:
    """MLX stacks gate and up layers apart, so each expert's become layers of their own, as in other layouts."""
    layer = USUAL_LAYERS.get(stack["layer"], stack["layer"])
    layer = NUMBERED_LAYERS[layer] if family in NUMBERED_EXPERTS else layer
    form = entry.form._replace(shape=entry.form.shape[1:], axis=max(entry.form.axis - 1, 0))

    def read(expert: int) -> Tensor:
        (piece,) = entry.pieces([slice(expert, expert + 1)])
        return piece[0] if form.format else piece[0].to(form.dtype)

    for expert in range(entry.form.shape[0]):
        name = f"{stack['block']}.experts.{expert}.{layer}.{stack['kind']}"
        yield name, Entry(form, partial(read, expert), entry.stored)


def _with_latent_projections(entries: Mapping[str, Entry], notes: list[str]) -> dict[str, Entry]:
    """MLX splits latent attention's `kv_b_proj` by head, and packs the keys' half along the other axis."""
    joined = dict(entries)
    layers = [name.removesuffix(".embed_q.weight") for name in entries if name.endswith(".embed_q.weight")]
    for layer in layers:
        keys = joined.pop(f"{layer}.embed_q.weight")
        values = joined.pop(f"{layer}.unembed_out.weight")
        heads, rank, width = keys.form.shape
        if (values.form.shape[0], values.form.shape[2]) != (heads, rank):
            raise ValueError(f"embed_q and unembed_out of {layer} do not belong together; download the model again")
        form = Form((heads * (width + values.form.shape[1]), rank), keys.form.dtype)
        joined[f"{layer}.kv_b_proj.weight"] = Entry(form, partial(_joined, keys, values), keys.stored + values.stored)
    if layers:
        notes.append("each kv_b_proj is decoded to a dense weight, since MLX packs its two halves along different axes")
    return joined


def _joined(keys: Entry, values: Entry) -> Tensor:
    return torch.cat([decoded(keys).read().mT, decoded(values).read()], 1).flatten(0, 1)
