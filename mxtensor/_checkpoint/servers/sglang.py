"""What SGLang 1.0.1 needs of an export, going by its source. It was never run."""

import re
from collections.abc import Iterator

from mxtensor._checkpoint.schemes.base import Scheme
from mxtensor._checkpoint.schemes.modelopt import ALGORITHMS, FP8_PER_TOKEN, FP8_TILES
from mxtensor._checkpoint.servers import layers, routing
from mxtensor._checkpoint.servers.base import Export, Server
from mxtensor._formats import FP8, FP8_BLOCK, FP8_FORMATS, FP8_TENSOR, MXFP4, MXFP8, NVFP4

BUILDS = layers.Builds(
    "SGLang",
    dense_heads="Dbrx FalconMamba GptOss Inkling2 Inkling2Loop Mamba2 MiniCPM3 Mixtral OPT StableLm".split(),
    dense_layers={"Olmo": "o_proj"},
)
# The families whose loaders find MXFP4 experts under compressed-tensors' names. The others skip them with no error.
MXFP4_EXPERTS = "DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 GlmMoeDsa GraniteMoe KimiK3 Qwen3_5Moe".split()
MIXTRAL_NAMES = re.compile(r"\.w[123]\.weight$")
# In ModelOpt's layout, to exclude one layer of such a name excludes them all.
LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def _faults(export: Export) -> Iterator[str]:
    yield from layers.faults(export, BUILDS)
    found = layers.layers_of(export)
    experts = [layer for layer in found if layer.experts]
    if export.layout.name == "compressed-tensors":
        yield from _scheme_faults(export)
        yield from _expert_faults(export, experts)
    elif export.layout.name == "modelopt":
        yield from _modelopt_faults(export, found)


def _scheme_faults(export: Export) -> Iterator[str]:
    for (format, activations, is_static), names in export.modules.groups().values():
        if format == NVFP4 and activations not in (None, NVFP4):
            yield f"SGLang refuses nvfp4 weights with {activations} activations, as in {names[0]}; use nvfp4 or none"
        elif format in (MXFP8, FP8_BLOCK) and (activations != format or is_static):
            yield (
                f"SGLang has {format} weights only with dynamic {format} activations, unlike {names[0]}; "
                f"give --activations {format}"
            )


def _expert_faults(export: Export, experts: list[layers.Layer]) -> Iterator[str]:
    is_uniform = len(export.modules.groups()) == 1
    causes: dict[str, str] = {}  # The first layer with each.
    for name, form, _ in experts:
        scheme = form.format, form.activations, form.static_input
        if form.format == MXFP8:
            causes.setdefault("MXFP8 experts in compressed-tensors; use nvfp4, or write --to modelopt", name)
        elif form.format == MXFP4 and layers.family_of(export) not in MXFP4_EXPERTS:
            causes.setdefault("this model's MXFP4 experts, which it would skip; use nvfp4", name)
        elif form.format in FP8_FORMATS and not _has_fp8_experts(*scheme):
            causes.setdefault(f"{form.recipe} experts; use fp8 with dynamic fp8 activations", name)
        elif MIXTRAL_NAMES.search(name) and not (form.format and is_uniform):
            # It asks the settings about gate_proj, up_proj and down_proj, whatever the stored names are.
            causes.setdefault("experts with Mixtral's names beside another scheme; pack the whole model alike", name)
    for cause, name in causes.items():
        what, _, remedy = cause.partition("; ")
        yield f"SGLang cannot load {what}, such as {name}; {remedy}"


def _has_fp8_experts(format: object, activations: object, is_static: bool) -> bool:
    if is_static:
        return format == FP8_TENSOR
    return (format, activations) in ((FP8, FP8), (FP8, FP8_TENSOR), (FP8_BLOCK, FP8_BLOCK))


def _modelopt_faults(export: Export, found: list[layers.Layer]) -> Iterator[str]:
    remedy = "write --to compressed-tensors"
    schemes: list[Scheme] = [scheme for scheme, _ in export.modules.groups().values()]
    algorithms = {ALGORITHMS[scheme] for scheme in schemes}
    if FP8_PER_TOKEN in algorithms or algorithms == {FP8_TILES}:
        yield f"SGLang has no {min(algorithms & {FP8_PER_TOKEN, FP8_TILES})} in ModelOpt's layout; {remedy}"
    if len(schemes) > 1 and not any(scheme.format == NVFP4 for scheme in schemes):
        yield f"SGLang reads ModelOpt's mixed precision only if some layers are nvfp4; {remedy}"
    dense = [layer for layer in found if not layer.form.format]
    if len(schemes) == 1 and (block := next(filter(None, (layer.experts for layer in dense)), None)):
        yield f"SGLang would build the dense experts in {block} packed; pack them too, or {remedy}"
    for end in LATENT:
        if len({layer.form.format is None for layer in found if layer.name.endswith(f".{end}.weight")}) > 1:
            yield f"SGLang builds every {end} dense if one is; pack all of them or none, or {remedy}"


def _differences(export: Export) -> Iterator[str]:
    yield from layers.differences(export, BUILDS.label)
    yield from routing.differences(export.config, BUILDS.label)
    for format, activations in export.modules.packed:
        if format == MXFP4 and activations is not None:
            yield f"SGLang ignores the {activations} activations of mxfp4 linear layers"
        elif format == activations == NVFP4:
            yield "on a GPU without FP4 products, SGLang leaves the activations of nvfp4 layers dense"
        elif format == FP8_BLOCK and activations is None:
            yield "SGLang has no weight-only fp8_block: it quantizes these layers' activations too"
        elif format in (FP8, FP8_TENSOR) and activations == FP8_BLOCK:
            yield f"SGLang gives {format} weights fp8 activations, and not {activations}"
    if (cache := export.modules.cache) is not None:
        yield "SGLang keeps its KV cache in FP8, which mxtensor.load does not"
        is_by_head = any(len(values) > 1 for roles in cache.values() for values in roles.values())
        if is_by_head and export.layout.name == "compressed-tensors":
            yield "SGLang ignores KV cache scales for each head; --to modelopt has one for each layer"
    yield "what is said here of SGLang was read from the source of its version 1.0.1, which was not run"


def _commands(export: Export, folder: str) -> list[list[str]]:
    cache = [] if export.modules.cache is None else ["--kv-cache-dtype", "fp8_e4m3"]
    return [["sglang", "serve", "--model-path", folder, *cache]]


SGLANG = Server("sglang", ("compressed-tensors", "modelopt", "gpt-oss"), _faults, _differences, _commands, fuses=True)
