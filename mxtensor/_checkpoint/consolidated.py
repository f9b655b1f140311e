"""Mistral's folders as transformers' models, and quantized copies that stay in Mistral's form."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, canonical_parts
from mxtensor._checkpoint.files.folders import CONFIG, CONSOLIDATED, MODELOPT_CONFIG, PARAMS
from mxtensor._checkpoint.planning import Output
from mxtensor._checkpoint.schemes.mistral import served_name, transformers_config, transformers_name
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.schemes.raw import changed
from mxtensor._checkpoint.servers import Server, Verdict
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._formats import FP8_TENSOR
from mxtensor._model.hosts.transformers import UnknownModel
from mxtensor._model.limits import check_config
from mxtensor._tensor import BlockScaledTensor

ROTATED = re.compile(r"(?P<tower>vision_encoder\.transformer\.)?layers\.\d+\.attention\.w(?P<kind>[qk])\.(weight|bias)")
FUSED_WITH_ROTATED = re.compile(r"layers\.\d+\.attention\.w[qkv]\.weight")
MISREAD = "in Mistral's files vLLM reorders the rows of wq and wk only if they are dense"


def as_transformers(source: Checkpoint) -> Checkpoint:
    """The same model under transformers' names and configuration, if it is in Mistral's form."""
    if (params := source.params) is None:
        return source
    try:
        config = transformers_config(params)
    except UnknownModel as error:
        raise ValueError(
            f"cannot build the model of {source.path}, since {error}; build it yourself under Mistral's names, and "
            "call mxtensor.load(path, model=model)"
        ) from None
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(
            f"the {PARAMS} of {source.path} is malformed ({type(error).__name__}: {error}); download it again"
        ) from error
    check_config(config, source.path)
    entries = {transformers_name(name, params): _in_halves(name, each, config) for name, each in source.entries.items()}
    config["dtype"] = str(source.dtype).removeprefix("torch.")
    cache = source.cache and {
        transformers_name(f"{layer}.k_scale", params).removesuffix(".k_scale"): scales
        for layer, scales in source.cache.items()
    }
    return replace(source, config=config, entries=entries, cache=cache, params=None)


def _in_halves(name: str, entry: Entry, config: Mapping[str, Any]) -> Entry:
    """Mistral rotates neighbouring values of a head, and transformers its two halves. Latent attention keeps pairs."""
    found = ROTATED.fullmatch(name)
    sizes = config.get("vision_config" if found and found["tower"] else "text_config", config)
    if found is None or "qk_nope_head_dim" in sizes:
        return entry
    heads = sizes["num_attention_heads"]
    heads = sizes.get("num_key_value_heads", heads) if found["kind"] == "k" else heads
    rows = entry.form.shape[0]
    if not isinstance(heads, int) or heads < 1 or rows % (2 * heads):
        raise ValueError(f"{name} has {rows} rows, which are not {heads} heads; check that {PARAMS} belongs to it")

    def reorder(weight: Tensor) -> Tensor:
        order = torch.arange(rows, device="cpu").view(heads, -1, 2).mT.flatten()
        if isinstance(weight, BlockScaledTensor):
            return entry.form.wrap(canonical_parts(weight).map(lambda part: part[order]))
        return weight[order]

    return changed(entry, entry.form, reorder)


def unservable_weights(source: Checkpoint) -> dict[str, str]:
    """Those of a folder in Mistral's form that stay dense unless they are asked for, each with the reason."""
    if source.params is None or source.params.get("qk_nope_head_dim"):
        return {}
    reason = f"{MISREAD}, and fuses wv with them; name it in include to convert it"
    return {name: reason for name in source.entries if FUSED_WITH_ROTATED.fullmatch(name)}


def as_consolidated(output: Output, source: Checkpoint, server: Server | None) -> Output:
    """Gives planned files Mistral's names, if the source has them, since vLLM goes by those."""
    if (params := source.params) is None:
        return output
    if not isinstance(output.layout, Native) and (fault := _fault(output, source, params)):
        if server is not None:
            raise ValueError(f"{server.name} could not serve the result, so nothing was written: {fault}")
        output.notes.append(fault)
        output.verdict = Verdict()

    def renamed(file: str) -> str:
        return CONSOLIDATED + file.removeprefix("model")

    in_served_terms = partial(_with_names, rename=partial(served_name, params=params))
    documents = {}
    for file, content in output.documents.items():
        if file == CONFIG:
            documents[PARAMS] = params | {"quantization_config": in_served_terms(content["quantization_config"])}
        elif file == MODELOPT_CONFIG:
            documents[file] = in_served_terms(content)
        else:
            shard_of = {name: renamed(shard) for name, shard in content["weight_map"].items()}
            documents[renamed(file)] = content | {"weight_map": shard_of}
    output.documents = dict(sorted(documents.items(), key=lambda item: item[0] == PARAMS))  # It is published last.
    output.shards = {renamed(file): members for file, members in output.shards.items()}
    return output


def _fault(output: Output, source: Checkpoint, params: Mapping[str, Any]) -> str | None:
    remedy = "for a transformers folder, call mxtensor.load and mxtensor.save"
    if params.get("moe") and not params.get("qk_nope_head_dim"):
        return f"vLLM cannot load Mixtral from Mistral's files; {remedy}"
    rotated = [name for name in unservable_weights(source) if ROTATED.fullmatch(name)]
    packed = [name for name in rotated if output.entries[name].form.format not in (None, FP8_TENSOR)]
    return f"vLLM will misread {packed[0]}, since {MISREAD}; {remedy}" if packed else None


def _with_names(settings: Any, rename: Callable[[str], str]) -> Any:
    """Renames the modules that settings name, as keys, as values, or as the start of a pattern."""
    if isinstance(settings, dict):
        return {rename(key): _with_names(value, rename) for key, value in settings.items()}
    if isinstance(settings, list):
        return [_with_names(value, rename) for value in settings]
    if isinstance(settings, str) and (start := re.fullmatch(r"re:((\w+\\\.)+)\.\*", settings)):
        module = start[1].replace("\\", "")
        return f"re:{re.escape(rename(module))}.*"
    return rename(settings) if isinstance(settings, str) else settings
